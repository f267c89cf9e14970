"""The settings of `threads`, beside the model's and the `Tolerance`."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from autotune.errors import InvalidInput
from autotune.specs.inputs.settings import setting
from autotune.specs.inputs.values import choice, integer, several, span

ENGINES = ("torch", "transformers", "llama2c", "llama.cpp", "onnxruntime", "command")
UNTOUCHED = "default"
# Unset is a third policy: libgomp then spins 300,000 times, against 30 billion and none.
WAIT_POLICIES = (UNTOUCHED, "active", "passive")
# `cores` keeps any program to as many CPUs as it has threads. OpenMP pins each thread itself.
BINDINGS = (UNTOUCHED, "cores", "close", "spread")
_MOST_LISTED = 256  # values of one setting
_ENGINE_SPELLINGS = {
    "llama2.c": "llama2c",
    "llamacpp": "llama.cpp",
    "llama-cpp": "llama.cpp",
    "onnx": "onnxruntime",
}


def variable_name(name: Any) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise InvalidInput(f"{name!r} is not the name of a variable, such as OMP_NUM_THREADS.")
    return name


def text(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InvalidInput(f"{name} must be text, not {value!r:.60}.")
    return str(value)


def _distinct(name: str, values: Iterable[Any]) -> tuple[Any, ...]:
    distinct = tuple(dict.fromkeys(values))
    if len(distinct) > _MOST_LISTED:
        raise InvalidInput(f"{name} may list at most {_MOST_LISTED} values.")
    return distinct


def _counts(name: str, most: int, help: str, default: tuple[int, ...] = ()) -> Any:
    """Declares a list of counts, in which 1-4 stands for 1,2,3,4."""

    def read(given: Any) -> tuple[int, ...]:
        counts: list[int] = []
        for each in several(given):
            first, last = (integer(name, end, high=most) for end in span(each) or [each] * 2)
            counts += range(first, last + 1)[: _MOST_LISTED + 1]
        return _distinct(name, sorted(counts)) or default

    return setting(default, help=help, read=read, accepts="int | str | Iterable[int | str]")


def _file(name: str, help: str) -> Any:
    return setting(None, help=help, read=partial(text, name), accepts="AnyPath", metavar="FILE")


def _names(name: str, choices: tuple[str, ...]) -> Callable[[Any], tuple[str, ...]]:
    return lambda given: _distinct(name, (choice(name, each, choices) for each in several(given)))


def _engine(given: Any) -> str:
    return choice("engine", _ENGINE_SPELLINGS.get(str(given).lower(), str(given)), ENGINES)


def _binaries(given: Any) -> tuple[str, ...]:
    paths = [given] if isinstance(given, str) else several(given)  # a path may hold a comma
    return _distinct("binary", (text("binary", path) for path in paths))


def _variables(given: Any) -> tuple[str, ...]:
    return _distinct("env", (variable_name(n) for each in several(given) for n in several(each)))


@dataclass(frozen=True, kw_only=True)
class ToTry:
    """An empty list leaves that setting to the machine's topology or the engine."""

    threads: tuple[int, ...] = _counts(
        "threads", 4096, "As in 1,2,4 or 1-8. Default: from the topology."
    )
    batch: tuple[int, ...] = _counts("batch", 2**24, "Batch sizes. Each gets its own best threads.")
    instances: tuple[int, ...] = _counts(
        "instances", 256, "Copies that run at once, as in 1,2,4.", default=(1,)
    )
    workers: tuple[int, ...] = _counts(
        "workers", 1024, "joblib's worker processes. Default: searched if your script uses joblib."
    )
    wait_policy: tuple[str, ...] = setting(
        (),
        help="Of OpenMP: default, active, passive.",
        read=_names("wait_policy", WAIT_POLICIES),
        accepts="str | Iterable[str]",
    )
    bind: tuple[str, ...] = setting(
        (),
        help="default, cores (taskset), close, spread.",
        read=_names("bind", BINDINGS),
        accepts="str | Iterable[str]",
    )


@dataclass(frozen=True, kw_only=True)
class EngineChoice:
    engine: str = setting(
        "torch",
        help="torch (built in), transformers, onnxruntime, llama2c or llama.cpp.",
        read=_engine,
    )
    binary: tuple[str, ...] = setting(
        (),
        help="A build of llama2.c or llama-bench. Repeat it to compare builds.",
        read=_binaries,
        accepts="AnyPath | Sequence[AnyPath]",
        metavar="FILE",
    )
    checkpoint: str | None = _file(
        "checkpoint", "A llama2.c or GGUF file. Default: random weights."
    )
    tokenizer: str | None = _file("tokenizer", "For llama2.c. Default: one is written.")
    tokens: int | None = setting(
        None, help="Tokens to generate in each run, or to encode.", low=2, high=2**16
    )


@dataclass(frozen=True, kw_only=True)
class OwnProgram:
    env: tuple[str, ...] = setting(
        (),
        help="Its thread variable. Default: those of OpenMP and BLAS.",
        read=_variables,
        accepts="str | Sequence[str]",
        metavar="NAME",
    )
    metric: str | None = setting(
        None,
        help="Finds a number in its output. Default: wall time.",
        read=partial(text, "metric"),
        metavar="REGEX",
    )
    direction: str | None = setting(
        None, help="maximize or minimize that number.", read=partial(text, "direction")
    )
    decimal: Literal["point", "comma"] | None = setting(
        None, help="How to read a number such as 1,234.", metavar="MARK"
    )
