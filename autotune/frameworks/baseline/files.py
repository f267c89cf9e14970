"""Open the user's files, tell whose each is, and follow the files that they name."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from autotune.errors import InvalidInput
from autotune.frameworks.baseline.commands import DOCUMENT, Launches, compose_script, launches_of
from autotune.frameworks.baseline.registry import TRAINERS, UNPLANNED, USERS_SCRIPTS, tool_of
from autotune.frameworks.deepspeed import reader as deepspeed
from autotune.frameworks.torch import fsdp
from autotune.frameworks.transformers import reader as trainer
from autotune.frameworks.user_files.documents import PythonSettings, Tree, is_json, parse_tree
from autotune.frameworks.user_files.keys import Link, Raws, Tool, unplanned, word
from autotune.frameworks.user_files.sections import Section
from autotune.frameworks.user_files.text import UNKNOWN, Text, readable
from autotune.specs.inputs.files import MAX_YAML_BYTES, read_bytes

# The names of a command line, and of a dict of a tool's keys, that are given in place of files.
LINE, DICT = "command.sh", "config.json"
MAX_FILES = 32
_YAML_START = re.compile(r"(?:[\s\ufeff]|#[^\n]*\n|---)*+[\w-]+:(\s|$)")
_FOLDERS_UP = 4


@dataclass(frozen=True)
class Part:
    """What one file, or one command in it, tells one tool."""

    tool: Tool
    section: Section
    file: str
    prefix: str = ""
    position: int = -1  # among the sections of a launch

    @property
    def identity(self) -> tuple[object, ...]:
        """It stays the same through edits."""
        return self.file, self.tool, self.prefix, self.position

    @property
    def raws(self) -> Raws:
        return {self.prefix + key: raw for key, raw in self.section.values.items()}


@dataclass(frozen=True)
class FileReference:
    """A path in one of the user's files, and the file that it leads to, if that was found."""

    named_in: str
    path: Text
    tool: Tool | None  # None for a file of the launch's program
    prefix: str = ""  # under which its keys stand, where it holds a part of another's
    file: str | None = None
    is_made: bool = False  # or changed, by a command of the script that is not followed


