"""`autotune threads`."""

from typing import Any

from autotune.api.groups import COMMANDS
from autotune.cli.options import Json, UserCommand, with_flags


@with_flags(*COMMANDS["threads"])
def command(program: UserCommand = None, as_json: Json = False, **values: Any) -> None:
    """Measure the best thread setting for a model or any program.

    Your own program goes after two dashes. It gets the count in variables, or as {threads}.

    Example: autotune threads --model stories15M
    """
    from autotune.api.searches import threads
    from autotune.cli.answering import answer
    from autotune.jobs.threads.describe import name_settings

    answer(
        lambda: threads(command=program or None, **values),
        name_settings,
        as_json=as_json,
        list_trials=False,
    )
