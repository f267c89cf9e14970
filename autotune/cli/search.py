"""`autotune search`."""

from autotune.cli.options import (
    HARDWARE,
    MODEL,
    SLURM,
    STUDY,
    Flag,
    Group,
    Json,
    UserCommand,
    with_flags,
)
from autotune.cli.training_flags import JOB, LAYOUT_FLAGS

_PINS = Group(
    "Pin a setting (--tp 2) or narrow it (--tp 1,2)",
    (*LAYOUT_FLAGS, Flag("space", "FILE", "A search space in place of the default one.")),
)
_TRIALS = Group(
    "Trials",
    (
        Flag("baseline", "SETTINGS", "Your present ones, as in tp=2,pp=2, or a file of them."),
        Flag("steps", "N", "Steps timed in each trial."),
        Flag("warmup", "N", "Steps before the timing."),
        Flag("timed_micro_batches", "N", "Micro-batches timed; the step is scaled from them."),
        Flag("log_format", "NAME", "megatron, deepspeed, torchtitan or transformers."),
        Flag("metric_regex", "REGEX", "Finds a step's seconds in your command's output."),
    ),
)


@with_flags(MODEL, HARDWARE, JOB, _PINS, STUDY, _TRIALS, SLURM)
def command(user_command: UserCommand = None, as_json: Json = False, **values: str | None) -> None:
    """Find the fastest way to train a model.

    Predicts every valid layout. Where the GPUs are present and idle it then measures the most
    promising, by default within 8 trials and an hour. --trials 0 only predicts.

    Example: autotune search --model gpt-4b --gpus 8
    """
    from autotune.api.search import run_search
    from autotune.cli.answering import answer
    from autotune.reports.layout_words import describe_layout

    answer(
        lambda: run_search(values, command=user_command or None, measure_if_able=True),
        as_json=as_json,
        describe_settings=describe_layout,
    )
