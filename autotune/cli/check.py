"""`autotune check`."""

from typing import Any

import typer

from autotune.cli.options import SLURM, Flag, Group, Json, Storage, StudyName, with_flags

_CHECK = Group(
    "Options",
    (
        Flag("tolerance", "SHARE", "A smaller loss is no regression. Default: 10%."),
        Flag("trials", "N", "Most runs, after the warm-up."),
        Flag("trial_timeout", "SECONDS", "Time for each run."),
    ),
)


@with_flags(_CHECK, SLURM)
def command(
    study: StudyName, storage: Storage = None, as_json: Json = False, **values: Any
) -> None:
    """Measure a study's winner again, and exit with 1 if it has become slower.

    It runs the command that the study holds, and lists what changed in the environment.

    Example: autotune check nightly-threads --tolerance 5%
    """
    from autotune.api.check import check
    from autotune.cli.render_check import render
    from autotune.cli.terminal import open_console, print_json

    result = check(study, storage, **values)
    if as_json:
        print_json(result)
    else:
        render(result, open_console())
    if not result["passed"]:
        raise typer.Exit(1)
