"""The keys of a JSON, YAML or Python file, each with its place in the text. None is run."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from copy import copy
from itertools import accumulate
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from autotune.errors import InvalidInput
from autotune.frameworks.user_files.sections import Raw, Section, Value, key_name
from autotune.frameworks.user_files.text import Edit, Text, line_ending

MAX_KEYS = 20_000  # aliases can make a small file a huge tree
# DeepSpeed reads its JSON as Hjson, which has comments.
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\r\n]*|#[^\r\n]*|/\*.*?\*/', re.S)
_LINE_END = re.compile(r"[\r\n]|\Z")
_JSON_START = re.compile(r"(?:[\s\ufeff]|(?://|#)[^\n]*\n)*\{")


def is_json(source: str) -> bool:
    return bool(_JSON_START.match(source))


class _Loader(yaml.SafeLoader):
    """Gives an alias a node of its own, which stands where the alias does."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        node: Any = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            node = copy(node)
            node.start_mark, node.end_mark = event.start_mark, event.end_mark
            node.flow_style, node.style = True, None
        return node


def parse_tree(text: Text) -> "Tree":
    """JSON is read as the YAML that it nearly is, since PyYAML tells where each value stands."""
    source = text.string
    if is_json(source):
        source = _STRING_OR_COMMENT.sub(lambda m: m[1] or re.sub(r"[^\r\n]", " ", m[0]), source)
        source = source.replace("\t", " ")
    try:
        root = yaml.compose(source, _Loader)
    except yaml.MarkedYAMLError as error:
        kind, mark = "JSON" if is_json(source) else "YAML", error.problem_mark
        line = f"line {mark.line + 1}" if mark else "it"
        raise InvalidInput(f"{line} is not valid {kind}: {error.problem}.") from None
    except yaml.YAMLError:
        raise InvalidInput("it is not text. Save it as UTF-8.") from None
    if not isinstance(root, MappingNode):
        raise InvalidInput("it holds neither keys with values nor a command that trains or serves.")
    return Tree(text, root)


