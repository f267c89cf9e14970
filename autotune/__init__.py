"""Find the fastest parallelism and threading configuration for a model on given hardware.

The names in `__all__` are the whole public interface. Every subpackage is private.
"""

from autotune.api.best import best
from autotune.api.estimate import estimate
from autotune.api.export import export
from autotune.api.searches import inference, search, threads, tune
from autotune.api.suggest import suggest
from autotune.errors import InvalidInput, NothingFits

__all__ = [
    "InvalidInput",
    "NothingFits",
    "best",
    "estimate",
    "export",
    "inference",
    "search",
    "suggest",
    "threads",
    "tune",
]


def __dir__() -> list[str]:
    return list(__all__)
