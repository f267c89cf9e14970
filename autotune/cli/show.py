"""`autotune show`."""

from typing import Annotated

import typer

from autotune.cli.options import Json, Storage


def command(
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
