"""Change the keys of the user's files until they read as a config's layout."""

from collections.abc import Iterator, Sequence
from itertools import islice

from autotune.errors import InvalidInput
from autotune.frameworks.baseline.files import Part, open_files
from autotune.frameworks.baseline.reading import Reading, read
from autotune.frameworks.user_files.keys import AUTO, Config, Key, Tool, word
from autotune.frameworks.user_files.sections import Flags, Raw, Value, spelt
from autotune.frameworks.user_files.text import edited

_MOST_EDITS_TRIED = 40  # for one key


class Writer:
    """Tries each edit on a copy of the text, and keeps it only if the files then read as meant."""

    def __init__(
        self, reading: Reading, given: Sequence[str], known: Config, config: Config
    ) -> None:
        self.reading = reading
        self.wanted = dict(config)
        for tool in reading.tools:
            self.wanted |= tool.view(config)
        self._given = given
        self._known = known

    def update(self, setting: str) -> None:
        """Writes a setting into each key that holds it already."""
        for index in range(len(self.reading.files.parts)):
            for key in self._keys(index, setting):
                self._write(index, key, add=False)

    def additions(self, setting: str) -> Iterator[None]:
        """Adds the setting's keys to one part after another, until the caller is satisfied."""
        parts = self.reading.files.parts

        def suitability(index: int) -> tuple[bool, bool, int, bool]:
            part, keys = parts[index], self._keys(index, setting)
            holds = any(key.name_in(part.raws) for key in keys if key.setting == setting)
            rank = self.reading.tools.index(part.tool)
            return holds, bool(part.prefix), rank, not isinstance(part.section, Flags)

        for index in sorted(range(len(parts)), key=suitability, reverse=True):
            for key in self._keys(index, setting):
                self._write(index, key, add=True)
            yield

    def _keys(self, index: int, setting: str) -> list[Key]:
        parts = self.reading.files.parts
        keys = parts[index].tool.keys if index < len(parts) else ()
        return [k for k in keys if k.write and setting in (k.setting, *k.serves.split())]

    def _write(self, index: int, key: Key, *, add: bool) -> None:
        if index >= len(self.reading.files.parts):
            return
        part = self.reading.files.parts[index]
        raws = self.reading.raws(part.tool)
        assert key.write is not None
        if not key.when(raws):
            return
        value = key.write(self.wanted, raws)
        names = [name for name in key.names.split() if name in part.raws]
        if add and key.adds and not key.name_in(raws) and value not in (None, key.usual):
            names = list(islice(_new_names(part, key), 1))
        for name in names:
            old = part.raws.get(name)
            if not _holds(old, value, key) and word(old or "").lower() != AUTO:
                self._edit(self.reading.files.parts[index], name, value, key)

    def _edit(self, part: Part, name: str, value: Value, key: Key) -> None:
        files = self.reading.files
        edits = part.section.edits(name.removeprefix(part.prefix), value, files.texts)
        for edit in islice(edits, _MOST_EDITS_TRIED):
            try:
                after = open_files(self._given, edited(files.texts, edit), files.folder)
            except InvalidInput:
                continue
            before, now = _values(files.parts), _values(after.parts)
            place = (part.file, part.tool, name)
            changed = {k for k in before.keys() | now.keys() if before.get(k) != now.get(k)}
            # A launcher shares its words with a program that could not be told apart from it.
            changed -= {(part.file, each.tool, name) for each in files.parts}
            if _holds(now.get(place), value, key) and all(
                self._is_meant(tool, other, now.get((file, tool, other)))
                for file, tool, other in changed
            ):
                self.reading = read(after, self._known)
                return

    def _is_meant(self, tool: Tool, name: str, raw: Raw | None) -> bool:
        """Whether a key that an edit changed too, through a variable, now holds what it should."""
        raws = self.reading.raws(tool)
        keys = [key for key in tool.keys if key.write and name in key.names.split()]
        return any(_holds(raw, key.write(self.wanted, raws), key) for key in keys if key.write)


def _values(parts: Sequence[Part]) -> dict[tuple[str, Tool, str], Raw]:
    """Returns all that the files say, with the words that no flag takes under an empty name."""
    found = {(p.file, p.tool, name): raw for p in parts for name, raw in p.raws.items()}
    for part in parts:
        if isinstance(part.section, Flags):
            found[part.file, part.tool, ""] = [each.string for each in part.section.positional]
    # A document inside a flag's value is compared by its own keys.
    return {place: raw for place, raw in found.items() if not word(raw).startswith("{")}


def _holds(raw: Raw | None, value: Value, key: Key) -> bool:
    if raw is None or value is None:
        return raw is None and value in (None, key.usual)
    if word(raw).lower() == spelt(value).lower():
        return not (isinstance(raw, list) and isinstance(value, str))  # unquoted, it fell apart
    try:
        return (
            isinstance(value, bool | int)
            and key.read(raw) == key.read(spelt(value))
            and bool(key.setting)
        )
    except ValueError:
        return False


def _new_names(part: Part, key: Key) -> Iterator[str]:
    """Yields the spellings that suit a part: flags cannot nest, and a linked file has a prefix."""
    names = [name for name in key.names.split() if name.startswith(part.prefix)]
    if isinstance(part.section, Flags):
        return (name for name in names if "." not in name and "." not in key.names)
    return iter(names)
