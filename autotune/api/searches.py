"""The four searches: `autotune.search`, `inference`, `threads` and `tune`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack, cast

from autotune.api.best import printable
from autotune.api.evidence import ThreadsConfig, TuneConfig
from autotune.api.signatures import (
    InferenceConfig,
    InferenceSettings,
    SearchConfig,
    SearchSettings,
    ThreadsSettings,
    TuneSettings,
)
from autotune.errors import InvalidInput
from autotune.specs.inputs.values import AnyPath, python_values


def search(
    model: AnyPath | Callable[[int], Any] | None = None,
    *,
    measure: Callable[[dict[str, Any]], float] | None = None,
    command: str | Sequence[str] | None = None,
    **settings: Unpack[SearchSettings],
) -> SearchConfig:
    """Finds the fastest way to train a model, as a flat config with its `evidence`.

    Every valid layout is predicted. Nothing is launched unless `trials`, `measure` or `command`
    is given; then the most promising layouts are measured.

    Args:
        model: A preset, a Hub name, or a config.json or its folder. Shape keys (`layers=`,
            `hidden=`, `heads=`, ...) may stand in for it. For any other PyTorch module, give
            `"train.py:build"` or that function: see docs/tracing.md.
        measure: Takes a config and returns its seconds per step. `MemoryError` marks an OOM.
        command: Your own training command, with placeholders such as `{tp}`.
        **settings: The job (`gpus`, `gpu`, `global_batch`, `seq_len`, ...), settings to pin or
            narrow (`tp=2`, `tp=[1, 2]`, `layouts=[...]`) and how to run (`trials`, `study`, ...).
            docs/settings.md lists them all.

    Raises:
        InvalidInput: An argument is wrong, or the pins leave no valid layout.
        NothingFits: No layout fits, or no trial ran.
    """
    from autotune.jobs.training.sources.registry import run

    _check_how_to_measure(measure, command)
    values = python_values({"model": model, **settings})
    return cast(SearchConfig, printable(run(values, measure=measure, command=command)))


def inference(
    model: AnyPath | None = None,
    *,
    measure: Callable[[dict[str, Any]], Any] | None = None,
    command: str | Sequence[str] | None = None,
    **settings: Unpack[InferenceSettings],
) -> InferenceConfig:
    """Finds the fastest way to serve a model, as a flat config with its `evidence`.

    Every split, number of replicas and batch is predicted. Nothing is launched unless `trials`,
    `measure` or `command` is given; then the most promising layouts are measured.

    Args:
        model: A preset, a Hub name, or a config.json or its folder. Shape keys (`layers=`,
            `hidden=`, `heads=`, ...) may stand in for it.
        measure: Takes a config and returns its output tokens per second over all replicas, or a
            dict of `output_tokens_per_second`, `ttft_ms` and `tpot_ms`. `MemoryError` marks an OOM.
        command: Your own benchmark, with placeholders such as `{tp}` and `{max_batch}`.
        **settings: The job (`gpus`, `gpu`, `engine`, `input_tokens`, `output_tokens`,
            `max_tpot_ms`, ...), settings to pin or narrow (`concurrency=16`, `tp=[1, 2]`) and how
            to run (`trials`, `study`, ...). docs/settings.md lists them all.

    Raises:
        InvalidInput: An argument is wrong, or the pins leave no valid layout.
        NothingFits: No layout fits or keeps the latency limits, or no trial ran.
    """
    from autotune.jobs.serving.search import run

    _check_how_to_measure(measure, command)
    values = python_values({"model": model, **settings})
    return cast(InferenceConfig, printable(run(values, measure=measure, command=command)))


def threads(
    model: AnyPath | Callable[[int], Any] | None = None,
    *,
    engine: str | None = None,
    command: Sequence[str] | None = None,
    **settings: Unpack[ThreadsSettings],
) -> ThreadsConfig:
    """Finds the fastest thread setting of a model on an engine, or of any program, by measuring.

    Args:
        model: A preset, a Hub name or a config.json. Shape keys may stand in for it.
        engine: torch (the built-in decoder), transformers, onnxruntime, llama2c or llama.cpp.
        command: The words of your own program, in place of a model and an engine.
        **settings: Settings to pin or narrow (`threads`, `batch`, ...), the engine's own
            (`binary`, ...), a command's (`metric`, ...) and how to run (`trials`, `study`, ...).
            docs/settings.md lists them all.
    """
    from autotune.jobs.threads.search import run

    values = python_values(settings) | {"model": model, "engine": engine, "command": command}
    return cast(ThreadsConfig, printable(run(values)))


def tune(
    measure: Callable[[dict[str, Any]], Any] | AnyPath | Sequence[str] | None = None,
    space: Mapping[str, Any] | AnyPath | None = None,
    *,
    command: Sequence[str] | str | None = None,
    narrow: Mapping[str, Any] | None = None,
    **settings: Unpack[TuneSettings],
) -> TuneConfig:
    """Finds the best value of each knob of any function or command, by racing repeated runs.

    Args:
        measure: A function that takes one dict of settings and returns the metric, or a dict that
            holds it. In its place, the path of a space file or a command's list of words.
        space: Each knob's values, as in `{"threads": [1, 2, 4]}`, or the path of a space file.
        command: The words of a command to tune, with a `{placeholder}` for each knob.
        narrow: Other values for some of a space file's knobs, as in `{"threads": [1, 2]}`.
        **settings: The other keys of a space file (`direction`, `constraints`, ...) and how to
            run (`trials`, `study`, ...). docs/settings.md lists them all.
    """
    from autotune.jobs.tune.search import run

    config = run(measure, space, command, narrow, python_values(settings))
    return cast(TuneConfig, printable(config))


def _check_how_to_measure(measure: object, command: object) -> None:
    if measure is not None and not callable(measure):
        raise InvalidInput(f"measure must be a function that takes a config, not {measure!r:.60}.")
    words = command if isinstance(command, list | tuple) else ["" if command is None else command]
    if not all(isinstance(word, str | os.PathLike | int | float) for word in words):
        raise InvalidInput(f"command must be a list of words, not {command!r:.60}.")
