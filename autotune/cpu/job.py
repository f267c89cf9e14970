"""What `threads` is asked to tune, checked."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any, TypeVar

from autotune.cpu.controls import BINDINGS, WAIT_POLICIES, variable_name
from autotune.errors import InvalidInput
from autotune.inputs.spans import span
from autotune.inputs.values import choice, given, integer, several
from autotune.models.shape import SHAPE_KEYS

_Value = TypeVar("_Value")

ENGINES = ("torch", "transformers", "llama2c", "llama.cpp", "command")
MAX_THREADS, MAX_INSTANCES, MAX_BATCH, MAX_TOKENS = 4096, 256, 2**24, 2**16
MAX_LISTED = 256  # values of one setting
_CHECKPOINT_SUFFIXES = {"llama2c": ".bin", "llama.cpp": ".gguf"}
_ENGINE_SPELLINGS = {"llama2.c": "llama2c", "llamacpp": "llama.cpp", "llama-cpp": "llama.cpp"}
# The keys that only some engines take.
_TAKEN_BY = {
    "model": ENGINES[:4],
    "tokens": ENGINES[:4],
    "binary": ("llama2c", "llama.cpp"),
    "checkpoint": ("llama2c", "llama.cpp"),
    "tokenizer": ("llama2c",),
    "batch": ("torch", "transformers", "command"),
    **dict.fromkeys(("command", "env", "metric", "direction", "decimal"), ("command",)),
    **dict.fromkeys(SHAPE_KEYS, ("torch", "llama2c", "llama.cpp")),
}


@dataclass(frozen=True, kw_only=True)
class Job:
    """An empty list leaves that setting to the machine's topology or the engine."""

    engine: str
    model: str | None
    shape: dict[str, Any]  # shape keys, in place of the model or changing it
    binary: list[str]
    checkpoint: str | None
    tokenizer: str | None
    tokens: int | None
    command: list[str]
    env: list[str]
    metric: str | None  # a regular expression; None for wall time
    direction: str | None
    decimal: str | None
    threads: list[int]
    instances: list[int]
    batch: list[int]
    wait_policy: list[str]
    bind: list[str]

    def stored(self) -> dict[str, Any]:
        """In the form that `resolve_job` reads."""
        values = asdict(self)
        return values.pop("shape") | values


JOB_KEYS = (*(key for key in Job.__dataclass_fields__ if key != "shape"), *SHAPE_KEYS)


def resolve_job(values: Mapping[str, Any]) -> Job:
    values = {k: v for k, v in given(values).items() if not (isinstance(v, list) and not v)}
    engine = _engine(values)
    suffix = _CHECKPOINT_SUFFIXES.get(engine)
    if suffix and str(values.get("model")).endswith(suffix) and "checkpoint" not in values:
        values["checkpoint"] = values.pop("model")
    for key, engines in _TAKEN_BY.items():
        if key in values and engine not in engines:
            raise InvalidInput(
                f"{key} does not apply to the {engine} engine, only to {', '.join(engines)}."
            )
    shape = {key: values[key] for key in SHAPE_KEYS if key in values}
    if "checkpoint" in values and (shape or "model" in values):
        raise InvalidInput(
            "Give a checkpoint or a model, not both: a checkpoint has its own shape."
        )
    binary = values.get("binary", [])
    decimal = values.get("decimal")
    return Job(
        engine=engine,
        shape=shape,
        **{
            k: _text(k, values[k]) if k in values else None
            for k in ("model", "checkpoint", "tokenizer", "metric", "direction")
        },
        decimal=None if decimal is None else choice("decimal", decimal, ("point", "comma")),
        binary=_distinct(
            "binary",
            (
                _text("binary", b)
                for b in ([binary] if isinstance(binary, str) else several(binary))
            ),
        ),
        tokens=integer("tokens", values["tokens"], low=2, high=MAX_TOKENS)
        if "tokens" in values
        else None,
        command=_words(values.get("command", ())),
        env=_distinct(
            "env",
            (variable_name(n) for each in several(values.get("env", [])) for n in several(each)),
        ),
        threads=_counts(values, "threads", MAX_THREADS),
        instances=_counts(values, "instances", MAX_INSTANCES) or [1],
        batch=_counts(values, "batch", MAX_BATCH),
        wait_policy=_choices(values, "wait_policy", WAIT_POLICIES),
        bind=_choices(values, "bind", BINDINGS),
    )


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InvalidInput(f"{key} must be text, not {value!r:.60}.")
    return str(value)


def _words(command: Any) -> list[str]:
    if not isinstance(command, list | tuple):
        raise InvalidInput('Give command as a list of words, as in ["./program", "--fast"].')
    return [str(w) if isinstance(w, Real) else _text("A word of command", w) for w in command]


def _engine(values: Mapping[str, Any]) -> str:
    if "engine" not in values:
        return "command" if "command" in values else "torch"
    name = str(values["engine"])
    return choice("engine", _ENGINE_SPELLINGS.get(name.lower(), name), ENGINES)


def _counts(values: Mapping[str, Any], key: str, most: int) -> list[int]:
    """A list, in which 1-4 stands for 1,2,3,4."""
    counts: list[int] = []
    for each in several(values.get(key, [])):
        first, last = (integer(key, end, high=most) for end in span(each) or [each] * 2)
        counts += range(first, last + 1)[: MAX_LISTED + 1]
    return sorted(_distinct(key, counts))


def _choices(values: Mapping[str, Any], key: str, choices: tuple[str, ...]) -> list[str]:
    return _distinct(key, (choice(key, each, choices) for each in several(values.get(key, []))))


def _distinct(key: str, values: Iterable[_Value]) -> list[_Value]:
    distinct = list(dict.fromkeys(values))
    if len(distinct) > MAX_LISTED:
        raise InvalidInput(f"{key} may list at most {MAX_LISTED} values.")
    return distinct
