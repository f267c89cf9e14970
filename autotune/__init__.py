"""Find the fastest parallelism and threading configuration for a model on given hardware.

The names in `__all__` are the whole public interface. Every subpackage is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from autotune.errors import InvalidInput, NothingFits

if TYPE_CHECKING:
    from autotune.api.best import best
    from autotune.api.estimate import estimate
    from autotune.api.export import export
    from autotune.api.inference import inference
    from autotune.api.search import search
    from autotune.api.threads import threads
    from autotune.api.tune import tune

__all__ = [
    "InvalidInput",
    "NothingFits",
    "best",
    "estimate",
    "export",
    "inference",
    "search",
    "threads",
    "tune",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `autotune --help` and each rank of a trial skip Optuna.
    if name in __all__:
        return getattr(import_module(f"autotune.api.{name}"), name)
    raise AttributeError(f"module 'autotune' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
