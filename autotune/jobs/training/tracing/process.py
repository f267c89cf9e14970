"""Asks the tracing process for traces, and keeps them on disk."""

import hashlib
import json
import os
import subprocess
import tempfile
import threading
from contextlib import AbstractContextManager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import IO, Any

import psutil

from autotune.jobs.training.tracing.record import NoTrace, Trace
from autotune.specs.inputs.files import read_cache, write_cache
from autotune.trials.command import python_module, shortened

MOST_SECONDS = 600  # for one trace

_LIBRARIES = ("torch", "transformers", "peft", "accelerate", "deepspeed", "bitsandbytes")
_TRACED_PACKAGES = ("workloads", "frameworks", "jobs/training/tracing")
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


class Tracer(AbstractContextManager["Tracer"]):
    """Its process starts with the first trace that is not cached, and serves the later ones."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes] | None = None

    def trace(self, workload: str, spec: dict[str, Any], *, cached: bool = True) -> Trace | NoTrace:
        """`workload` names a module with `preload(spec)` and `trace(spec)`."""
        request = json.dumps({"workload": workload, "spec": spec}, sort_keys=True).encode()
        key = hashlib.sha256(_code() + request).hexdigest()[:32]
        if cached and (trace := read_cache("traces", key, Trace.from_json)):
            return trace
        reply = json.loads(self._ask(request))
        if "trace" not in reply:
            return NoTrace(**reply)
        if cached:
            write_cache("traces", key, reply["trace"])
        return Trace.from_json(reply["trace"])

    def __exit__(self, *error: object) -> None:
        process, self._process = self._process, None
        if process and self._log:
            with process, self._log, suppress(OSError):
                _kill(process)

    def _ask(self, request: bytes) -> bytes:
        if self._process is None:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                python_module("autotune.workloads.tracing"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=os.environ | _ENVIRONMENT,
            )
        process, line = self._process, b""
        assert process.stdin and process.stdout and self._log
        timer = threading.Timer(MOST_SECONDS, _kill, [process])
        timer.start()
        try:
            with suppress(OSError):
                process.stdin.write(request + b"\n")
                process.stdin.flush()
                line = process.stdout.readline()
            timed_out = not timer.is_alive()
        finally:
            timer.cancel()
        if not line.endswith(b"\n"):
            self._log.seek(0)
            *_, last = ["no output", *self._log.read().decode(errors="replace").splitlines()]
            reason = f"it took over {MOST_SECONDS} s" if timed_out else shortened(last)
            line = json.dumps({"reason": reason}).encode()
        if not (line.endswith(b"\n") and hasattr(os, "fork")):
            self.__exit__()
        return line


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            child.kill()
    process.kill()


@cache
def _code() -> bytes:
    """A digest of all the code that a trace runs."""
    digest, package = hashlib.sha256(), Path(__file__).parents[3]
    for name in _LIBRARIES:
        digest.update(str([each.version for each in metadata.distributions(name=name)]).encode())
    for name in _TRACED_PACKAGES:
        for file in sorted((package / name).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.digest()
