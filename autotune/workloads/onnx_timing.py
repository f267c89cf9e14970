"""Times an ONNX model in ONNX Runtime, on the CPU. It takes the requests of `thread_timing`."""

import json
import os
import sys
import time
from functools import cache
from typing import Any

import numpy as np

from autotune.trials.events import Emit, Event, serve

RUN_SECONDS = 0.2  # for which the model is run again and again
IMAGE_SIDE, CHANNELS = 224, 3
_NUMPY_TYPES = {"float": "float32", "double": "float64"}  # the other names are NumPy's own


@cache
def _session(path: str, threads: int | None) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _shape(declared: list[Any], batch: int, tokens: int) -> list[int]:
    """Fills in the axes that the model leaves open. The first is the batch."""

    def size(axis: int, name: str) -> int:
        if axis == 0:
            return batch
        if "past" in name:  # an empty cache, or its length plus the new tokens'
            return tokens if "+" in name else 0
        if len(declared) == 4 and "seq" not in name:
            return CHANNELS if "channel" in name else IMAGE_SIDE
        return tokens

    return [
        each if isinstance(each, int) else size(axis, str(each).lower())
        for axis, each in enumerate(declared)
    ]


@cache
def _warm_inputs(session: Any, batch: int, tokens: int) -> dict[str, Any]:
    """Returns made-up inputs, on which the session has run once. Whole numbers are all 1."""
    inputs, random = {}, np.random.default_rng(0)
    for each in session.get_inputs():
        kind = each.type.removeprefix("tensor(").removesuffix(")")
        if not kind.startswith(("float", "double", "int", "uint", "bool")):
            raise ValueError(
                f"No {each.type} can be made up for the input {each.name}. Time a script that runs "
                "the model instead: autotune threads -- python script.py {threads}"
            )
        shape, dtype = _shape(each.shape, batch, tokens), np.dtype(_NUMPY_TYPES.get(kind, kind))
        values = random.random(shape) if dtype.kind == "f" else np.ones(shape)
        inputs[each.name] = np.asarray(values, dtype)
    session.run(None, inputs)
    return inputs


def handle(request: Event, emit: Emit) -> None:
    """A request without `tokens` only loads the model."""
    session = _session(request["model"]["path"], request["model"]["threads"])
    if "tokens" not in request:
        emit({"pid": os.getpid()})
        return
    inputs = _warm_inputs(session, request["batch"] or 1, request["tokens"])
    samples = next((len(each) for each in inputs.values() if each.ndim > 1), 1)
    if request["batch"] not in (None, samples):
        raise ValueError(f"The model's batch is fixed at {samples}. Leave out --batch.")
    calls, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < RUN_SECONDS or not calls:
        session.run(None, inputs)
        calls += 1
    threads = session.get_session_options().intra_op_num_threads or None
    emit({"rate": calls * samples / seconds, "n_threads": threads, "cut_off": False})


if __name__ == "__main__":
    if len(sys.argv) > 1:
        handle(json.loads(sys.argv[1]), lambda result: print(json.dumps(result)))
    else:
        serve(handle)
