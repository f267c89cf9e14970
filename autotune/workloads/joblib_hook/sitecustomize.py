"""Runs a user's program as if inside `joblib.parallel_config`, with no `n_jobs` of its own.

A trial of `threads` puts this folder on PYTHONPATH, so the program's own Python loads it at
start-up. That Python need not have autotune.
"""

import functools
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


def _configure_joblib() -> None:
    if "AUTOTUNE_JOBLIB" not in os.environ or importlib.util.find_spec("joblib") is None:
        return
    # It is taken out of the environment, or each worker would start workers of its own.
    workers, threads = map(int, os.environ.pop("AUTOTUNE_JOBLIB").split())
    import joblib

    joblib.parallel_backend("loky", n_jobs=workers, inner_max_num_threads=threads)
    original = joblib.Parallel.__init__

    @functools.wraps(original)
    def with_our_workers(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.n_jobs != 1:  # a loop that the program keeps serial may have to be
            self.n_jobs = workers

    joblib.Parallel.__init__ = with_our_workers


def _load_other_sitecustomize() -> None:
    """Python loads only the first on its path."""
    others = [each for each in sys.path if os.path.abspath(each) != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _load_other_sitecustomize()
    _configure_joblib()
