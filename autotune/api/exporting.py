"""Write a stored study's export or HTML report to files, for `autotune export` and `report`."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.api.best import answer_of, read_study
from autotune.api.export import changed_files, export_for, rewrites_files
from autotune.api.jobs import describe
from autotune.errors import InvalidInput
from autotune.frameworks.export import ByHand, launch_line
from autotune.reports.page import Launch, html_page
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


def write_report(study: AnyPath, storage: AnyPath | None, output: AnyPath | None) -> Path:
    record = read_study(study, storage)
    config = answer_of(record)
    path = Path(output or f"{record.name}.html")
    if path.suffix.lower() not in (".html", ".htm"):
        raise InvalidInput(f"The report is a web page, so {path} should end in .html.")
    evidence = config["evidence"]
    launch, others = Launch(evidence.get("launch", ())), {}
    if record.kind in ("search", "inference"):
        launch = _launch(config)
        others = {
            title: _launch(best | {"evidence": evidence | best["evidence"]})
            for title, best in _best_of_each(evidence)
        }
    page = html_page(describe(config, record), record, launch, others)
    return write_outputs({path: page}, [record.storage])[0]


def _best_of_each(evidence: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    if "server_line" in evidence:  # it is the winner's, and ours would lack the user's other flags
        return
    for batch, best in evidence.get("by_batch", {}).items():
        yield f"at {'concurrency' if 'engine' in best else 'batch'} {batch}", best
    for cluster, best in evidence.get("by_cluster", {}).items():
        if best["evidence"]["status"] in ("ok", "late") and not best["evidence"]["chosen"]:
            yield f"on {cluster}", best


def _launch(config: Mapping[str, Any]) -> Launch:
    try:
        export = export_for(config)
    except InvalidInput as refusal:
        return Launch(notes=[str(refusal)])
    cautions = [note for note in export.notes if isinstance(note, ByHand)]
    notes = [note for note in export.notes if note not in cautions]
    return Launch([launch_line(export)], notes, cautions, export.files)
