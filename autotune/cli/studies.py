"""The commands that use a stored study: show, export, report, dashboard and check."""

from typing import Annotated, Any

import typer

from autotune.api.groups import SLURM
from autotune.cli.options import Json, Storage, StudyName, with_flags

_TARGETS = (
    "A framework or an engine, as in deepspeed or vllm; slurm; baseline, for your own files with "
    "the new layout in them; or command, for your own, filled in. Default: the answer's own."
)


def show_command(
    study: Annotated[
        str | None,
        typer.Argument(metavar="[STUDY]", help="Its name or its file. Left out, all are listed."),
    ] = None,
    storage: Storage = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print every trial as CSV.")] = False,
    as_json: Json = False,
) -> None:
    """Print a stored study's answer again, or list the studies.

    Example: autotune show my-study
    """
    from autotune.api.best import answer_of, list_studies, read_study
    from autotune.cli.answering import print_config
    from autotune.cli.terminal import open_console, print_json, print_table
    from autotune.errors import InvalidInput
    from autotune.reports.trial_table import trials_csv

    if as_csv and (as_json or study is None):
        raise InvalidInput("--csv needs a study, and does not go with --json.")
    if study is None:
        found = list_studies(storage)
        if as_json:
            print_json(found)
        elif found:
            rows = [[str(value) for value in entry.values()] for entry in found]
            print_table(open_console(), list(found[0]), rows, left=(0, 1, 2))
        else:
            typer.echo("There is no study yet. `autotune search` makes one.")
    elif as_csv:
        typer.echo(trials_csv(read_study(study, storage)), nl=False)
    else:
        print_config(answer_of(read_study(study, storage)), as_json=as_json)


def export_command(
    study: StudyName,
    to: Annotated[str | None, typer.Option(metavar="TARGET", help=_TARGETS)] = None,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FOLDER", help="Default: the study's own folder."),
    ] = None,
    storage: Storage = None,
    as_json: Json = False,
) -> None:
    """Write a study's answer as a framework's own config, with its launch line.

    Example: autotune export my-study --to deepspeed --output run/
    """
    from autotune.api.exporting import export_study
    from autotune.cli.terminal import open_console, print_json, print_labelled, print_to_paste

    exported = export_study(study, storage, to, output, write=bool(output) or not as_json)
    if as_json:
        print_json(exported.content)
        return
    console = open_console()
    for line in exported.difference:
        colours = {"+": "green", "-": "red", "@": "dim"}
        style = "" if line[:3] in ("+++", "---") else colours.get(line[0], "")
        console.print(line, style=style, markup=False, highlight=False, soft_wrap=True)
    for path in exported.paths:
        print_to_paste(console, str(path), "Wrote")
    for note in exported.notes:
        print_labelled(console, "Note", [note])
    for line in exported.launch:
        print_to_paste(console, line, "Launch")


def report_command(
    study: StudyName,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Default: STUDY.html.")
    ] = None,
    storage: Storage = None,
) -> None:
    """Write a study as one HTML file that works offline.

    Example: autotune report my-study --output report.html
    """
    from autotune.api.exporting import write_report

    typer.echo(f"Wrote {write_report(study, storage, output)}")


def dashboard_command(
    study: Annotated[
        str | None, typer.Argument(metavar="[STUDY]", help="Default: the latest in studies/.")
    ] = None,
    storage: Storage = None,
    port: Annotated[str, typer.Option(metavar="N", help="0 picks a free one.")] = "8080",
) -> None:
    """Browse a study in the Optuna dashboard, on 127.0.0.1.

    Example: autotune dashboard my-study
    """
    from autotune.api.dashboard import open_dashboard

    server, address = open_dashboard(study, storage, port)
    with server:
        typer.echo(f"The dashboard is at {address} (Ctrl-C ends it).")
        server.serve_forever()


@with_flags(SLURM)
def check_command(
    study: StudyName,
    storage: Storage = None,
    as_json: Json = False,
    tolerance: Annotated[
        str | None,
        typer.Option(metavar="SHARE", help="A smaller loss is no regression. Default: 10%."),
    ] = None,
    trials: Annotated[
        str | None, typer.Option(metavar="N", help="Most runs, after the warm-up.")
    ] = None,
    trial_timeout: Annotated[
        str | None, typer.Option(metavar="SECONDS", help="Time for each run.")
    ] = None,
    **slurm: Any,
) -> None:
    """Measure a study's winner again, and exit with 1 if it has become slower.

    It runs the command that the study holds, and lists what changed in the environment.

    Example: autotune check nightly-threads --tolerance 5%
    """
    from autotune.api.check import check
    from autotune.cli.terminal import draw, open_console, print_json
    from autotune.jobs.timing.describe import describe_check

    result = check(study, storage, tolerance, trials=trials, trial_timeout=trial_timeout, **slurm)
    if as_json:
        print_json(result)
    else:
        draw(describe_check(result), open_console())
    if not result["passed"]:
        raise typer.Exit(1)
