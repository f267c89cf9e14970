"""The commands that predict and check predictions: estimate, validate, calibrate and hardware."""

import sys
from typing import Annotated, Any

import typer

from autotune.api.groups import COMMANDS, HARDWARE, TRAINING_JOB, Group
from autotune.cli.options import Json, option, with_flags

Profile = Annotated[str | None, option(TRAINING_JOB.settings["profile"])]


@with_flags(*COMMANDS["estimate"])
def estimate_command(
    table: Annotated[
        str | None,
        typer.Option(metavar="FILE.csv", help="Estimate every row. Flags fill its empty cells."),
    ] = None,
    as_json: Json = False,
    **values: Any,
) -> None:
    """Predict the memory and time of one layout, broken down.

    With --input-tokens it is a serving layout, and otherwise a training one.

    Example: autotune estimate --model llama-3-8b --gpus 8 --tp 2 --zero 1
    """
    from autotune.api.estimate import estimate, estimate_table
    from autotune.api.jobs import describe_estimate
    from autotune.cli.estimate_table import describe_estimates
    from autotune.cli.terminal import draw, open_console, print_json

    if table is None:
        one = estimate(**values)
        print_json(one) if as_json else draw(describe_estimate(one), open_console())
    else:
        many = estimate_table(table, values, lambda warning: typer.echo(warning, err=True))
        print_json(many) if as_json else draw(describe_estimates(many), open_console())


def warn(warning: str) -> None:
    typer.echo(warning, file=sys.stderr)  # which a live status line stands in for


def validate_command(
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
    from autotune.api.calibration import validate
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


@with_flags(Group("This machine", HARDWARE.classes), only=("gpus", "gpu", "device"))
def calibrate_command(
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
    from autotune.api.calibration import calibrate_to_machine, calibrate_to_runs, profile_to_write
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


def hardware_command(as_json: Json = False) -> None:
    """Show what this machine has, and the GPUs and cloud instances that are known.

    Example: autotune hardware
    """
    from autotune.api.hardware import hardware
    from autotune.cli.terminal import heading, open_console, print_json, print_table

    found = hardware()
    if as_json:
        print_json(found)
        return
    console, here = open_console(), found["detected"]
    gpus = f"{len(here['gpus'])} GPUs" if here["gpus"] else "no NVIDIA GPU"
    console.print(f"This machine: {here['cores']} cores, {here['memory_gib']:g} GiB of RAM, {gpus}")
    if here["gpus"]:
        devices = [
            (
                gpu["name"],
                gpu["gpu"]
                or ("display card, unused" if gpu["display"] else "not in the catalogue"),
                f"{gpu['memory_gib']:.1f}",
                f"{gpu['used_gib']:.1f}" + " (busy)" * gpu["busy"],
                str(gpu["nvlink_peers"]),
            )
            for gpu in here["gpus"]
        ]
        print_table(
            console, ("device", "--gpu", "GiB", "in use", "NVLink peers"), devices, left=(0, 1)
        )
    heading(console, "Catalogue (data-sheet figures: dense, and one way)")
    rows = [
        (
            gpu["name"],
            f"{gpu['memory_gib']:.0f}",
            f"{gpu['tflops']:.0f}",
            f"{gpu['fp8_tflops']:.0f}" if gpu["fp8_tflops"] else "-",
            f"{gpu['fp4_tflops']:.0f}" if gpu["fp4_tflops"] else "-",
            f"{gpu['memory_gb_per_second']:.0f}",
            gpu["link"],
            f"{gpu['link_gb_per_second']:.0f}",
        )
        for gpu in found["catalogue"]
    ]
    columns = ("--gpu", "GiB", "16-bit\nTFLOP/s", "fp8", "fp4", "memory\nGB/s", "link", "GB/s")
    print_table(console, columns, rows, left=(0, 6))
    heading(console, "Apple's chips, for llama.cpp")
    console.print(", ".join(found["apple_chips"]))
    heading(console, "Cloud instances")
    machines = [
        (
            each["name"],
            f"{each['gpus_per_node']} x {each['gpu']}",
            each["network"],
            *(str(each[key]) for key in ("inter_node_gbps", "node_memory_gib", "node_cores")),
        )
        for each in found["instances"]
    ]
    titles = ("--instance", "GPUs", "network", "Gbit/s", "RAM GiB", "cores")
    print_table(console, titles, machines, left=(0, 1, 2))