class Tree(Section):
    def __init__(self, text: Text, root: MappingNode) -> None:
        self.values = {}
        self._text, self._root = text, root
        self._pairs: dict[str, tuple[MappingNode, Node, Node]] = {}  # parent, key and value
        self._is_json = is_json(text.string)
        self._is_merged: dict[str, bool] = {}  # whether `<<` brought the key in
        self._visited = 0
        self._index(root, "", merged=False)

    def _index(self, mapping: MappingNode, prefix: str, *, merged: bool) -> None:
        # A mapping's own key wins over a merged one, and an earlier merge over a later.
        for name, node in sorted(mapping.value, key=lambda pair: pair[0].value != "<<"):
            self._visited += 1
            if self._visited > MAX_KEYS:
                raise InvalidInput(f"it holds more than {MAX_KEYS:,} keys.")
            if not isinstance(name, ScalarNode):
                continue
            if name.value == "<<":
                for each in node.value[::-1] if isinstance(node, SequenceNode) else [node]:
                    if isinstance(each, MappingNode):
                        self._index(each, prefix, merged=True)
                continue
            key = prefix + key_name(name.value)
            self.values.pop(key, None)
            if key in self._pairs and isinstance(self._pairs[key][2], MappingNode):
                self.values = {k: v for k, v in self.values.items() if not k.startswith(f"{key}.")}
            self._pairs[key] = (mapping, name, node)
            self._is_merged[key] = merged
            if isinstance(node, MappingNode):
                self._index(node, f"{key}.", merged=merged)
            elif (raw := _raw(node)) is not None:
                self.values[key] = raw

    def part(self, key: str) -> "Tree | None":
        node = self._pairs[key][2] if key in self._pairs else None
        return Tree(self._text, node) if isinstance(node, MappingNode) else None

    def parts_of(self, key: str) -> list["Tree"]:
        """Returns the mappings of a list."""
        node = self._pairs[key][2] if key in self._pairs else None
        items = node.value if isinstance(node, SequenceNode) else []
        return [Tree(self._text, item) for item in items if isinstance(item, MappingNode)]

    def text_of(self, key: str) -> Text | None:
        node = self._pairs[key][2] if key in self.values else None
        return self._scalar(node) if isinstance(node, ScalarNode) else None

    def items_of(self, key: str) -> list[Text]:
        node = self._pairs[key][2] if key in self.values else None
        items = node.value if isinstance(node, SequenceNode) else []
        return [self._scalar(item) for item in items if isinstance(item, ScalarNode)]

    def _scalar(self, node: ScalarNode) -> Text:
        text = self._text[node.start_mark.index : node.end_mark.index]
        if text.string.startswith(("*", "&")):
            return text.giving(node.value)
        if node.style in ("|", ">"):
            return text[text.string.find("\n") :]
        return text[1:-1] if node.style else text

    def edits(self, key: str, value: Value, files: Mapping[str, str]) -> Iterator[Edit]:
        if key not in self._pairs or self._is_merged[key]:
            yield from self._addition(key, value) if value is not None else ()
            return
        parent, name, node = self._pairs[key]
        if value is None:
            yield from self._replacing(*self._extent(parent, name, node), "")
            return
        new, start, end = self._spelt(value, node), node.start_mark.index, _end(node)
        if isinstance(node, SequenceNode) and not node.flow_style and isinstance(value, list):
            indent = line_ending(self._text.string) + " " * node.start_mark.column
            new = indent.join(f"- {item}" for item in value)
        elif start == end:  # a key with nothing after its colon
            start, new = start - 1, f": {new}"
        elif isinstance(node, ScalarNode) and node.style and isinstance(value, str):
            yield from self._replacing(start + 1, end - 1, value)  # its own quotes stay
        yield from self._replacing(start, end, new)
        # An anchor moves to its first alias, so that the keys which share it keep their value.
        old = self._text.string[start:end]
        if anchor := re.match(r"&([\w-]+)", old):
            uses = re.compile(rf"^[^#\n]*?(\*{anchor[1]})(?![\w-])", re.M)
            if alias := uses.search(self._text.string, end):
                moves = self._replacing(start, end, new), self._replacing(*alias.span(1), old)
                yield from ([*here, *there] for here, there in zip(*moves, strict=False))

    def _spelt(self, value: Value, old: Node | None = None) -> str:
        if isinstance(value, str) and not self._is_json and yaml.safe_load(value) == value:
            return value
        capitalised = old is not None and old.value in ("True", "False")
        return json.dumps(value).title() if capitalised else json.dumps(value)

    def _replacing(self, start: int, end: int, new: str) -> Iterator[Edit]:
        return ([(place, new)] for place in self._text[start:end].places())

    def _extent(self, parent: MappingNode, name: Node, node: Node) -> tuple[int, int]:
        """Returns the stretch that goes with a key: its lines, or it and one comma."""
        source, start, end = self._text.string, name.start_mark.index, _end(node)
        if not parent.flow_style:
            return source.rfind("\n", 0, start) + 1, source.find("\n", end) + 1 or len(source)
        index = [each for each, _ in parent.value].index(name)
        if index + 1 < len(parent.value):
            return start, parent.value[index + 1][0].start_mark.index
        return _end(parent.value[index - 1][1]) if index else start, end

    def _addition(self, key: str, value: Value) -> Iterator[Edit]:
        """Adds it as the last key of the deepest mapping that exists on its path."""
        parent, names = self._root, key.split(".")
        for depth in range(len(names) - 1, 0, -1):
            path = ".".join(names[:depth])
            if (found := self.part(path)) and not self._is_merged[path]:
                parent, names = found._root, names[depth:]
                break
        names = [name.replace("_", self.separator) for name in names]
        source, newline = self._text.string, line_ending(self._text.string)
        last = parent.value[-1] if parent.value else None
        begins = last[0].start_mark.index if last else 0
        indent = source[source.rfind("\n", 0, begins) + 1 : begins].lstrip("\ufeff")
        if parent.flow_style:
            pair = self._spelt(value)
            for name in reversed(names[1:]):
                pair = f"{{{self._spelt(name)}: {pair}}}"
            gap = "" if not last else ", " if indent.strip() else f",{newline}{indent}"
            at = _end(last[1]) if last else parent.start_mark.index + 1
            new = f"{gap}{self._spelt(names[0])}: {pair}"
        else:
            assert last is not None
            if empty := names[1:] and self._pairs.get(key.partition(".")[0]):  # a key left blank
                last, names, indent = empty[1:], names[1:], indent + "  "
            at = _LINE_END.search(source, _end(last[1])).start()  # type: ignore[union-attr]
            lines = (f"{newline}{indent}{'  ' * n}{name}:" for n, name in enumerate(names))
            new = f"{''.join(lines)} {self._spelt(value)}"
        for place in reversed(self._text[at - 1 : at].places()):
            yield [(place._replace(start=place.end), new)]


def _raw(node: Node) -> Raw | None:
    if isinstance(node, SequenceNode):
        return [" ".join(_scalars(item)) for item in node.value]
    return None if node.tag.endswith(":null") else str(node.value)


def _scalars(node: Node) -> list[str]:
    items = node.value if isinstance(node, SequenceNode) else [node]
    return [item.value for item in items if isinstance(item, ScalarNode)]


def _end(node: Node) -> int:
    """A block's own end lies past the comments that follow it, so its last value's is used."""
    if isinstance(node, MappingNode | SequenceNode) and not node.flow_style:
        last = node.value[-1]
        return _end(last[1] if isinstance(node, MappingNode) else last)
    return int(node.end_mark.index)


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
        self.values = {key: raw for key, node in self._nodes.items() if (raw := _literal(node))}

    def _index(self, key: str, node: ast.expr) -> None:
        if isinstance(node, ast.Dict):
            for name, value in zip(node.keys, node.values, strict=True):
                if isinstance(name, ast.Constant):
                    self._index(f"{key}.{key_name(str(name.value))}", value)
        elif _literal(node):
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


def _literal(node: ast.expr) -> Raw | None:
    match node:
        case ast.Constant(value=value):
            return str(value)
        case ast.List(elts=items):
            return [
                " ".join(raw) if isinstance(raw := _literal(i) or "", list) else raw for i in items
            ]
        case ast.Call(func=ast.Name(id=name), args=[], keywords=[]) | ast.Attribute(attr=name):
            return name if name[0].isupper() else None
    return None
