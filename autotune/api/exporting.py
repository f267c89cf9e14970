"""Write a stored study's export to files, for `autotune export`."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.api.best import answer_of
from autotune.api.export import changed_files, export_for, rewrites_files
from autotune.frameworks.export import launch_line
from autotune.specs.inputs.files import AnyPath, write_outputs
from autotune.tuning.storage import studies


@dataclass(frozen=True, kw_only=True)
class Exported:
    content: Any
    paths: list[Path]
    launch: list[str]
    notes: tuple[str, ...]
    difference: Sequence[str] = ()  # from the user's own files, as the lines of a unified diff


def export_study(
    study: AnyPath, storage: AnyPath | None, target: str | None, output: str | None, *, write: bool
) -> Exported:
    place = studies.find(study, storage)
    config = answer_of(studies.read(place))
    if config["evidence"]["kind"] in ("threads", "tune") and target is None:
        settings = {key: value for key, value in config.items() if key != "evidence"}
        launch = config["evidence"].get("launch", [])
        return Exported(content=settings, paths=[], launch=launch, notes=())
    folder = Path(output).expanduser() if output else _shortest(place.folder)
    model, record = config.get("model"), config["evidence"].get("baseline_files") or {}
    model = model if isinstance(model, str) else None  # a transformers config names no file
    inputs = [place.storage.address, model, config.get("gpu"), config.get("profile")]
    inputs += [model and Path(model, "config.json"), *record.get("digests", ())]

    def written(texts: Mapping[str, str]) -> list[Path]:
        files = {folder / name: text for name, text in texts.items()}
        return write_outputs(files, inputs) if write else []

    if rewrites_files(config, target):
        changed = changed_files(config)
        paths = written(changed.texts)
        for name, original in changed.originals.items() if write else ():
            shutil.copymode(original, folder / name)  # a script still runs, and stays private
        return Exported(
            content=changed.texts,
            paths=paths,
            launch=[changed.line] if changed.line else [],
            notes=changed.notes,
            difference=changed.difference,
        )
    export = export_for(config, target)
    offers = {
        "baseline": record.get("writable")
        and rewrites_files(config, "baseline")
        and "writes your own files with this layout in them",
        "command": config["evidence"].get("command")
        and config.get("layers")
        and "fills in your own command",
    }
    others = [f"--to {name} {does}." for name, does in offers.items() if does and target is None]
    return Exported(
        content=export.content,
        paths=written(export.files),
        launch=[launch_line(export.at(folder))] if export.argv else [],
        notes=(*export.notes, *others),
    )


def _shortest(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
