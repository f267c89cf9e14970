"""`autotune search`."""

from autotune.api.groups import COMMANDS
from autotune.cli.options import Json, UserCommand, with_flags


@with_flags(*COMMANDS["search"])
def command(user_command: UserCommand = None, as_json: Json = False, **values: str | None) -> None:
    """Find the fastest way to train a model.

    Given your own command after two dashes, it runs that as it stands, tries other settings
    inside it, and proves that the best trains the same, by default within 10 trials.

    Given a model, it predicts every valid layout. Where the GPUs are present and idle it then
    measures the most promising, by default within 8 trials and an hour. --trials 0 only predicts.

    Example: autotune search -- torchrun train.py

    Example: autotune search --model gpt-4b --gpus 8
    """
    from autotune.cli.answering import answer
    from autotune.jobs.training.sources.registry import run
    from autotune.jobs.training.words import describe_layout

    answer(
        lambda: run(values, command=user_command or None, measure_if_able=True),
        describe_layout,
        as_json=as_json,
    )
