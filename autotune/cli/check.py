"""`autotune check`."""

from typing import Annotated, Any

import typer

from autotune.api.groups import SLURM
from autotune.cli.options import Json, Storage, StudyName, with_flags


@with_flags(SLURM)
def command(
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
