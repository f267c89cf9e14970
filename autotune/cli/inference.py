"""`autotune inference`."""

from autotune.cli.inference_flags import JOB, LAYOUT_FLAGS
from autotune.cli.options import (
    HARDWARE,
    MODEL,
    PROFILE,
    SLURM,
    STUDY,
    Flag,
    Group,
    Json,
    UserCommand,
    with_flags,
)

_PINS = Group(
    "Pin a setting (--tp 2) or narrow it (--tp 1,2)",
    (*LAYOUT_FLAGS, Flag("space", "FILE", "A search space in place of the default one.")),
)
_TRIALS = Group(
    "Trials",
    (
        Flag("benchmark", "NAME", "engine or builtin. Default: the engine's, where installed."),
        Flag("metric_regex", "REGEX", "Finds output tokens a second in your command's output."),
    ),
)


@with_flags(MODEL, HARDWARE, Group(JOB.title, (*JOB.flags, PROFILE)), _PINS, STUDY, _TRIALS, SLURM)
def command(user_command: UserCommand = None, as_json: Json = False, **values: str | None) -> None:
    """Find the fastest way to serve a model, and say why.

    Predicts every split by tensor and pipeline parallelism, number of replicas and batch. Where
    the GPUs are idle and the engine is installed it then measures the most promising, by default
    within 6 trials and an hour. --trials 0 only predicts.

    Example: autotune inference --model llama-2-7b --gpus 4 --gpu a100-40gb --concurrency 16
    """
    from autotune.api.inference import run_inference
    from autotune.cli.answering import answer
    from autotune.serving.layout import describe_with_batch

    answer(
        lambda: run_inference(values, command=user_command or None, measure_if_able=True),
        as_json=as_json,
        describe_settings=describe_with_batch,
    )
