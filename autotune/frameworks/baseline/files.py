"""Open the user's files, tell whose each is, and follow the files that they name."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from autotune.errors import InvalidInput
from autotune.frameworks.baseline.commands import launch_of
from autotune.frameworks.baseline.registry import tool_of
from autotune.frameworks.deepspeed import reader as deepspeed
from autotune.frameworks.torch import fsdp
from autotune.frameworks.transformers import reader as trainer
from autotune.frameworks.user_files.keys import Link, Raws, Tool, word
from autotune.frameworks.user_files.python_settings import PythonSettings
from autotune.frameworks.user_files.sections import Section
from autotune.frameworks.user_files.text import UNKNOWN, Text, readable
from autotune.frameworks.user_files.trees import Tree, is_json, parse_tree
from autotune.specs.inputs.files import MAX_YAML_BYTES, read_bytes

# The names of a command line, and of a dict of a tool's keys, that are given in place of files.
LINE, DICT = "command.sh", "config.json"
MAX_FILES = 32
_DOCUMENT = re.compile(r"\.(jsonc?|ya?ml|hjson|py)$", re.I)
_YAML_START = re.compile(r"(?:[\s\ufeff]|#[^\n]*\n|---)*+[\w-]+:(\s|$)")
_FOLDERS_UP = 4


@dataclass(frozen=True)
class Part:
    """What one file, or one command in it, tells one tool."""

    tool: Tool
    section: Section
    file: str
    prefix: str = ""

    @property
    def raws(self) -> Raws:
        return {self.prefix + key: raw for key, raw in self.section.values.items()}


@dataclass
class Files:
    texts: dict[str, str]  # by their full paths, LINE or DICT. None of them is read again.
    folder: Path  # where the user was, from which relative paths lead
    parts: list[Part] = field(default_factory=list)  # a later one of a tool overrides an earlier
    notes: list[str] = field(default_factory=list)
    sourced: set[str] = field(default_factory=set)  # scripts that others read their variables from
    links: list[tuple[str, str]] = field(default_factory=list)  # a file, and one that it names
    _given: Sequence[str] = ()
    _missing: list[tuple[Tool, str]] = field(default_factory=list)
    _written: Mapping[str, Text] = field(default_factory=dict)  # by a script, before it launches

    def shown(self, file: str) -> str:
        if file in (LINE, DICT):
            return "your command line" if file == LINE else "your dict"
        path = Path(file)
        return str(path.relative_to(self.folder) if path.is_relative_to(self.folder) else path)

    def find(self, name: str, named_in: str) -> str | None:
        """Returns the path of a file or folder that another names, wherever that is launched."""
        tail = UNKNOWN.split(name)[-1]
        path = Path(os.path.expanduser(tail) if tail == name else tail.lstrip("/"))
        beside = self.folder if named_in in (LINE, DICT) else Path(named_in).parent
        bases = [beside, self.folder, *beside.parents[:_FOLDERS_UP]]
        found = [base / path for base in bases] + [beside / path.name]
        given = (file for file in self._given if Path(file).name == path.name)
        there = (os.path.abspath(each) for each in found if path.name and os.path.exists(each))
        return next(given, None) or next(there, None)

    def open(self, given: Sequence[str]) -> None:
        self._given = given
        for file in sorted(given, key=lambda name: not name.endswith(".json")):
            if all(part.file != file for part in self.parts):
                with self._reading(file):
                    self._open(file)
        # A file that was given stands in for one of its tool that could not be found.
        at_hand = {
            part.tool
            for part in self.parts
            if part.file in given and isinstance(part.section, Tree)
        }
        self.notes += [note for tool, note in self._missing if tool not in at_hand]

    def _open(self, file: str) -> None:
        text = self._text(file)
        if _DOCUMENT.search(file) or is_json(text.string) or _YAML_START.match(text.string):
            tree = _document(file, text)
            if "fsdp" not in tree.values and any(re.fullmatch(fsdp.MARKS, k) for k in tree.values):
                self._add(Part(trainer.TOOL, tree, file, "fsdp_config."), first=True)
                return
            if not (tool := tool_of(tree.values, flags=False)):
                raise InvalidInput(
                    "its keys are not those of DeepSpeed, accelerate, TrainingArguments, Axolotl, "
                    "LLaMA-Factory, vLLM or SGLang, nor our own settings, as in `tp: 2`."
                )
            self._add(Part(tool, tree, file), first=True)
            return
        launch = launch_of(text, lambda name: self._source(name, file))
        self._written = launch.written
        self.notes += [f"{self.shown(file)}: {note}" for note in launch.notes]
        for name, tool in launch.documents:
            self._follow(name, file, tool, "", "the launch line")
        for tool, section in launch.sections:
            self._add(Part(tool, section, file))

    def _add(self, part: Part, *, first: bool = False) -> None:
        """A document goes before any flags, which override it."""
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
        if link.tool and isinstance(section, Tree) and (inner := section.part(key)):
            self._add(Part(tool, inner, part.file))
        elif value and is_json(value.string):
            self._add(Part(tool, parse_tree(value), part.file, link.prefix), first=True)
        elif value and word(value.string).lower() not in ("", "none", "true", "false"):
            self._follow(value.string, part.file, tool, link.prefix, section.spelling(key))

    def _follow(self, name: str, named_in: str, tool: Tool | None, prefix: str, key: str) -> None:
        if written := self._written.get(name):
            file, text = named_in, written
        elif (found := self.find(name, named_in)) and os.path.isfile(found):
            if found not in self._given and self._is_given(tool):
                self.notes.append(
                    f"{self.shown(named_in)} names {readable(name)}, in place of which the file "
                    "that you gave was read."
                )
                return
            if (named_in, found) in self.links or found == named_in:
                return
            self.links.append((named_in, found))
            self.parts = [part for part in self.parts if part.file != found]
            file, text = found, self._text(found)
        else:
            if tool:
                note = f"{self.shown(named_in)}: {key} names {readable(name)}, which was not found."
                self._missing.append((tool, f"{note} Give it with another --baseline."))
            return
        if tool:
            with self._reading(file):
                self._add(Part(tool, parse_tree(text), file, prefix), first=True)
            return
        with suppress(InvalidInput):  # a program's other files are none of our business
            tree = _document(file, text)
            if tool := tool_of(tree.values, flags=False):
                self._add(Part(tool, tree, file), first=True)
                return
        self.links = [link for link in self.links if link[1] != file]

    def _is_given(self, tool: Tool | None) -> bool:
        """Only DeepSpeed's files are whole: those of other tools may add up."""
        own = (part for part in self.parts if part.file in self._given)
        return tool is deepspeed.TOOL and any(
            p.tool is tool and _DOCUMENT.search(p.file) for p in own
        )

    def _source(self, name: str, named_in: str) -> Text | None:
        file = self.find(name, named_in)
        # A virtual environment's scripts hold nothing of the job.
        if (
            not file
            or not os.path.isfile(file)
            or re.search(r"activate|conda|rc$|profile", Path(file).name)
        ):
            return None
        with suppress(InvalidInput):
            text = self._text(file)
            self.sourced.add(file)
            return text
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
            raise InvalidInput(f"{self.shown(file)}: it is nested too deeply.") from None
        except InvalidInput as error:
            if not str(error)[0].islower() or any(
                str(error).startswith(self.shown(f)) for f in self.texts
            ):
                raise
            raise InvalidInput(f"{self.shown(file)}: {error}") from None


def _document(file: str, text: Text) -> Section:
    return PythonSettings(text) if file.endswith(".py") else parse_tree(text)


def open_files(given: Sequence[str], texts: Mapping[str, str], folder: Path) -> Files:
    files = Files(dict(texts), folder)
    files.open(given)
    return files


def read_exactly(file: str) -> str:
    """Keeps a byte-order mark and the line endings, which the file has to be given back with."""
    try:
        return read_bytes(file, MAX_YAML_BYTES).decode("utf-8")
    except UnicodeDecodeError:
        raise InvalidInput(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
