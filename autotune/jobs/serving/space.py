"""The search space: what the user has narrowed, and the splits that are worth predicting."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import product
from math import gcd, prod
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.engines.profile import engine
from autotune.jobs.planning.request import pinned
from autotune.jobs.serving.local.space import placements
from autotune.jobs.serving.memory import least_gib
from autotune.jobs.serving.rules import refusal
from autotune.specs.inputs.files import AnyPath, read_settings, search_space_path
from autotune.specs.inputs.settings import declared
from autotune.specs.inputs.values import given
from autotune.specs.settings.serving import Job, Layout, Sharding

Space = dict[str, list[int]]  # a key that is absent is searched freely

MOST_TP = 64
MOST_PP = 32
MOST_COMBINATIONS = 500
_PIPELINE_ROOM = 6  # times the GPUs that the weights and one request fill
_WITHIN_TP = ("ep", "attention_dp")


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


def shardings(job: Job, space: Space, gpus: int) -> tuple[list[Sharding], Counter[str]]:
    """Returns the valid ones, smallest first, and why others are not. Some may exceed `gpus`."""
    if engine(job.engine).offloads:
        refusals = {each: refusal(job, each) for each in placements(job, space, gpus)}
        valid = [each for each, reason in refusals.items() if not reason]
        return valid, Counter(filter(None, refusals.values()))
    model, within = job.architecture, [*space.get("ep", ()), *space.get("attention_dp", ())]
    divided = (job.shape.heads, model.experts)
    tps = space.get("tp") or [n for n in range(1, MOST_TP + 1) if any(d % n == 0 for d in divided)]
    pps = space.get("pp") or range(1, min(MOST_PP, model.layers) + 1)
    # Beyond a node, a pipeline pays only for its memory. Past that, replicas do better.
    needed = least_gib(job) / job.cluster.gpu.memory_gib
    deepest = max(job.cluster.gpus_per_node, _PIPELINE_ROOM * needed)
    valid, reasons = [], Counter[str]()
    for tp, pp in product(tps, pps):
        size = tp * pp
        asked_for = ("tp" in space or tp == 1) and ("pp" in space or pp == 1)
        asked_for &= "tp" in space or "pp" in space
        asked_for |= tp in within and pp == 1
        if not asked_for and (size > gpus or (gpus % size and size.bit_count() > 1)):
            continue
        if pp > 1 and size > deepest and not space.keys() & {"tp", "pp"}:
            continue
        if "tp" not in space and not all(_divides(space, key, tp) for key in _WITHIN_TP):
            continue
        for sharding in _within_stage(job, space, tp, pp):
            if reason := refusal(job, sharding):
                reasons[reason] += 1
            else:
                sizes = space.get("max_batched_tokens") or [None]
                valid += [sharding._replace(max_batched_tokens=size) for size in sizes]
    return sorted(valid, key=lambda each: (each.gpus, each.pp, each[:4])), reasons


def _divides(space: Space, key: str, tp: int) -> bool:
    return any(tp % count == 0 for count in space.get(key, [1]))


def _within_stage(job: Job, space: Space, tp: int, pp: int) -> Iterator[Sharding]:
    """Yields the ways worth trying in which the GPUs of a stage share experts and attention."""
    model, profile = job.architecture, engine(job.engine)
    eps, copies = {1}, {1}
    if model.experts > 1 and profile.ep != "none":
        # Beside whole experts on each GPU, the fewest groups that the weights allow.
        able = (n for n in range(1, tp) if tp % n == 0 and not refusal(job, Sharding(tp, pp, n)))
        eps = {1, next(able, 1), tp}
    if model.experts > 1 and profile.attention_dp != "none":
        # Beside one copy on each GPU, the fewest copies in which no GPU repeats another's cache.
        unrepeated = tp // gcd(tp, model.cache_heads) if profile.attention_dp == "any" else tp
        copies = {1, unrepeated, tp}
    for ep, each in product(
        space.get("ep", sorted(eps)), space.get("attention_dp", sorted(copies))
    ):
        # Copies of attention pay together with whole experts.
        if each == 1 or ep == max(eps) or not space.keys().isdisjoint(_WITHIN_TP):
            yield Sharding(tp, pp, ep, each)


def _read(path: AnyPath) -> Space:
    return read_settings(path, declared(Layout), _values)


def _values(key: str, value: Any) -> list[int]:
    """Empty for `any`."""
    values = pinned(declared(Layout)[key], value, ["any"])
    return [] if "any" in values else sorted(values)
