"""Write a stored study's HTML report, for `autotune report`."""

from pathlib import Path

from autotune.api.best import answer_of, read_study
from autotune.api.export import export_for
from autotune.api.jobs import describe
from autotune.errors import InvalidInput
from autotune.frameworks.export import launch_line
from autotune.reports.page import html_page
from autotune.specs.inputs.files import AnyPath, write_outputs


def write_report(study: AnyPath, storage: AnyPath | None, output: AnyPath | None) -> Path:
    record = read_study(study, storage)
    config = answer_of(record)
    launch, notes, files = config["evidence"].get("launch", []), [], {}
    if record.kind in ("search", "inference"):
        try:
            export = export_for(config)
            launch, notes, files = [launch_line(export)], list(export.notes), export.files
        except InvalidInput as refusal:
            notes = [str(refusal)]
    path = Path(output or f"{record.name}.html")
    if path.suffix.lower() not in (".html", ".htm"):
        raise InvalidInput(f"The report is a web page, so {path} should end in .html.")
    page = html_page(describe(config, record), record, launch=launch, notes=notes, files=files)
    return write_outputs({path: page}, [record.storage])[0]
