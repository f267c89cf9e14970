"""The export target `baseline`: the user's own files, with the layout of a config in them.

Each edit is tried on a copy of the text, and kept only if the files then read as meant and the
script gives every other program what it did before. A layout is written whole or not at all.
"""

import difflib
import os
import re
import shlex
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice, zip_longest
from pathlib import Path
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.baseline import serving, training
from autotune.frameworks.baseline.files import LINE, FileReference, Files, Part, read_exactly
from autotune.frameworks.baseline.merge import digest
from autotune.frameworks.baseline.reading import read
from autotune.frameworks.user_files.keys import AUTO, Config, Key, Tool, word
from autotune.frameworks.user_files.sections import Flags, Raw, Value, spelt
from autotune.frameworks.user_files.text import UNKNOWN, Edit, edited
from autotune.specs.inputs.secrets import secret_variables, without_secrets
from autotune.specs.inputs.settings import declared
from autotune.specs.inputs.values import given
from autotune.specs.settings.training import Layout
from autotune.trials.command import as_text

_KeyPlace = tuple[str, Tool, str]  # its file, its tool and its name

_SHARDING = ("zero", "offload", "dp_overlap")  # a preset, or one key, may hold several of these
_MOST_EDITS_TRIED = 40  # for one key


@dataclass(frozen=True, kw_only=True)
class ChangedFiles:
    texts: dict[str, str]  # by the names that they are to be written under
    originals: dict[str, str]  # the path of each that is a file
    line: str  # the command line, where one was given in place of a file
    difference: list[str]  # the lines of a unified diff
    notes: tuple[str, ...]


class Unwritable(InvalidInput):
    """The user's files cannot hold the value of a setting."""

    def __init__(self, setting: str, value: Any) -> None:
        super().__init__(
            f"Your files could not be changed to {setting} {as_text(value) or 'off'} without "
            "changing something else, so nothing was written. Export without --to."
        )
        self.setting = setting


def changed_files(config: Config) -> ChangedFiles:
    """Raises InvalidInput where the files are not as they were, or cannot express the layout."""
    evidence = config.get("evidence") or {}
    if not (record := evidence.get("baseline_files")):
        raise InvalidInput(
            "This search was given none of your files. Search again with --baseline FILE, or "
            "export to a framework."
        )
    files = _reopened(record)
    writer = _writer(files, record, config)
    if (evidence.get("baseline") or {}).get("kept") and not record["overridden"]:
        held = writer.job.written_settings(writer.reading, config, record["asked"])
        writer.write([setting for setting in held if setting in record["asked"]], {})
        return _result(files, writer, [])
    settings, old = writer.write_layout(record["asked"]), writer.old
    notes = writer.job.notes(writer.reading, old, writer.wanted)
    if left := [key for key in record["overridden"] if key not in settings]:
        notes.append(
            f"The search had another {', '.join(left)} than your files, which keep theirs."
        )
    if variables := secret_variables(" ".join(record["texts"].values())):
        notes.append(f"The study holds no secrets, so supply {', '.join(variables)}.")
    return _result(files, writer, notes)


def writability(record: Mapping[str, Any]) -> Callable[[Config], bool]:
    """Returns a test of whether the files can hold a config, to be asked of the best one first.

    A rewrite takes many milliseconds. So after the first that works, one is tried only for a
    config with a kind of change that none before it had.
    """
    files = _reopened(record)
    present: dict[str, Any] = {}
    verdicts: dict[Hashable, bool] = {}

    def can_hold(config: Config) -> bool:
        present.update(present or _writer(files, record, config).old)
        sharding = (*(config.get(key) for key in _SHARDING), config["accumulation"] > 1)
        changes = {
            key: sharding if key in _SHARDING else (key, config.get(key) in (None, 1, "none"))
            for key in declared(Layout)
            if key in _SHARDING or config.get(key) != present.get(key, config.get(key))
        }
        known = [verdicts.get(change) for change in changes.values()]
        if False in known or None not in known:
            return False not in known
        try:
            _writer(files, record, config).write_layout(record["asked"])
        except InvalidInput as error:
            setting = error.setting if isinstance(error, Unwritable) else ""
            verdicts[changes.get(setting, sharding)] = False
            return False
        verdicts.update(dict.fromkeys(changes.values(), True))
        return True

    return can_hold


