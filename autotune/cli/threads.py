"""`autotune threads`."""

from typing import Annotated, Any

import typer

from autotune.cli.options import MODEL, SLURM, STUDY, Flag, Group, Json, UserCommand, with_flags

TOLERANCE = Flag("tolerance", "SHARE", "Settings shown to be this close are equal. Default: 2%.")
_SETTINGS = Group(
    "Settings to try",
    (
        Flag("threads", "LIST", "As in 1,2,4 or 1-8. Default: from the topology."),
        Flag("batch", "LIST", "Batch sizes. Each gets its own best threads."),
        Flag("instances", "LIST", "Copies that run at once, as in 1,2,4."),
        Flag("wait_policy", "LIST", "Of OpenMP: default, active, passive."),
        Flag("bind", "LIST", "default, cores (taskset), close, spread."),
        TOLERANCE,
    ),
)
_ENGINE = Group(
    "Engine",
    (
        Flag("engine", "NAME", "torch (built in), transformers, llama2c or llama.cpp."),
        Flag("checkpoint", "FILE", "A llama2.c or GGUF file. Default: random weights."),
        Flag("tokenizer", "FILE", "For llama2.c. Default: one is written."),
        Flag("tokens", "N", "Tokens to generate in each run."),
    ),
)
_PROGRAM = Group(
    "Your own program",
    (
        Flag("metric", "REGEX", "Finds a number in its output. Default: wall time."),
        Flag("direction", "NAME", "maximize or minimize that number."),
        Flag("decimal", "MARK", "point or comma: how to read a number such as 1,234."),
    ),
)
_Binaries = Annotated[
    list[str] | None,
    typer.Option(
        "--binary",
        metavar="FILE",
        help="A build of llama2.c or llama-bench. Repeat it to compare builds.",
        rich_help_panel=_ENGINE.title,
    ),
]
_Variables = Annotated[
    list[str] | None,
    typer.Option(
        "--env",
        metavar="NAME",
        help="Its thread variable. Default: those of OpenMP and BLAS.",
        rich_help_panel=_PROGRAM.title,
    ),
]


@with_flags(_SETTINGS, _ENGINE, _PROGRAM, MODEL, STUDY, SLURM)
def command(
    program: UserCommand = None,
    binary: _Binaries = None,
    env: _Variables = None,
    as_json: Json = False,
    **values: Any,
) -> None:
    """Measure the best thread setting for a model or any program.

    Your own program goes after two dashes. It gets the count in variables, or as {threads}.

    Example: autotune threads --model stories15M
    """
    from autotune.api.threads import threads
    from autotune.cli.answering import answer
    from autotune.problems.cpu.problem import setting_name

    answer(
        lambda: threads(command=program or None, binary=binary, env=env, **values),
        as_json=as_json,
        describe_settings=setting_name,
        list_trials=False,
    )
