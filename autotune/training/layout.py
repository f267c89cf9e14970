"""A layout: how one job is spread over the GPUs. These are the settings that a search chooses."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from math import isqrt
from typing import Any

from autotune.errors import InvalidInput
from autotune.inputs.values import boolean, choice, given, integer, several
from autotune.training.frameworks import frameworks
from autotune.training.job import Job

TP_MODES = ("1d", "2d", "2.5d", "3d")
OFFLOADS = ("none", "optimizer", "full")
RECOMPUTES = ("none", "selective", "full")
MAX_COUNT = 2**24


@dataclass(frozen=True, kw_only=True, slots=True)
class Layout:
    framework: str
    dp: int = 1
    tp: int = 1
    tp_mode: str = "1d"
    tp_depth: int = 1  # of a 2.5d grid
    pp: int = 1
    virtual_stages: int = 1  # model chunks on each pipeline rank
    stage_layers: tuple[int, ...] | None = None  # on each pipeline rank; None when even
    cp: int = 1
    ep: int = 1  # carved out of dp
    micro_batch: int = 1  # sequences per replica per forward pass
    accumulation: int = 1
    zero: int = 0
    offload: str = "none"
    recompute: str = "none"
    sequence_parallel: bool = False
    threads: int = 1  # CPU threads per rank

    @property
    def shards(self) -> int:
        """Ranks that hold the same weights, over which ZeRO shards them."""
        return self.dp * self.cp

    @property
    def accumulates(self) -> bool:
        return self.accumulation > 1

    @property
    def grid_side(self) -> int:
        """q of a 2d (q x q), 2.5d (depth x q x q) or 3d (q x q x q) tensor grid."""
        if self.tp_mode == "3d":
            return round(self.tp ** (1 / 3))
        return max(1, isqrt(self.tp // self.tp_depth))

    def settings(self) -> dict[str, Any]:
        settings = {key: getattr(self, key) for key in LAYOUT_KEYS}
        if self.stage_layers:
            settings["stage_layers"] = list(self.stage_layers)
        return settings


LAYOUT_KEYS = tuple(field.name for field in fields(Layout))


def setting(key: str, value: Any) -> Any:
    """One layout setting, checked, from text or a Python value."""
    if key == "framework":
        return choice(key, value, tuple(frameworks()))
    if choices := {"tp_mode": TP_MODES, "offload": OFFLOADS, "recompute": RECOMPUTES}.get(key):
        return choice(key, value, choices)
    if key == "sequence_parallel":
        return boolean(key, value)
    if key == "stage_layers":
        counts = several(value.strip("[]() ") if isinstance(value, str) else value)
        return tuple(integer(key, count, low=0, high=MAX_COUNT) for count in counts)
    if key == "zero":
        return integer(key, value, low=0, high=3)
    return integer(key, value, high=MAX_COUNT)


def layout_from(values: Mapping[str, Any], job: Job) -> Layout:
    """The layout that `values` describe, whether or not a search would propose it."""
    from autotune.training.rules import default_framework  # the rules are about layouts

    chosen = {key: setting(key, v) for key, v in given(values).items() if key in LAYOUT_KEYS}
    chosen["dp"] = _dp(chosen, job.cluster.gpus)
    chosen |= _batches(chosen, job.global_batch)
    chosen["stage_layers"] = _stage_layers(chosen, job.shape.layers)
    if chosen.get("tp_mode") == "2.5d":
        chosen.setdefault("tp_depth", least_depth(chosen.get("tp", 1)))
    chosen.setdefault("threads", default_threads(job, chosen.get("offload", "none")))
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


def tensor_grid_fault(layout: Layout) -> str | None:
    tp, side, depth = layout.tp, layout.grid_side, layout.tp_depth
    if layout.tp_mode != "2.5d" and depth > 1:
        return f"tp_depth belongs to 2.5d, not {layout.tp_mode}"
    if layout.tp_mode == "2d" and side**2 != tp:
        return f"2d needs a square; {tp} is not one"
    if layout.tp_mode == "2.5d" and depth * side**2 != tp:
        return f"2.5d needs its depth, {depth}, times a square; {tp} is not that"
    if layout.tp_mode == "3d" and side**3 != tp:
        return f"3d needs a cube; {tp} is not one"
    return None


def needs_more_memory(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    """Whether `a` surely needs at least the memory of `b`, so that b's OOM implies a's.

    Only the micro-batch and recomputation are ordered. A higher ZeRO stage can need more
    (DeepSpeed issue 4305), and so can a step that accumulates, since its gradients outlive a pass.
    """
    ordered = ("micro_batch", "accumulation", "recompute", "threads")
    if any(a.get(key) != b.get(key) for key in LAYOUT_KEYS if key not in ordered):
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
    if fault := tensor_grid_fault(layout):
        raise InvalidInput(f"{fault}. Use tp_mode 1d, or another tp.")
    if job.shape.experts % layout.ep or (layout.shards * layout.tp) % layout.ep:
        raise InvalidInput(
            f"ep {layout.ep} must divide both the model's {job.shape.experts} expert(s) and the "
            f"{layout.shards * layout.tp} GPUs of a stage. Use ep 1, or a common divisor."
        )
