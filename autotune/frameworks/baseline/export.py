"""The export target `baseline`: the user's own files, with the layout of a config in them."""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.baseline import serving, training
from autotune.frameworks.baseline.files import LINE, Files, open_files, read_exactly
from autotune.frameworks.baseline.merge import digest
from autotune.frameworks.baseline.reading import read
from autotune.frameworks.baseline.writing import Writer
from autotune.frameworks.user_files.keys import Config
from autotune.specs.inputs.secrets import without_secrets
from autotune.trials.placeholders import as_text

_STANDS_FOR_A_SECRET = re.compile(r"\$\{?(\w*(?:TOKEN|KEY|SECRET|PASS\w*D))\b")


@dataclass(frozen=True, kw_only=True)
class ChangedFiles:
    texts: dict[str, str]  # by the names that they are to be written under
    originals: dict[str, str]  # the path of each that is a file
    line: str  # the command line, where one was given in place of a file
    difference: list[str]  # the lines of a unified diff
    notes: tuple[str, ...]


def changed_files(config: Config) -> ChangedFiles:
    """Raises InvalidInput where the files are not as they were, or cannot express the layout."""
    record = (config.get("evidence") or {}).get("baseline_files")
    if not record:
        raise InvalidInput(
            "This search was given none of your files. Search again with --baseline FILE, or "
            "export to a framework."
        )
    files = _reopened(record)
    known = {"layers": config["layers"], **record["settings"]}
    before = read(files, known)
    job = serving if "engine" in config else training
    job.check_expressible(before, config)
    writer = Writer(before, record["given"], known, {**config, **job.launch_settings(config)})
    old, wanted = job.present(before, config), writer.wanted
    settings = job.written_settings(before, config, record["asked"])

    def differs(setting: str) -> bool:
        return as_text(job.present(writer.reading, config).get(setting)) != as_text(
            wanted.get(setting)
        )

    for setting in settings:
        changes = as_text(old.get(setting)) != as_text(wanted.get(setting))
        if changes or differs(setting):
            writer.update(setting)
            for _ in (
                writer.additions(setting)
                if differs(setting) or job.has_companions(writer.reading)
                else ()
            ):
                if not differs(setting):
                    break
    notes = job.notes(writer.reading, old, wanted, list(filter(differs, settings)))
    if left := [key for key in record["overridden"] if key not in settings]:
        notes.append(
            f"The search had another {', '.join(left)} than your files, which keep theirs."
        )
    return _result(files, writer.reading.files.texts, record, notes)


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
    return open_files(record["given"], texts, Path(record["folder"]))


def _result(
    files: Files, texts: Mapping[str, str], record: Mapping[str, Any], notes: list[str]
) -> ChangedFiles:
    changed = [file for file, text in files.texts.items() if texts[file] != text]
    kept = list(dict.fromkeys([*record["given"], *(part.file for part in files.parts), *changed]))
    names = {file: _name(file, kept) for file in kept}
    difference = [
        without_secrets(line.rstrip("\r\n"))
        for file in changed
        for line in difflib.unified_diff(
            files.texts[file].splitlines(),
            texts[file].splitlines(),
            files.shown(file),
            names[file],
            n=0,
        )
    ]
    named = {file for _, file in files.links} | files.sourced
    if linked := [names[file] for file in changed if file in named]:
        notes.append(
            f"The paths in your files are as they were. Make sure that a launch finds the new "
            f"{' and '.join(linked)}, as it does once the copies replace the originals."
        )
    if not changed and not notes:
        notes.append("Nothing changed: your files already have this layout.")
    if variables := _STANDS_FOR_A_SECRET.findall(" ".join(record["texts"].values())):
        notes.append(f"The study holds no secrets, so supply {' and '.join(variables)}.")
    return ChangedFiles(
        line=texts.get(LINE, "").strip(),
        texts={names[file]: texts[file] for file in kept},
        originals={names[file]: file for file in kept if os.path.isabs(file)},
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
