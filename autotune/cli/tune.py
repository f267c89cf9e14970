"""`autotune tune`."""

from typing import Annotated, Any

import typer

from autotune.api.groups import COMMANDS
from autotune.cli.options import Json, UserCommand, with_flags

_Space = Annotated[
    str | None,
    typer.Argument(metavar="[SPACE.yaml]", help="A space file, or llama2c, matrixmultiply or t5."),
]
_Narrowed = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KNOB=LIST", help="The values of a knob, as in n=1-8,16."),
]


@with_flags(*COMMANDS["tune"])
def command(
    space: _Space = None,
    program: UserCommand = None,
    narrowed: _Narrowed = None,
    as_json: Json = False,
    **values: Any,
) -> None:
    """Measure the best flags, variables, build or interpreter for any command.

    Give the knobs with --set and a command after two dashes, or both in a space file. Beside a
    file, they take the place of its own.

    Example: autotune tune --set workers=0,2,4 -- python load.py {workers}
    """
    from autotune.api.searches import tune
    from autotune.cli.answering import answer
    from autotune.errors import InvalidInput
    from autotune.jobs.tune.describe import name_settings

    narrow = {}
    for each in narrowed or ():
        knob, equals, narrow[knob] = each.partition("=")
        if not equals:
            raise InvalidInput(f"--set takes a knob and its values, as in {each}=1,2.")
    answer(
        lambda: tune(space=space, command=program or None, narrow=narrow, **values),
        name_settings,
        as_json=as_json,
        list_trials=False,
    )
