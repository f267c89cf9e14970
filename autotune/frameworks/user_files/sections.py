"""A set of keys and values in a user's file, and the edits that could change one of them.

A section only proposes edits, the most natural first. The writer reads the result again, and keeps
the first edit that changed what it should and nothing else.
"""

import json
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import reduce
from itertools import product

from autotune.frameworks.user_files.text import UNKNOWN, Edit, Place, Text, line_ending

Raw = str | list[str]  # a value as it is written; a flag without one is "true"
Value = bool | int | float | str | list[int] | list[str] | None  # to write; None removes its key

_FLAG = re.compile(r"--?([A-Za-z][\w.-]*)(=|$)")
_OVERRIDE = re.compile(r"\+{0,2}([a-z][\w.]*)(=)")
_GAP = re.compile(r"(?:[ \t]*\\?\r?\n)?[ \t]*\Z")
_LIST_GAP = re.compile(r"""(?:\r?\n[ \t]*- +|,\s*)(["']?)\Z""")  # in a YAML list


class Section(ABC):
    values: dict[str, Raw]  # by names in lower case with underscores; dots lead into nested ones
    doubtful: Collection[str] = ()  # the keys that an unknown word may or may not hold
    switches = False  # whether a true flag is written without a value
    separator = "_"  # between the words of a new key's name

    @abstractmethod
    def edits(self, key: str, value: Value, files: Mapping[str, str]) -> Iterator[Edit]: ...

    @abstractmethod
    def text_of(self, key: str) -> Text | None:
        """Returns the text of a value, which may be a document of its own."""

    def spelling(self, key: str) -> str:
        return key

    def adopt(self, *, switches: bool, separator: str) -> None:
        """Takes on a tool's way of writing new keys."""
        self.switches, self.separator = switches, separator


def key_name(spelling: str) -> str:
    return spelling.lower().replace("-", "_")


def spelt(value: Value) -> str:
    if isinstance(value, list):
        return " ".join(map(str, value))
    return json.dumps(value) if isinstance(value, bool) else str(value)


class Variables(Section):
    """The environment of a command. It is set for that command alone by a word before `start`."""

    def __init__(self, variables: Mapping[str, Text], start: Text | None = None) -> None:
        self._start = start or Text()
        self._texts = {key_name(name): text for name, text in variables.items()}
        self.values = {name: text.string for name, text in self._texts.items()}

    def edits(self, key: str, value: Value, files: Mapping[str, str]) -> Iterator[Edit]:
        if value is not None:
            yield from ([(place, spelt(value))] for place in self._texts.get(key, Text()).places())
            for file, at, _ in self._start[:1].places()[:1]:
                yield [(Place(file, at, at), f"{self.spelling(key)}={spelt(value)} ")]

    def text_of(self, key: str) -> Text | None:
        return self._texts.get(key)

    def spelling(self, key: str) -> str:
        return key.upper()


