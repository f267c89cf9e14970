import sys
from typing import Annotated

import typer

from autotune.api.groups import TRAINING_JOB
from autotune.cli.options import Json, option

Profile = Annotated[str | None, option(TRAINING_JOB.settings["profile"])]


def warn(warning: str) -> None:
    typer.echo(warning, file=sys.stderr)  # which a live status line stands in for


def command(
    files: Annotated[
        list[str], typer.Argument(metavar="RUNS.csv...", help="Measured runs, one a row.")
    ],
    profile: Profile = None,
    worst: Annotated[str, typer.Option(metavar="N", help="Worst rows to list.")] = "5",
    plot: Annotated[
        str, typer.Option(metavar="FILE", help="Where the plot goes, or none.")
    ] = "validation.html",
    as_json: Json = False,
) -> None:
    """Score the predictions against measured training or serving runs.

    Example: autotune validate runs.csv
    """
    from autotune.api.validate import validate
    from autotune.cli.terminal import draw, open_console, print_json
    from autotune.jobs.calibration.describe import describe_validation

    with open_console(stderr=True).status("Scoring"):
        result = validate(
            files,
            warn,
            profile=profile,
            worst=worst,
            plot=None if plot.lower() == "none" else plot,
        )
    if as_json:
        print_json(result)
    else:
        draw(describe_validation(result), open_console())
