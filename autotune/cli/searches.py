"""The commands that find the best settings: search, inference, threads and tune."""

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


@with_flags(*COMMANDS["search"])
def search_command(
    user_command: UserCommand = None, as_json: Json = False, **values: str | None
) -> None:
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


@with_flags(*COMMANDS["inference"])
def inference_command(
    user_command: UserCommand = None, as_json: Json = False, **values: str | None
) -> None:
    """Find the fastest way to serve a model, and say why.

    Predicts every split by tensor and pipeline parallelism, number of replicas and batch. Where
    the GPUs are idle and the engine is installed it then measures the most promising, by default
    within 6 trials and an hour. --trials 0 only predicts. A server's own line after -- is tuned and
    given back, and --url measures one that is running.

    Example: autotune inference --model llama-2-7b --gpus 4 --gpu a100-40gb --concurrency 16
    """
    from autotune.cli.answering import answer
    from autotune.jobs.serving.describe import name_settings
    from autotune.jobs.serving.search import run

    config: dict[str, Any] = {}

    def search() -> dict[str, Any]:
        config.update(run(values, command=user_command or None, measure_if_able=True))
        return config

    answer(search, name_settings, as_json=as_json)
    if config.get("url") and not config["evidence"]["load"]["held"]:
        raise typer.Exit(1)


@with_flags(*COMMANDS["threads"])
def threads_command(program: UserCommand = None, as_json: Json = False, **values: Any) -> None:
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


@with_flags(*COMMANDS["tune"])
def tune_command(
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
