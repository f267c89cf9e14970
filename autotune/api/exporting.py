"""Write a stored study's export to files, for `autotune export`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.api.best import answer_of
from autotune.api.export import export_for
from autotune.errors import InvalidInput
from autotune.inputs.files import AnyPath, check_output, read_bytes, write_text
from autotune.launch.export import launch_line
from autotune.tuning import studies


@dataclass(frozen=True, kw_only=True)
class Exported:
    content: Any
    paths: list[Path]
    launch: list[str]
    notes: tuple[str, ...]


def export_study(
    study: AnyPath, storage: AnyPath | None, target: str | None, output: str | None, *, write: bool
) -> Exported:
    place = studies.find(study, storage)
    config = answer_of(studies.read(place))
    if config["evidence"]["kind"] in ("threads", "tune") and target is None:
        settings = {key: value for key, value in config.items() if key != "evidence"}
        launch = config["evidence"].get("launch", [])
        return Exported(content=settings, paths=[], launch=launch, notes=())
    export = export_for(config, target)
    folder = Path(output).expanduser() if output else _shortest(place.folder)
    files = {folder / name: text for name, text in export.files.items()} if write else {}
    model = config.get("model")
    inputs = [place.storage.address, model, config.get("gpu"), config.get("profile")]
    for path, text in files.items():
        check_output(path, [*inputs, model and Path(model, "config.json")])
        if output and os.path.exists(path) and read_bytes(path) != text.encode():
            raise InvalidInput(
                f"{path} is already there, and differs. Move it, or change --output."
            )
    return Exported(
        content=export.content,
        paths=[write_text(path, text) for path, text in files.items()],
        launch=[launch_line(export.at(folder))] if export.argv else [],
        notes=export.notes,
    )


def _shortest(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