class Flags(Section):
    """The arguments of one program. Of a flag that is given twice, the last counts."""

    def __init__(self, words: Sequence[Text], *, overrides: bool = False) -> None:
        """With `overrides`, a word such as `key=value` sets a key too."""
        self.words = words
        self.positional: list[Text] = []
        self._flags: dict[str, tuple[Text, Text, list[Text]]] = {}  # word, its name, its values
        taking = self.positional
        for word in words:
            match = _FLAG.match(word.string) or (overrides and _OVERRIDE.match(word.string))
            if match:
                own = [word[match.end() :]] if match[2] else []
                self._flags[key_name(match[1])] = (word, word[: match.end(1)], own)
                taking = self.positional if match[2] else own
            elif taking and UNKNOWN.fullmatch(word.string):
                self.positional.append(word)  # more likely further flags than a second value
            else:
                taking.append(word)
        self.values = {
            key: [each.string for each in own] if own[1:] else own[0].string if own else "true"
            for key, (_, _, own) in self._flags.items()
        }
        for unknown in UNKNOWN.finditer(" ".join(each.string for each in words)):
            held = [key_name(name) for name in (unknown[2] or "").split(",") if name[:1].isalpha()]
            self.values |= dict.fromkeys(held, unknown[0])
            self.doubtful = {*self.doubtful, *held}

    def name_positional(self, key: str) -> None:
        """Reads the first word that no flag takes as the value of `key`."""
        word = self.positional.pop(0)
        self._flags.setdefault(key, (word, word.giving(key), [word]))
        self.values.setdefault(key, word.string)

    def text_of(self, key: str) -> Text | None:
        return next(iter(self._flags[key][2]), None) if key in self._flags else None

    def spelling(self, key: str) -> str:
        if key in self._flags:
            return self._flags[key][1].string
        return "--" + key.replace("_", self.separator)

    def edits(self, key: str, value: Value, files: Mapping[str, str]) -> Iterator[Edit]:
        if key in self.doubtful:
            return
        if key not in self._flags:
            yield from self._additions(key, value, files)
            return
        word, name, own = self._flags[key]
        if value is None or (value is False and not own):
            yield from _removals([word] if len(word) > len(name) else [word, *own], files)
        elif own:
            new = spelt(value).title() if own[0].string in ("True", "False") else spelt(value)
            for place, text in product(own[0].places(), dict.fromkeys((new, shlex.quote(new)))):
                yield from (
                    [(place, text), *rest] for rest in _removals(own[1:], files, values_only=True)
                )
        else:
            yield from ([(p._replace(start=p.end), f" {spelt(value)}")] for p in name.places())

    def _additions(self, key: str, value: Value, files: Mapping[str, str]) -> Iterator[Edit]:
        """Puts it before the flag whose name is most like its own, or else at the very end."""
        key, *inner = key.split(".")  # a nested key is written as JSON
        text = reduce(lambda t, name: f'{{"{name}": {t}}}', inner[::-1], spelt(value))
        flag = self.spelling(key)
        spellings = [f"{flag} {each}" for each in (text, f'"{text}"', shlex.quote(text))]
        if text.startswith("{"):  # JSON, for which the other ways would only happen to work
            spellings = [f"{flag} {each}" for each in (shlex.quote(text), "".join(text.split()))]
        spellings = [flag] if value is True and self.switches else spellings
        kin = [*key.split("_") * 2, "parallel", "batch"]
        neighbours = sorted(self._flags, key=lambda name: -sum(w in name.split("_") for w in kin))
        starts = [self._flags[other][1].places()[:1] for other in neighbours[:3]]
        for (file, start, _), new in product([p for each in starts for p in each], spellings):
            gap = _GAP.search(files[file], max(0, start - 200), start)
            yield [(Place(file, start, start), new + (gap[0] if gap and gap[0] else " "))]
            if item := _LIST_GAP.search(files[file], max(0, start - 200), start):
                yield [(Place(file, start, start), new.replace(" ", "=", 1) + item[1] + item[0])]
        for origin in self.words[-1].origins[-1:] if self.words else ():
            for (file, _, end), new, quote in product(origin[::-1], spellings, (0, 1)):
                yield [(Place(file, end + quote, end + quote), f" {new}")]


def _removals(
    words: Sequence[Text], files: Mapping[str, str], *, values_only: bool = False
) -> Iterator[Edit]:
    """Removes words with the blank before them, or their whole line if nothing else is on it."""
    if not words:
        yield []
        return
    # A variable that holds the flag holds more. One that holds only its value goes with it.
    wider = set() if values_only else set(words[0].places())
    flag = [] if values_only else [words[0].places()[:1]]
    values = [[p for p in each.places()[::-1] if p not in wider] for each in words[len(flag) :]]
    for chosen in product(*flag, *values):
        stretches: list[Place] = []
        for file, start, end in chosen:
            source = files[file]
            if source[start - 1 : start] == source[end : end + 1] in ("'", '"'):
                start, end = start - 1, end + 1
            if stretches and stretches[-1].file == file and stretches[-1].end <= start:
                follows = not source[stretches[-1].end : start].strip()
                start = stretches.pop().start if follows else start
            stretches.append(Place(file, start, end))
        yield [(_with_its_blank(place, files[place.file]), "") for place in stretches]
        yield [(place, "") for place in stretches]


def _with_its_blank(place: Place, source: str) -> Place:
    file, start, end = place
    first, last = source.rfind("\n", 0, start) + 1, source.find("\n", end) + 1 or len(source)
    before, after = source[first:start], source[end:last].strip()
    continued = source[:first].endswith("\\" + line_ending(source))
    if not before.strip() and (after == "\\" or not (after or continued)):
        return Place(file, first, last)
    if not before.strip() and after:
        return Place(file, start, last - len(source[end:last].lstrip()))
    gap = _GAP.search(source, max(0, start - 200), start)
    return Place(file, gap.start() if gap else start, end)
