"""`autotune estimate`."""

from typing import Annotated

import typer

from autotune.cli import inference_flags
from autotune.cli.options import HARDWARE, MODEL, Group, Json, with_flags
from autotune.cli.training_flags import JOB, LAYOUT_FLAGS

_SHARED = [flag.name for flag in (*JOB.flags, *LAYOUT_FLAGS)]
_SERVING = Group(
    "Serving job and layout", (*inference_flags.JOB.flags, *inference_flags.LAYOUT_FLAGS)
)


@with_flags(MODEL, HARDWARE, JOB, Group("Layout", LAYOUT_FLAGS), _SERVING.without(*_SHARED))
def command(
    table: Annotated[
        str | None,
        typer.Option(metavar="FILE.csv", help="Estimate every row. Flags fill its empty cells."),
    ] = None,
    as_json: Json = False,
    **values: str | None,
) -> None:
    """Predict the memory and time of one layout, broken down.

    With --input-tokens it is a serving layout, and otherwise a training one.

    Example: autotune estimate --model llama-3-8b --gpus 8 --tp 2 --zero 1
    """
    from autotune.api.estimate import estimate, estimate_table
    from autotune.cli.render_estimate import render, render_table
    from autotune.cli.terminal import open_console, print_json

    if table is None:
        one = estimate(**values)
        print_json(one) if as_json else render(one, open_console())
    else:
        many = estimate_table(table, values, lambda warning: typer.echo(warning, err=True))
        print_json(many) if as_json else render_table(many, open_console())