def with_changes(
    command: Sequence[str], before: Config, after: Config, keys: Mapping[str, Value]
) -> ChangedFiles:
    """Returns the files of a command that was observed with the settings `before`, at `after`.

    `keys` are further ones by the tool's own names. They go where the batch is set.
    """
    texts = {LINE: shlex.join(command) + "\n"}
    files = Files(given=[LINE], texts=texts, folder=Path.cwd(), kind="search").opened()
    config = training.PLAIN | {"gpus_per_node": before["gpus"], "threads": 1, **before, **after}
    changed = [key for key in after if as_text(after[key]) != as_text(before.get(key))]
    # Told the global batch, the reader would take the accumulation to follow by itself.
    known = {key: value for key, value in before.items() if key not in (*changed, "global_batch")}
    writer = _Writer(files, given(known), config)
    settings = [
        k for k in training.written_settings(writer.reading, config, changed) if k in changed
    ]
    for key in settings:  # a value that the files do not give is set in the code
        if as_text(writer.old.get(key, before.get(key))) != as_text(before.get(key)):
            raise Unwritable(key, after[key])
    writer.write(settings, keys)
    return _result(files, writer, [])


def _writer(files: Files, record: Mapping[str, Any], config: Config) -> "_Writer":
    known = {key: config[key] for key in ("layers", "task") if key in config}
    # What the user told us beside the files must not hide an edit of a key that says the same.
    stated = read(files, known).sources if record["settings"] else ()
    known |= {key: value for key, value in record["settings"].items() if key not in stated}
    writer = _Writer(files, known, config)
    if writer.job is training:
        writer.fixed = training.unwritable_settings(writer.reading, record["settings"])
    return writer


def _reopened(record: Mapping[str, Any]) -> Files:
    """A study holds only the files' paths and digests, since scripts may hold passwords."""
    texts = dict(record["texts"])
    for file, known in record["digests"].items():
        if not os.path.isfile(file):
            raise InvalidInput(
                f"{file} is no longer there, and the study holds no copy of it. Put it back, or "
                "search again with --baseline."
            )
        texts[file] = read_exactly(file)
        if digest(texts[file]) != known:
            raise InvalidInput(
                f"{file} has changed since the search, so the layout may not suit it. Search again "
                "with --baseline."
            )
    return Files(
        given=record["given"],
        texts=texts,
        folder=Path(record["folder"]),
        kind=record.get("kind") or "search",
        node_gpus=record.get("node_gpus"),
    ).opened()


def _result(files: Files, writer: "_Writer", notes: list[str]) -> ChangedFiles:
    texts, copies = writer.reading.files.texts, writer.copies
    old = files.texts | {copy: files.texts[original] for copy, original in copies.items()}
    changed = [file for file in old if texts[file] != old[file] or file in copies]
    kept = list(dict.fromkeys([*files.given, *(part.file for part in files.parts), *changed]))
    names = {file: _name(file, kept) for file in kept}
    difference = [
        without_secrets(line.rstrip("\r\n"))
        for file in changed
        for line in difflib.unified_diff(
            old[file].splitlines(),
            texts[file].splitlines(),
            files.shown(copies.get(file, file)),
            names[file],
            n=0,
        )
    ]
    notes += [
        f"Another command uses {files.shown(original)}, so this launch gets {names[copy]}."
        for copy, original in copies.items()
    ]
    named = {each.file for each in files.references if each.file != each.named_in} | files.sourced
    if linked := [names[file] for file in changed if copies.get(file, file) in named]:
        notes.append(
            f"The paths in your files are as they were. Make sure that a launch finds the new "
            f"{' and '.join(linked)}, as it does once the copies stand where the originals do."
        )
    if not changed:
        notes.insert(0, "Nothing changed: your files already have this layout.")
    return ChangedFiles(
        line=texts.get(LINE, "").strip(),
        texts={names[file]: texts[file] for file in kept},
        originals={names[file]: copies.get(file, file) for file in kept if os.path.isabs(file)},
        difference=difference,
        notes=tuple(notes),
    )


def _name(file: str, files: list[str]) -> str:
    """Files that share a name keep the folders that tell them apart."""
    same = [
        other for other in files if Path(other).name == Path(file).name and os.path.isabs(other)
    ]
    if len(same) < 2 or file not in same:
        return Path(file).name
    return Path(file).relative_to(os.path.commonpath(same)).as_posix()


