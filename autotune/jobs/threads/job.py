"""What `threads` is asked to tune, checked."""

import os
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
_ENGINE_BY_SUFFIX = {".onnx": "onnxruntime", ".ort": "onnxruntime", ".gguf": "llama.cpp"}
_MODEL_ENGINES = tuple(engine for engine in ENGINES if engine != "command")
# The keys that only some engines take.
_TAKEN_BY = {
    "model": _MODEL_ENGINES,
    "tokens": _MODEL_ENGINES,
    "wait_policy": tuple(engine for engine in ENGINES if engine != "onnxruntime"),
    "binary": ("llama2c", "llama.cpp"),
    "checkpoint": ("llama2c", "llama.cpp"),
    "tokenizer": ("llama2c",),
    "batch": ("torch", "transformers", "onnxruntime", "command"),
    **dict.fromkeys(("command", "workers", *declared(OwnProgram)), ("command",)),
    **dict.fromkeys(SHAPE_KEYS, ("torch", "llama2c", "llama.cpp")),
}


@dataclass(frozen=True, kw_only=True)
class Job(ToTry, OwnProgram, EngineChoice):
    model: str | None
    shape: dict[str, Any]  # shape keys, in place of the model or changing it
    command: list[str]
    builder: Builder | None = None  # of a function that was given itself
    uses_joblib: bool = False  # its script was seen to, so its workers are searched unasked

    def stored(self) -> dict[str, Any]:
        """Returns the job as `resolve_job` reads it. None stands for a setting not in use."""
        workers = {"workers": list(self.workers) or None, "uses_joblib": self.uses_joblib or None}
        return self.shape | {"model": self.model, "command": self.command} | plain(self) | workers


JOB_KEYS = ("model", "command", *declared(Job), *SHAPE_KEYS)


def resolve_job(values: Mapping[str, Any]) -> Job:
    values = {k: v for k, v in given(values).items() if not (isinstance(v, list) and not v)}
    ending = os.path.splitext(str(values.get("model") or values.get("checkpoint")))[1].lower()
    implied = "command" if "command" in values else _ENGINE_BY_SUFFIX.get(ending, "torch")
    values.setdefault("engine", implied)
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
    own: dict[str, Any] = stated(Job, values) | {"uses_joblib": "uses_joblib" in values}
    return Job(model=model, shape=shape, command=command, builder=builder, **own)


def _words(command: Any) -> list[str]:
    if not isinstance(command, list | tuple):
        raise InvalidInput('Give command as a list of words, as in ["./program", "--fast"].')
    return [str(w) if isinstance(w, Real) else text("A word of command", w) for w in command]
