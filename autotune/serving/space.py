"""The search space: what the user has narrowed, and the splits that are worth predicting."""

from collections import Counter
from collections.abc import Mapping
from itertools import product
from math import prod
from typing import Any

from autotune.errors import InvalidInput
from autotune.inputs.files import AnyPath, read_settings, search_space_path
from autotune.inputs.settings import declared
from autotune.inputs.values import given
from autotune.planning.request import pinned
from autotune.serving.rules import refusal
from autotune.settings.serving import Job, Layout

Space = dict[str, list[int]]  # a key that is absent is searched freely
Split = tuple[int, int]  # tp, pp

MOST_TP = 64
MOST_PP = 32
MOST_COMBINATIONS = 500


def load_space(path: AnyPath | None = None, pins: Mapping[str, Any] | None = None) -> Space:
    """The default space, overridden by the user's file and then by `pins`."""
    lines = _read(search_space_path("inference.yaml")) | (_read(path) if path else {})
    lines |= {
        key: _values(key, v) for key, v in given(pins or {}).items() if key in declared(Layout)
    }
    space = {key: values for key, values in lines.items() if values}
    combinations = prod(len(values) for values in space.values())
    if combinations > MOST_COMBINATIONS:
        raise InvalidInput(
            f"The listed values make {combinations:,} combinations, and the limit is "
            f"{MOST_COMBINATIONS}. List fewer, or leave a setting to the search."
        )
    return space


def splits(job: Job, space: Space, gpus: int) -> tuple[list[Split], Counter[str]]:
    """The valid splits, the smallest first, and why others are not. Some may exceed `gpus`."""
    shape = job.shape
    tps = space.get("tp") or [n for n in range(1, MOST_TP + 1) if shape.heads % n == 0]
    pps = space.get("pp") or range(1, min(MOST_PP, shape.layers) + 1)
    valid, reasons = [], Counter[str]()
    for tp, pp in product(tps, pps):
        size = tp * pp
        asked_for = ("tp" in space or tp == 1) and ("pp" in space or pp == 1)
        asked_for &= "tp" in space or "pp" in space
        if not asked_for and (size > gpus or (gpus % size and size.bit_count() > 1)):
            continue
        if reason := refusal(job, tp, pp):
            reasons[reason] += 1
        else:
            valid.append((tp, pp))
    return sorted(valid, key=lambda split: (split[0] * split[1], split[1])), reasons


def _read(path: AnyPath) -> Space:
    return read_settings(path, declared(Layout), _values)


def _values(key: str, value: Any) -> list[int]:
    """Empty for `any`."""
    values = pinned(declared(Layout)[key], value, ["any"])
    return [] if "any" in values else sorted(values)
