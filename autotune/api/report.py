"""Write a stored study's HTML report, for `autotune report`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from autotune.api.best import answer_of, read_study
from autotune.api.export import export_for
from autotune.api.jobs import describe
from autotune.errors import InvalidInput
from autotune.frameworks.export import ByHand, launch_line
from autotune.reports.page import Launch, html_page
from autotune.specs.inputs.files import AnyPath, write_outputs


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
