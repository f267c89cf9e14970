"""`autotune inference`."""

from typing import Any

import typer

from autotune.api.groups import COMMANDS
from autotune.cli.options import Json, UserCommand, with_flags


@with_flags(*COMMANDS["inference"])
def command(user_command: UserCommand = None, as_json: Json = False, **values: str | None) -> None:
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