class _Writer:
    def __init__(self, files: Files, known: Config, config: Config) -> None:
        self.job = serving if "engine" in config else training
        self.reading, self._known, self._config = read(files, known), known, config
        self.old = self.job.present(self.reading, config)
        planned = {**config, **self.job.launch_settings(config)}
        self.wanted = planned | {"started_by": self.reading.found["started_by"]}
        self._needs: dict[str, Any] = {}
        for tool in self.reading.tools:
            self.wanted |= tool.view(planned)
            self._needs |= tool.needs(self.old, config)
        self.wanted |= self._needs
        self.fixed: Collection[str] = ()  # the settings that may not be written
        self.copies: dict[str, str] = {}  # the original of each new file

    def write_layout(self, asked: Sequence[str]) -> list[str]:
        """Returns the settings that the files now hold as wanted, or raises InvalidInput."""
        self.job.check_expressible(self.reading, self._config)
        settings = self.job.written_settings(self.reading, self._config, asked)
        self.write(settings, {})
        if self.job is serving and (devices := serving.devices_lacking(self.reading)):
            self.wanted |= {"visible_gpus": devices, "ranks_per_node": devices}
            self.write(["visible_gpus"], {})
        return settings

    def write(self, settings: Sequence[str], keys: Mapping[str, Value]) -> None:
        """Writes our settings, with what the tools need for them, and then a tool's own keys."""
        originals, settings = self.reading.files.texts, [*settings, *self._needs]
        for setting in (each for each in settings if each not in self.fixed):
            changes = as_text(self.old.get(setting)) != as_text(self.wanted.get(setting))
            if changes or self._differs(setting):
                self._write_setting(setting)
        for name, value in keys.items():
            parts = self.reading.files.parts
            holders = (part for part in reversed(parts) if name in part.raws)
            part = next(holders, None) or self.reading.sources.get("micro_batch", parts[-1])
            key = _own_key(name)
            self.wanted[name] = value
            self._write(part, key, name, add=True)
            if not _holds(self.reading.raws(part.tool).get(name), value, key):
                raise Unwritable(name, value)
        self._copy_shared_files(originals)
        if unwritten := next(filter(self._differs, settings), None):
            raise Unwritable(unwritten, self.wanted.get(unwritten))

    def _differs(self, setting: str) -> bool:
        now = self.job.present(self.reading, self._config)
        return as_text(now.get(setting)) != as_text(self.wanted.get(setting))

    def _write_setting(self, setting: str) -> None:
        """Changes each key that holds it. Then it adds keys, to one part after another."""

        def keys(part: Part) -> list[Key]:
            return [
                k for k in part.tool.keys if k.write and setting in (k.setting, *k.serves.split())
            ]

        def suitability(part: Part) -> tuple[bool, bool, int, bool]:
            holds = any(key.name_in(part.raws) for key in keys(part) if key.setting == setting)
            rank = self.reading.tools.index(part.tool)
            return holds, bool(part.prefix), rank, not isinstance(part.section, Flags)

        for part in self.reading.files.parts:
            for key in keys(part):
                self._write(part, key, setting, add=False)
        # Megatron's settings may need more keys than those that we read them from.
        if self._differs(setting) or any(tool.varies for tool in self.reading.tools):
            for part in sorted(self.reading.files.parts, key=suitability, reverse=True):
                for key in keys(part):
                    self._write(part, key, setting, add=True)
                if not self._differs(setting):
                    return

    def _write(self, part: Part, key: Key, setting: str, *, add: bool) -> None:
        raws, current = self.reading.raws(part.tool), self._current(part)
        if not (current and key.write and key.when(raws)):
            return
        value = key.write(self.wanted, raws)
        names = [name for name in key.names.split() if name in current.raws]
        if add and key.adds and not key.name_in(raws) and value not in (None, key.usual):
            names = _new_names(current, key)[:1]
        for name in names:
            old, current = current.raws.get(name), self._current(part) or current
            if _holds(old, value, key) or word(old or "").lower() == AUTO:
                continue
            edits = current.section.edits(
                name.removeprefix(part.prefix), value, self.reading.files.texts
            )
            is_done = self._apply(edits, (part.file, part.tool, name), value, key)
            # A key that keeps its old value would contradict the others.
            if not is_done and old is not None and name == key.name_in(raws) and raws[name] == old:
                raise Unwritable(setting, self.wanted.get(setting))

    def _current(self, part: Part) -> Part | None:
        """Returns the same part of the files as they now are."""
        same = (each for each in self.reading.files.parts if each.identity == part.identity)
        return next(same, None)

    def _apply(self, edits: Iterable[Edit], place: _KeyPlace, value: Value, key: Key) -> bool:
        """Of the edits that give a key its value and do no harm, takes the least noticeable."""
        files, best = self.reading.files, None
        before, (others, asides) = _values(files), _surroundings(files)
        for edit in islice(edits, _MOST_EDITS_TRIED):
            with suppress(InvalidInput):
                after = files.edited(edited(files.texts, edit))
                now, (new_others, new_asides) = _values(after), _surroundings(after)
                # A launcher may share its words with its program, so a name may change for both.
                changed = [
                    k for k in {*before, *now} if before.get(k) != now.get(k) and k[2] != place[2]
                ]
                if not (_is_within(new_others, others) and _holds(now.get(place), value, key)):
                    continue
                if not all(self._is_meant(*each[1:], now.get(each)) for each in changed):
                    continue
                noticed = sum(a != b for a, b in zip_longest(asides, new_asides))
                noticed += any(each.file in files.sourced for each, _ in edit)
                if best is None or noticed < best[0]:
                    best = noticed, read(after, self._known)
                if not noticed:
                    break
        self.reading = best[1] if best else self.reading
        return best is not None

    def _is_meant(self, tool: Tool, name: str, raw: Raw | None) -> bool:
        """Whether a key that an edit changed too, through a variable, now holds what it should."""
        raws = self.reading.raws(tool)
        keys = [key for key in tool.keys if key.write and name in key.names.split()]
        return any(_holds(raw, key.write(self.wanted, raws), key) for key in keys if key.write)

    def _copy_shared_files(self, originals: Mapping[str, str]) -> None:
        """Gives the launch its own copy of each changed file that another command can use."""
        files = self.reading.files
        for each in files.references:
            file = each.file or each.named_in
            is_changed = files.texts[file] != originals.get(file, files.texts[file])
            if is_changed and file != each.named_in and _is_shared(files, each):
                self._copy(each, file, originals[file])
                self._copy_shared_files(originals)
                return

    def _copy(self, reference: FileReference, file: str, original: str) -> None:
        files, path = self.reading.files, Path(file)
        paths = (path.with_stem(f"{path.stem}.tuned{number or ''}") for number in count())
        copy = next(str(each) for each in paths if not each.exists())
        texts = files.texts | {file: original, copy: files.texts[file]}
        names = [copy if each == file else each for each in files.given]
        value = reference.path
        folder = value.string.removesuffix(path.name)
        edits = [[(place, Path(copy).name)] for place in value[len(folder) :].places()]
        edits += [
            [(p, folder + Path(copy).name)] for p in value.places() if not UNKNOWN.search(folder)
        ]
        for edit in edits:
            with suppress(InvalidInput):
                after = files.edited(edited(texts, edit), names)
                reading, found = read(after, self._known), [each.file for each in after.references]
                is_same = (
                    reading.found == self.reading.found
                    and _surroundings(after)[0] == _surroundings(files)[0]
                )
                if (
                    is_same
                    and copy in found
                    and after.references[found.index(copy)].path.string == folder + Path(copy).name
                ):
                    self.reading, self.copies[copy] = reading, file
                    return
        raise Unwritable("zero", self.wanted.get("zero"))


