"""A trial that is one call of the user's own function."""

import json
import math
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from autotune.trials.classify import memory_error
from autotune.trials.command import shortened
from autotune.trials.outcome import Outcome, Status


def call_function(
    function: Callable[[Any], Any],
    argument: Any,
    key: str | None = None,
    positive: bool = False,
    folder: Path | None = None,
) -> Outcome:
    """The function returns the metric, or a mapping that holds it under `key` beside other figures.

    The traceback of a failure is saved in `folder`. KeyboardInterrupt passes through.
    """
    try:
        result = function(argument)
    except (Exception, SystemExit) as error:
        return _raised(error, folder)

    figures = {}
    if isinstance(result, Mapping) and key is not None:
        if key not in result:
            keys = ", ".join(map(str, result)) or "nothing"
            return _failed(f"the function returned no {key!r}, only {keys}")
        figures = {str(name): _json_ready(value) for name, value in result.items() if name != key}
        result = result[key]
    value = _number(result)
    if value is None or (positive and value <= 0):
        wanted = "a positive" if positive else "a finite"
        return _failed(f"the function returned {shortened(repr(result))}, not {wanted} number")
    return Outcome(status=Status.OK, value=value, samples=(value,), figures=figures)


def _raised(error: BaseException, folder: Path | None) -> Outcome:
    message = str(error).strip().partition("\n")[0]
    reason = shortened(type(error).__name__ + (f": {message}" if message else ""), 500)
    log = None
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
        log = folder / "output.log"
        log.write_text("".join(traceback.format_exception(error)), "utf-8", errors="replace")
    status = Status.OOM if _is_out_of_memory(error) else Status.FAILED
    return Outcome(status=status, reason=reason, log=None if log is None else str(log))


def _is_out_of_memory(error: BaseException) -> bool:
    # torch's class is known by name, so as not to import torch. On CPU it raises a RuntimeError.
    names = {kind.__name__ for kind in type(error).__mro__}
    if names & {"MemoryError", "OutOfMemoryError"}:
        return True
    return isinstance(error, RuntimeError | OSError) and bool(memory_error([str(error)]))


def _failed(reason: str) -> Outcome:
    return Outcome(status=Status.FAILED, reason=reason)


def _number(result: Any) -> float | None:
    """Also takes the scalars of NumPy and torch."""
    if isinstance(result, bool | str | bytes):
        return None
    try:
        value = float(result)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return value if math.isfinite(value) else None


def _json_ready(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        number = _number(value)
        return shortened(repr(value)) if number is None else number
