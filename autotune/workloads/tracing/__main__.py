"""Reads one request a line from stdin, and answers each with a line: its trace, or why not.

Each trace runs in a forked child, so that the libraries are imported once for all of them.
"""

import gc
import json
import os
import sys
import traceback
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any, TextIO

from autotune.errors import InvalidInput
from autotune.trials.command import shortened
from autotune.workloads.tracing.hollow import Untraceable

_LIBRARIES = {"deepspeed", "transformers", "peft"}


def answer(request: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"trace": vars(import_module(request["workload"]).trace(request["spec"]))}
    except (Untraceable, InvalidInput) as error:
        return {"reason": str(error), "fails": isinstance(error, InvalidInput)}
    except Exception as error:
        traceback.print_exc()
        return {"reason": _in_words(error), "fails": _is_refusal(error)}


def _in_words(error: BaseException) -> str:
    message = shortened(str(error).strip().partition("\n")[0])
    return f'its code raised {type(error).__name__} ("{message}")'


def _is_refusal(error: BaseException) -> bool:
    """Whether a library turned the layout down as it started. Any other error may be ours."""
    frames = traceback.extract_tb(error.__traceback__)
    in_library = not _LIBRARIES.isdisjoint(Path(frames[-1].filename).parts)
    on_purpose = (frames[-1].line or "").startswith(("raise", "assert"))
    starting = any(frame.name == "build_trainer" for frame in frames)
    return in_library and on_purpose and starting and not isinstance(error, ImportError | OSError)


def _reply(request: dict[str, Any], replies: TextIO) -> None:
    print(json.dumps(answer(request)), file=replies, flush=True)


def _reply_from_child(request: dict[str, Any], replies: TextIO) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which are all idle
        child = os.fork()
    if not child:
        try:
            _reply(request, replies)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        print(json.dumps({"reason": f"the trace ended with code {code}"}), file=replies, flush=True)


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the libraries print
    for line in sys.stdin:
        request = json.loads(line)
        gc.disable()  # imports make much that stays
        import_module(request["workload"]).preload(request["spec"])
        gc.freeze()
        gc.enable()
        if not hasattr(os, "fork"):
            _reply(request, replies)
            break
        _reply_from_child(request, replies)
    os._exit(0)


if __name__ == "__main__":
    main()