def _is_within(some: Iterable[str], others: Iterable[str]) -> bool:
    """An edit may replace a computed value, and so take away what went into it."""
    rest = iter(others)
    return all(each in rest for each in some)


def _own_key(name: str) -> Key:
    return Key(name, name, word, lambda config, raws: config[name])


def _is_shared(files: Files, reference: FileReference) -> bool:
    """Whether anything but the launch names this file, or a file that leads to it."""
    name = re.compile(rf"(?<![\w.-]){re.escape(Path(reference.path.string).name)}(?![\w.-])")
    others = (text for script in files.scripts.values() for text in script.others)
    parents = (
        each for each in files.references if each.file == reference.named_in != each.named_in
    )
    return any(map(name.search, others)) or any(_is_shared(files, each) for each in parents)


def _surroundings(files: Files) -> tuple[list[str], list[str]]:
    """Returns what the scripts give to other programs, and what they only print or export."""
    others, asides = [], []
    own = {each.path.string for each in files.references if not _is_shared(files, each)}
    for script in files.scripts.values():
        others += script.others
        asides += script.asides
        for name, text in script.trace.written.items():
            is_read = any(name in each for each in script.others if "\0" in each)
            (others if is_read else asides).extend([] if name in own else [name, text.string])
    return others, asides


def _values(files: Files) -> dict[_KeyPlace, Raw]:
    """Returns all that the files say, with the words that no flag takes under an empty name."""
    found = {(p.file, p.tool, name): raw for p in files.parts for name, raw in p.raws.items()}
    for part in files.parts:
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


def _new_names(part: Part, key: Key) -> list[str]:
    """Returns the spellings that suit a part. Flags nest only in a value that is a document."""
    names = [name for name in key.names.split() if name.startswith(part.prefix)]
    if not isinstance(part.section, Flags) or "." not in key.names:
        return names
    prefixes = tuple(link.prefix for link in part.tool.links if link.prefix)
    return [name for name in names if name.startswith(prefixes)]
