"""The keys of a JSON or YAML document, each with its place in the text."""

import json
import re
from collections.abc import Iterator, Mapping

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


def parse_tree(text: Text) -> "Tree":
    """JSON is read as the YAML that it nearly is, since PyYAML tells where each value stands."""
    source = text.string
    if is_json(source):
        source = _STRING_OR_COMMENT.sub(lambda m: m[1] or re.sub(r"[^\r\n]", " ", m[0]), source)
        source = source.replace("\t", " ")
    try:
        root = yaml.compose(source, yaml.SafeLoader)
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
        self._visited = 0
        self._index(root, "")

    def _index(self, mapping: MappingNode, prefix: str) -> None:
        for name, node in mapping.value:
            self._visited += 1
            if self._visited > MAX_KEYS:
                raise InvalidInput(f"it holds more than {MAX_KEYS:,} keys.")
            if not isinstance(name, ScalarNode):
                continue
            key = prefix + key_name(name.value)
            self._pairs[key] = (mapping, name, node)
            if isinstance(node, MappingNode):
                self._index(node, prefix if name.value == "<<" else f"{key}.")
            elif (raw := _raw(node)) is not None:
                self.values[key] = raw

    def part(self, key: str) -> "Tree | None":
        node = self._pairs[key][2] if key in self._pairs else None
        return Tree(self._text, node) if isinstance(node, MappingNode) else None

    def text_of(self, key: str) -> Text | None:
        node = self._pairs[key][2] if key in self.values else None
        if not isinstance(node, ScalarNode):
            return None
        quote = node.style in ("'", '"')
        return self._text[node.start_mark.index + quote : node.end_mark.index - quote]

    def edits(self, key: str, value: Value, files: Mapping[str, str]) -> Iterator[Edit]:
        if key not in self._pairs:
            yield from self._addition(key, value)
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
            if found := self.part(".".join(names[:depth])):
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
