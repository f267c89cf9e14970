"""Complete a layout from the settings given, check its arithmetic, and name its strategy."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from math import isqrt
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.rules import impossible_grid
from autotune.jobs.training.generation import COLOCATED
from autotune.jobs.training.rules import default_framework, generation_refusal
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.settings.training import Job, Layout

_OFFLOADS = declared(Layout)["offload"].choices
_FAMILIES = ("data", "offload", "chunks", *declared(Layout)["tp_mode"].choices)


def layout_from(values: Mapping[str, Any], job: Job) -> Layout:
    """The layout that `values` describe, whether or not a search would propose it."""
    chosen = stated(Layout, values)
    chosen["dp"] = _dp(chosen, job.cluster.gpus)
    chosen |= _batches(chosen, job.global_batch)
    chosen["stage_layers"] = _stage_layers(chosen, job.architecture.layers)
    if chosen.get("tp_mode") == "2.5d":
        chosen.setdefault("tp_depth", least_depth(chosen.get("tp", 1)))
    chosen.setdefault("threads", default_threads(job, chosen.get("offload", "none")))
    if job.generation == "colocate":
        chosen = COLOCATED | chosen
    if "framework" not in chosen:
        chosen["framework"] = default_framework(job, chosen)
    layout = Layout(**chosen)
    _check_grid(layout, job)
    return layout


def cores_per_rank(job: Job) -> int:
    return max(1, job.cluster.node_cores // job.cluster.ranks_per_node)


def default_threads(job: Job, offload: str) -> int:
    """A rank's share of the cores where it computes on them, else torchrun's single thread."""
    return cores_per_rank(job) if job.on_cpu or offload != "none" else 1


def least_depth(tp: int) -> int:
    """The shallowest 2.5d grid of `tp` ranks."""
    return next(tp // q**2 for q in range(isqrt(tp), 0, -1) if tp % q**2 == 0)


def uneven_split(layers: int, pp: int) -> tuple[int, ...] | None:
    """Layers on each rank. The ends get fewer: they hold the embedding and the output layer."""
    most = -(-layers // pp)
    spare = most * pp - layers
    if not spare:
        return None
    first, last = most - spare // 2, most - (spare - spare // 2)
    if last >= 1:
        return (first, *[most] * (pp - 2), last)
    lighter = {pp - 1, *range(spare - 1)}
    return tuple(most - (rank in lighter) for rank in range(pp))


def needs_more_memory(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    """Whether `a` surely needs at least the memory of `b`, so that b's OOM implies a's.

    Only the micro-batch and recomputation are ordered. A higher ZeRO stage can need more
    (DeepSpeed issue 4305), and so can a step that accumulates, since its gradients outlive a pass.
    """
    ordered = ("micro_batch", "accumulation", "recompute", "threads")
    if any(a.get(key) != b.get(key) for key in declared(Layout) if key not in ordered):
        return False
    keeps_more = b["recompute"] == a["recompute"] or a["recompute"] == "none"
    in_flight = 2 * a["pp"] if a["pp"] > 1 else 1
    held_a, held_b = (s["micro_batch"] * min(s["accumulation"], in_flight) for s in (a, b))
    accumulates_too = a["accumulation"] > 1 or b["accumulation"] == 1
    larger = a["micro_batch"] >= b["micro_batch"] and held_a >= held_b
    return keeps_more and larger and accumulates_too


def _dp(chosen: Mapping[str, Any], gpus: int) -> int:
    tp, pp, cp = (chosen.get(key, 1) for key in ("tp", "pp", "cp"))
    replica = tp * pp * cp
    if gpus % replica:
        nearest = max(1, round(gpus / replica)) * replica
        raise InvalidInput(
            f"tp {tp} x pp {pp} x cp {cp} is {replica} GPUs a replica, which does not divide "
            f"{gpus} GPUs. Change one of them, or use {nearest} GPUs."
        )
    dp = gpus // replica
    if chosen.get("dp", dp) != dp:
        raise InvalidInput(
            f"dp {chosen['dp']} x tp {tp} x pp {pp} x cp {cp} is not {gpus} GPUs. Use dp {dp}."
        )
    return dp


def _batches(chosen: Mapping[str, Any], global_batch: int) -> dict[str, int]:
    dp, accumulation = chosen["dp"], chosen.get("accumulation")
    derived = max(1, global_batch // (dp * accumulation)) if accumulation else 1
    micro_batch = chosen.get("micro_batch", derived)
    per_pass = dp * micro_batch
    accumulation = accumulation or max(1, round(global_batch / per_pass))
    if per_pass * accumulation != global_batch:
        raise InvalidInput(
            f"dp {dp} x micro_batch {micro_batch} x accumulation {accumulation} is a global batch "
            f"of {per_pass * accumulation}, not {global_batch}. Change one of them."
        )
    return {"micro_batch": micro_batch, "accumulation": accumulation}


def _stage_layers(chosen: Mapping[str, Any], layers: int) -> tuple[int, ...] | None:
    pp, split = chosen.get("pp", 1), chosen.get("stage_layers")
    if not split:
        return uneven_split(layers, pp)
    if len(split) != pp or sum(split) != layers:
        example = ",".join(map(str, uneven_split(layers, pp) or [layers // pp] * pp))
        raise InvalidInput(
            f"stage_layers needs one count for each of {pp} stages, {layers} layers in all, "
            f"such as {example}."
        )
    return split if len(set(split)) > 1 else None


def _check_grid(layout: Layout, job: Job) -> None:
    if reason := generation_refusal(job, layout):
        raise InvalidInput(f"{reason}.")
    if reason := impossible_grid(layout):
        raise InvalidInput(f"{reason}. Use tp_mode 1d, or another tp.")
    experts = job.architecture.experts
    if experts % layout.ep or (layout.shards * layout.tp) % layout.ep:
        raise InvalidInput(
            f"ep {layout.ep} must divide both the model's {experts} expert(s) and the "
            f"{layout.shards * layout.tp} GPUs of a stage. Use ep 1, or a common divisor."
        )


@dataclass(frozen=True)
class Strategy:
    family: str  # strategies of one family differ only in degree
    degree: int
    name: str
    pins: dict[str, Any] = field(compare=False)  # one way to ask for it

    @property
    def place_in_table(self) -> tuple[int, int, str]:
        known = self.family in _FAMILIES
        return (_FAMILIES.index(self.family) if known else len(_FAMILIES), self.degree, self.name)


_PATRICKSTAR = Strategy("chunks", 0, "PatrickStar", {"framework": "patrickstar"})


def strategy_of(layout: Layout) -> Strategy:
    if layout.framework == "patrickstar":
        return _PATRICKSTAR
    ways = (layout.tp, layout.pp, layout.cp, layout.ep)
    return _strategy(layout.tp_mode, ways, layout.zero, layout.offload)


@cache
def _strategy(tp_mode: str, ways: tuple[int, ...], zero: int, offload: str) -> Strategy:
    splits = dict(zip(("tp", "pp", "cp", "ep"), ways, strict=True))
    if tp_mode != "1d":
        return tensor_strategy(tp_mode, splits["tp"])
    if offload != "none":
        return Strategy(
            "offload", _OFFLOADS.index(offload), f"{offload} offload", {"offload": offload}
        )
    used = [key for key, count in splits.items() if count > 1]
    if not used:
        name = f"ZeRO-{zero}" if zero else "data parallel"
        return Strategy("data", zero, name, splits | {"zero": zero})
    if used == ["tp"]:
        return tensor_strategy("1d", splits["tp"])
    names = {"tp": "tensor", "pp": "pipeline", "cp": "context", "ep": "expert"}
    name = " + ".join(names[key] for key in used)
    return Strategy(name, len(used), name, splits)


def tensor_strategy(mode: str, tp: int) -> Strategy:
    return Strategy(mode, tp, f"{mode} tensor, tp {tp}", {"tp_mode": mode, "tp": tp})
