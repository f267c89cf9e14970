"""`autotune report`."""

from typing import Annotated

import typer

from autotune.cli.options import Storage, StudyName


def command(
    study: StudyName,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Default: STUDY.html.")
    ] = None,
    storage: Storage = None,
) -> None:
    """Write a study as one HTML file that works offline.

    Example: autotune report my-study --output report.html
    """
    from autotune.api.report import write_report

    typer.echo(f"Wrote {write_report(study, storage, output)}")
