"""`autotune estimate`."""

from typing import Annotated, Any

import typer

from autotune.api.groups import COMMANDS
from autotune.cli.options import Json, with_flags


@with_flags(*COMMANDS["estimate"])
def command(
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
