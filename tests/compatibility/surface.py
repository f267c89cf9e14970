"""The public surface, as a list of names. `python -m tests.compatibility.surface` adds new ones."""

import inspect
import os
import tempfile
from pathlib import Path
from typing import get_args

import typer.main

import autotune
from autotune.cli.app import app
from tests.compatibility.jobs import JOBS, SERVING, TRAINING, TRIALS
from tests.compatibility.later_jobs import LATER_JOBS

PROMISED = Path(__file__).with_name("surface.txt")
# The keys of these are data, such as a batch size or a part of a breakdown, and not names.
KEYED_BY_DATA = {"time", "memory", "cells", "invalid", "invalid_reasons", "trials", "programs"}
KEYED_BY_DATA |= {"variables", "by_batch", "settings", "winner", "ties", "predicted"}
KEYED_BY_DATA |= {"by_cluster", "price", "digests", "hf_config"}


def python_names():
    for name in autotune.__all__:
        yield f"autotune.{name}"
        if inspect.isfunction(function := getattr(autotune, name)):
            for place, parameter in enumerate(inspect.signature(function).parameters.values()):
                if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                    yield f"autotune.{name}({place}: {parameter.name})"
                elif parameter.kind is parameter.KEYWORD_ONLY:
                    yield f"autotune.{name}({parameter.name}=)"
                else:
                    (keywords,) = get_args(parameter.annotation)
                    yield from (f"autotune.{name}({key}=)" for key in keywords.__annotations__)


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield from (f"autotune {name} {flag}" for flag in parameter.opts if flag[0] == "-")


def keys(prefix, value, depth=3):
    for entry in value if isinstance(value, list) else [value]:
        for key, inner in entry.items() if isinstance(entry, dict) and depth else ():
            yield f"{prefix}.{key}"
            if key not in KEYED_BY_DATA:
                yield from keys(f"{prefix}.{key}", inner, depth - 1)


def json_keys():
    for name, job in JOBS.items():
        yield from keys(name, job(**({"trials": 2 * TRIALS[name]} if name in TRIALS else {})))
    for name, job in LATER_JOBS.items():
        config = job()
        yield from keys(name, config)
        for cell in config["evidence"].get("by_cluster", {}).values():
            yield from keys(f"{name}.by_cluster", cell["evidence"])
    yield from keys("estimate-training", autotune.estimate(**TRAINING | {"zero": 1}))
    yield from keys("estimate-serving", autotune.estimate(**SERVING, input_tokens=26, tp=4))


def surface():
    return {*python_names(), *flags(), *json_keys()}


def promised():
    return set(PROMISED.read_text().splitlines())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        names = surface() | promised()
    PROMISED.write_text("".join(f"{name}\n" for name in sorted(names)))
