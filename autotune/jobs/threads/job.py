"""What `threads` is asked to tune, checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.inputs.builder import Builder, names_builder, resolve_builder
from autotune.specs.inputs.settings import declared, plain, stated
from autotune.specs.inputs.values import given
from autotune.specs.models.shape import SHAPE_KEYS
from autotune.specs.settings.threads import ENGINES, EngineChoice, OwnProgram, ToTry, text

_CHECKPOINT_SUFFIXES = {"llama2c": ".bin", "llama.cpp": ".gguf"}
# The keys that only some engines take.
_TAKEN_BY = {
    "model": ENGINES[:4],
    "tokens": ENGINES[:4],
    "binary": ("llama2c", "llama.cpp"),
    "checkpoint": ("llama2c", "llama.cpp"),
    "tokenizer": ("llama2c",),
    "batch": ("torch", "transformers", "command"),
    **dict.fromkeys(("command", *declared(OwnProgram)), ("command",)),
    **dict.fromkeys(SHAPE_KEYS, ("torch", "llama2c", "llama.cpp")),
}


@dataclass(frozen=True, kw_only=True)
class Job(ToTry, OwnProgram, EngineChoice):
    model: str | None
    shape: dict[str, Any]  # shape keys, in place of the model or changing it
    command: list[str]
    builder: Builder | None = None  # of a function that was given itself

    def stored(self) -> dict[str, Any]:
        """Returns the job in the form that `resolve_job` reads."""
        return self.shape | {"model": self.model, "command": self.command} | plain(self)


JOB_KEYS = ("model", "command", *declared(Job), *SHAPE_KEYS)


def resolve_job(values: Mapping[str, Any]) -> Job:
    values = {k: v for k, v in given(values).items() if not (isinstance(v, list) and not v)}
    values.setdefault("engine", "command" if "command" in values else "torch")
    engine = declared(Job)["engine"].parse(values["engine"])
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
    builder = resolve_builder(values["model"]) if callable(values.get("model")) else None
    model = (
        builder.name if builder else text("model", values["model"]) if "model" in values else None
    )
    if names_builder(model) and (other := next(iter([*shape, *{"tokens"} & values.keys()]), None)):
        raise InvalidInput(f"{other} does not apply to a module of your own.")
    if names_builder(model) and engine != "torch":
        raise InvalidInput(f"A module of your own runs on the torch engine, not on {engine}.")
    command = _words(values.get("command", ()))
    return Job(model=model, shape=shape, command=command, builder=builder, **stated(Job, values))


def _words(command: Any) -> list[str]:
    if not isinstance(command, list | tuple):
        raise InvalidInput('Give command as a list of words, as in ["./program", "--fast"].')
    return [str(w) if isinstance(w, Real) else text("A word of command", w) for w in command]
