"""The inference engines, by what sets them apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from autotune.inputs.files import package_data
from autotune.inputs.values import choice


@dataclass(frozen=True, kw_only=True)
class Engine:
    """engines.yaml explains the fields."""

    name: str
    title: str
    continuous: bool = True
    paged: bool = True
    fp8_kv: bool = False
    whole_prefill: bool = False
    tp_with_pp: bool = True
    micro_batches: bool = True
    most_batch: int = 1024
    nvidia_only: bool = False
    quantises: Sequence[str] = ()


@cache
def _by_any_name() -> dict[str, Engine]:
    found: dict[str, Engine] = {}
    for name, entry in package_data("serving", "engines.yaml").items():
        engine = Engine(name=name, **{key: v for key, v in entry.items() if key != "aliases"})
        found |= dict.fromkeys([name, *entry.get("aliases", [])], engine)
    return found


def find_engine(name: Any) -> Engine:
    engines = _by_any_name()
    return engines[choice("engine", name, engines)]
