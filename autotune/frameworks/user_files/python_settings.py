"""The literal settings in a Python file, such as a torchtitan recipe. It is parsed, never run."""

import ast
import json
from collections.abc import Iterator, Mapping
from itertools import accumulate

from autotune.errors import InvalidInput
from autotune.frameworks.user_files.sections import Raw, Section, Value, key_name
from autotune.frameworks.user_files.text import Edit, Text


class PythonSettings(Section):
    """Holds each assignment and keyword argument under its last name. None can be added."""

    def __init__(self, text: Text) -> None:
        self._text, self._nodes = text, dict[str, ast.expr]()
        self._lines = text.string.replace("\ufeff", "\f").split("\n")
        try:
            module = ast.parse("\n".join(self._lines))
        except (SyntaxError, ValueError, MemoryError) as error:
            raise InvalidInput(f"it is not valid Python: {error}.") from None
        for node in ast.walk(module):
            match node:
                case ast.keyword(arg=str(name), value=value) | ast.Assign(
                    [ast.Name(id=name) | ast.Attribute(attr=name)], value
                ):
                    self._index(key_name(name), value)
        self.values = {key: raw for key, node in self._nodes.items() if (raw := _raw(node))}

    def _index(self, key: str, node: ast.expr) -> None:
        if isinstance(node, ast.Dict):
            for name, value in zip(node.keys, node.values, strict=True):
                if isinstance(name, ast.Constant):
                    self._index(f"{key}.{key_name(str(name.value))}", value)
        elif _raw(node):
            self._nodes[key] = node

    def text_of(self, key: str) -> Text | None:
        if (node := self._nodes.get(key)) is None:
            return None
        starts = [*accumulate((len(line) + 1 for line in self._lines), initial=0)]
        ends = ((node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset))
        start, end = (
            starts[line - 1] + len(self._lines[line - 1].encode()[:column].decode())
            for line, column in ends
        )
        return self._text[start:end]

    def edits(self, key: str, value: Value, files: Mapping[str, str]) -> Iterator[Edit]:
        if (old := self.text_of(key)) and value is not None:
            new = json.dumps(value) if isinstance(value, str) else repr(value)
            yield from ([(place, new)] for place in old.places())


def _raw(node: ast.expr) -> Raw | None:
    match node:
        case ast.Constant(value=value):
            return str(value)
        case ast.List(elts=items):
            return [" ".join(raw) if isinstance(raw := _raw(i) or "", list) else raw for i in items]
        case ast.Call(func=ast.Name(id=name), args=[], keywords=[]) | ast.Attribute(attr=name):
            return name if name[0].isupper() else None
    return None
