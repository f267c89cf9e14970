from typing import Annotated, Any

import typer

from autotune.api.groups import HARDWARE, Group
from autotune.cli.options import Json, with_flags
from autotune.cli.validate import warn


@with_flags(Group("This machine", HARDWARE.classes), only=("gpus", "gpu", "device"))
def command(
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="RUNS.csv|STUDY", help="Measured runs or kernels. Without, this machine."
        ),
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Default: a new one, profile.yaml or profile-2.yaml."),
    ] = None,
    profile: Annotated[
        str | None, typer.Option(metavar="FILE", help="Start from this profile.")
    ] = None,
    weights: Annotated[
        list[str] | None,
        typer.Option("--weight", metavar="TABLE=X", help="A table's weight. 1 unless given."),
    ] = None,
    storage: Annotated[
        str | None, typer.Option(metavar="FILE|URL", help="Holds the studies, if not studies/.")
    ] = None,
    as_json: Json = False,
    **hardware: Any,
) -> None:
    """Fit the model's constants to your runs, or measure this machine, and save a profile.

    Example: autotune calibrate runs.csv --out profile.yaml
    """
    from autotune.api.calibrate import calibrate_to_machine, calibrate_to_runs, profile_to_write
    from autotune.cli.terminal import draw, open_console, print_json
    from autotune.errors import InvalidInput
    from autotune.jobs.calibration.describe import describe_calibration

    if files and any(hardware.values()):
        raise InvalidInput("The runs name their own hardware. Drop --gpus, --gpu and --device.")
    if not files and (weights or storage):
        raise InvalidInput(
            "--weight and --storage are for a fit to runs. Name a CSV file or a study."
        )
    out = profile_to_write(out, profile)
    with open_console(stderr=True).status("Fitting" if files else "Measuring this machine"):
        if files:
            result = calibrate_to_runs(
                files,
                out,
                warn,
                profile=profile,
                weights=weights or (),
                storage=storage,
            )
        else:
            result = calibrate_to_machine(out, hardware, profile=profile)
    if as_json:
        print_json(result)
    else:
        draw(describe_calibration(result), open_console())
