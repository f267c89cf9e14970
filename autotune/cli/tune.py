"""`autotune tune`."""

from typing import Annotated, Any

import typer

from autotune.api.groups import COMMANDS
from autotune.cli.options import Json, UserCommand, with_flags

_Space = Annotated[
    str,
    typer.Argument(metavar="SPACE.yaml", help="A space file, or llama2c, matrixmultiply or t5."),
]
_Narrowed = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KNOB=LIST", help="Other values for a knob, as in n=1-8,16."),
]


@with_flags(*COMMANDS["tune"])
def command(
    space: _Space,
    program: UserCommand = None,
    narrowed: _Narrowed = None,
    as_json: Json = False,
    **values: Any,
) -> None:
    """Measure the best flags, variables, build or interpreter for any command.

    A command after two dashes takes the place of the file's.

    Example: autotune tune search_spaces/matrixmultiply.yaml --set batch=32,1024
    """
    from autotune.api.searches import tune
    from autotune.cli.answering import answer
    from autotune.errors import InvalidInput
    from autotune.knobs.describe import name_settings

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