@dataclass(kw_only=True)
class Files:
    given: Sequence[str]
    texts: dict[str, str]  # by their full paths, LINE or DICT. None of them is read again.
    folder: Path  # where the user was, from which relative paths lead
    kind: str
    node_gpus: int | None = None  # that a script finds if it counts them
    positions: Mapping[str, int] = field(default_factory=dict)  # of the commands to read, if fixed
    parts: list[Part] = field(default_factory=list)  # a later one of a tool overrides an earlier
    scripts: dict[str, Launches] = field(default_factory=dict)
    references: list[FileReference] = field(default_factory=list)
    sourced: set[str] = field(default_factory=set)  # scripts that others read their variables from
    notes: list[str] = field(default_factory=list)
    _script: Launches | None = None  # that is being read

    def shown(self, file: str) -> str:
        if file in (LINE, DICT):
            return "your command line" if file == LINE else "your dict"
        path = Path(file)
        return str(path.relative_to(self.folder) if path.is_relative_to(self.folder) else path)

    def find(self, name: str, named_in: str, entered: str | None = None) -> str | None:
        """Returns the path of a file or folder that another names, wherever that is launched."""
        if entered is None and self._script:
            entered = self._script.chosen.command.folder
        path, beside = (
            _known_end(name),
            self.folder if named_in in (LINE, DICT) else Path(named_in).parent,
        )
        bases = [beside, self.folder, *beside.parents[:_FOLDERS_UP]]
        inner = [base / _known_end(entered) for base in bases] if entered else []
        inner = [each for each in inner if each.is_dir()]
        is_relative = not UNKNOWN.search(name + (entered or ""))
        found = [base / path for base in inner]
        found += [] if inner and is_relative else [base / path for base in bases]
        paths = (
            [os.path.abspath(each) for each in (*found, beside / path.name)] if path.name else []
        )
        given = (file for file in self.given if Path(file).name == path.name)
        there = (each for each in paths if each in self.texts or os.path.exists(each))
        return next(given, None) or next(there, None)

    @property
    def missing(self) -> list[FileReference]:
        """A file that was given stands in for one of its tool that could not be found."""
        parts = (part for part in self.parts if part.file in self.given)
        tools = {part.tool for part in parts if isinstance(part.section, Tree)}
        at_hand = [*tools, None] if tools & {*TRAINERS} else [*tools]
        return [each for each in self.references if not each.file and each.tool not in at_hand]

    def opened(self) -> "Files":
        for file in sorted(self.given, key=lambda name: not name.endswith(".json")):
            if all(part.file != file for part in self.parts) and file not in self.sourced:
                with self._reading(file):
                    self._open(file)
        # A program's flags are those of the tool whose file it is given.
        tools = [part.tool for part in self.parts if part.tool in TRAINERS]
        for index, part in enumerate(self.parts if tools else ()):
            if part.tool in USERS_SCRIPTS:
                self.parts[index] = replace(part, tool=max(tools, key=TRAINERS.index))
        return self

    def edited(self, texts: Mapping[str, str], given: Sequence[str] = ()) -> "Files":
        """Returns the same launch, read from other texts."""
        return Files(
            given=given or self.given,
            texts=dict(texts),
            folder=self.folder,
            kind=self.kind,
            node_gpus=self.node_gpus,
            positions={file: script.position for file, script in self.scripts.items()},
        ).opened()

    def _open(self, file: str) -> None:
        text = self._text(file)
        if not (DOCUMENT.search(file) or is_json(text.string) or _YAML_START.match(text.string)):
            self._open_script(file, text)
        elif isinstance(tree := _document(file, text), Tree) and (script := compose_script(tree)):
            has_variables = Path(file).with_name(".env").is_file()  # Compose reads it unasked
            first = Text.implied("source .env" if has_variables else "")
            self._open_script(file, Text.joined([first, script], "\n"))
        elif "fsdp" not in tree.values and any(re.fullmatch(fsdp.MARKS, k) for k in tree.values):
            self._add(Part(trainer.TOOL, tree, file, "fsdp_config."), first=True)
        elif tool := tool_of(tree.values, flags=False):
            self._add(Part(tool, tree, file), first=True)
        elif any(key.name_in(tree.values) for key in trainer.OWN_PROGRAM.keys):
            self._add(Part(trainer.OWN_PROGRAM, tree, file), first=True)
        else:
            raise InvalidInput(
                "its keys are not those of DeepSpeed, accelerate, TrainingArguments, Axolotl, "
                "LLaMA-Factory, vLLM or SGLang, nor our own settings, as in `tp: 2`."
            )

    def _open_script(self, file: str, text: Text) -> None:
        def source(name: str, entered: str) -> Text | None:
            return self._source(name, file, entered)

        script = launches_of(text, source, self.kind, self.positions.get(file), self.node_gpus)
        self._script = self.scripts[file] = script
        launch = script.chosen
        if script.jobs > 1:
            at = next(place for each in launch.command.words for place in each[:1].places())
            self.notes.append(
                f"{self.shown(file)} launches {script.jobs} jobs. Only the one on line "
                f"{self.texts[at.file].count(chr(10), 0, at.start) + 1} was read."
            )
        for path in launch.documents if launch.tool not in UNPLANNED else ():
            self._follow(FileReference(file, path, None if launch.program else launch.tool))
        for position, (tool, section) in enumerate(launch.sections):
            self._add(Part(tool, section, file, position=position))
        self._script = None

    def _add(self, part: Part, *, first: bool = False) -> None:
        """A document goes before any flags, which override it."""
        if part.tool in UNPLANNED:
            raise unplanned(f"a job of {part.tool.title}")
        if len(self.parts) > MAX_FILES:
            raise InvalidInput(f"it leads to more than {MAX_FILES} files.")
        part.section.adopt(switches=part.tool.switches, separator=part.tool.separator)
        self.parts.insert(0 if first else len(self.parts), part)
        for link in part.tool.links if not part.prefix else ():
            for name in link.names.split():
                self._link(part, link, name)

    def _link(self, part: Part, link: Link, key: str) -> None:
        tool, section = link.tool or part.tool, part.section
        value = section.text_of(key)
        if key in section.doubtful:
            value = Text.implied(word(section.values[key]))
        if link.tool and isinstance(section, Tree) and (inner := section.part(key)):
            self._add(Part(tool, inner, part.file))
        elif value and is_json(value.string):
            self._add(Part(tool, parse_tree(value), part.file, link.prefix), first=True)
        elif value and word(value.string).lower() not in (
            "",
            "none",
            "true",
            "false",
            *link.presets,
        ):
            self._follow(FileReference(part.file, value, tool, link.prefix))

    def _follow(self, reference: FileReference) -> None:
        name, named_in, tool = reference.path.string, reference.named_in, reference.tool
        made = self._script.trace.written if self._script else {}
        written = {os.path.normpath(k): text for k, text in made.items()}.get(
            os.path.normpath(name)
        )
        file = self.find(name, named_in) if written is None else named_in if written else None
        if not file or os.path.isdir(file):
            self.references.append(replace(reference, is_made=written is not None))
            return
        if not written:
            if file not in self.given and self._is_given(tool):
                self.notes.append(
                    f"{self.shown(named_in)} names {readable(name)}, in place of which the file "
                    "that you gave was read."
                )
                return
            if file == named_in or any(
                (r.named_in, r.file) == (named_in, file) for r in self.references
            ):
                return
            self.parts = [part for part in self.parts if part.file != file]
        self.references.append(replace(reference, file=file))
        text = written or self._text(file)
        with self._reading(file):
            if tool:
                self._add(Part(tool, parse_tree(text), file, reference.prefix), first=True)
                return
            try:
                tree = _document(name, text)
            except InvalidInput:
                return  # a program's other files are none of our business
            tool = tool_of(tree.values, flags=False)
            if tool or not ("model_type" in tree.values or name.endswith(".py")):
                self._add(Part(tool or trainer.OWN_PROGRAM, tree, file), first=True)

    def _is_given(self, tool: Tool | None) -> bool:
        """Only DeepSpeed's files are whole: those of other tools may add up."""
        own = (part for part in self.parts if part.file in self.given)
        return tool is deepspeed.TOOL and any(
            p.tool is tool and DOCUMENT.search(p.file) for p in own
        )

    def _source(self, name: str, named_in: str, entered: str) -> Text | None:
        with suppress(InvalidInput):
            if file := self.find(name, named_in, entered):
                text = self._text(file)
                self.sourced.add(file)
                return text
        self.notes.append(f"{self.shown(named_in)} runs {readable(name)}, which was not found.")
        return None

    def _text(self, file: str) -> Text:
        if file not in self.texts:
            self.texts[file] = read_exactly(file)
        return Text.of_file(file, self.texts[file])

    @contextmanager
    def _reading(self, file: str) -> Iterator[None]:
        try:
            yield
        except RecursionError:
            raise _FaultyFile(f"{self.shown(file)}: it is nested too deeply.") from None
        except _FaultyFile:
            raise
        except InvalidInput as error:
            raise _FaultyFile(f"{self.shown(file)}: {error}") from None


class _FaultyFile(InvalidInput):
    """An error whose message names its file already."""


def _known_end(name: str) -> Path:
    """Returns what follows the last unknown part of a path, as in `$HERE/ds.json`."""
    end = name[max((each.end() for each in UNKNOWN.finditer(name)), default=0) :]
    return Path(os.path.expanduser(end) if end == name else end.lstrip("/"))


def _document(file: str, text: Text) -> Section:
    return PythonSettings(text) if file.endswith(".py") else parse_tree(text)


def read_exactly(file: str) -> str:
    """Keeps a byte-order mark and the line endings, which the file has to be given back with."""
    try:
        return read_bytes(file, MAX_YAML_BYTES).decode("utf-8")
    except InvalidInput as error:
        raise _FaultyFile(str(error)) from None
    except UnicodeDecodeError:
        raise _FaultyFile(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
