"""The search space, and the layouts in it that their frameworks run."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from math import isqrt
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.hyperparameters import traits
from autotune.frameworks.profile import frameworks, uses_transformers_code
from autotune.frameworks.rules import first_refusal
from autotune.frameworks.software import applying
from autotune.jobs.planning.request import FIRST_SETTINGS, Space, digest, pinned
from autotune.jobs.training.generation import COLOCATED
from autotune.jobs.training.layout import cores_per_rank, default_threads, least_depth, uneven_split
from autotune.jobs.training.lengths import longest_batch
from autotune.jobs.training.rules import (
    BATCH_RULES,
    GRID_RULES,
    STATE_RULES,
    has_native,
    has_own_data,
)
from autotune.specs.inputs.files import AnyPath, read_settings, search_space_path
from autotune.specs.inputs.settings import declared
from autotune.specs.settings.training import Job, Layout, Software

Settings = dict[str, Any]

ANY = "any"
ALL, FEWEST = "all", "fewest"
DEFAULT, FASTEST = "default", "fastest"
WORDS_OF_THREADS = {ALL: 1, "half": 2}
WORDS: dict[str, Collection[str]] = {
    **dict.fromkeys(("dp", "tp", "pp", "cp", "ep", "micro_batch", "accumulation"), (ANY,)),
    "expert_tp": ("tp",),
    "dp_shard": (ALL, "node"),
    "recompute_layers": (ALL, FEWEST),
    "threads": WORDS_OF_THREADS,
    "dispatcher": (DEFAULT, FASTEST),
}
UNSEARCHED: Space = {
    "expert_tp": ["tp"],
    "dp_shard": [ALL],
    "recompute_layers": [ALL],
    "dispatcher": [DEFAULT],
}
LEAST_TOKENS_PER_CP_RANK = 2048
_RULES = (*GRID_RULES, *BATCH_RULES, *STATE_RULES)  # in the order of the walk
_OF_THE_BATCH = ("micro_batch", "accumulation")
MAX_LAYOUTS = 2_000_000


def load_space(path: AnyPath | None = None) -> Space:
    """The default space, with the lines of the user's file in place of its own."""
    space = _read(search_space_path("training.yaml"))
    return space | _read(path) if path else space


def space_digest(space: Space) -> str | None:
    """Returns None for the default space."""
    usual = load_space()
    lines = {key: v for key, v in space.items() if key in FIRST_SETTINGS or v != usual.get(key)}
    return None if space == usual else digest(lines)


@dataclass(frozen=True)
class Branch:
    """The layouts of one split over ranks: each way to hold its states, at each micro-batch."""

    grid: Settings
    states: list[Settings]
    batches: list[Settings]  # the smallest micro-batch first

    def __len__(self) -> int:
        return len(self.states) * len(self.batches)

    def layouts(self) -> Iterator[Layout]:
        for states, batch in product(self.states, self.batches):
            yield Layout(**self.grid, **states, **batch)


def branches(
    job: Job, space: Space, pins: Mapping[str, Any] | None = None
) -> tuple[list[Branch], Counter[str]]:
    """Returns the valid layouts, and how often each reason ruled out one or a branch of them."""
    walk, found, count = _Walk(job, space, pins or {}), [], 0
    for branch in walk.branches():
        found.append(branch)
        if (count := count + len(branch)) > MAX_LAYOUTS:
            raise InvalidInput(
                f"The space holds over {MAX_LAYOUTS:,} layouts. Pin a setting, such as --framework."
            )
    return found, walk.reasons


def layouts(
    job: Job, space: Space, pins: Mapping[str, Any] | None = None
) -> tuple[list[Layout], Counter[str]]:
    found, reasons = branches(job, space, pins)
    return [layout for branch in found for layout in branch.layouts()], reasons


def nearest_refusal(job: Job, space: Space, pins: Mapping[str, Any]) -> str:
    """Returns what stopped the layouts that passed the most rules, where none is valid.

    The commonest reason would only be that most frameworks lack the feature.
    """
    walk = _Walk(job, space, pins)
    list(walk.branches())
    ranked = sorted(walk.reasons, key=lambda r: (-walk.passed.get(r, 0), -walk.reasons[r]))
    return ranked[0] if ranked else "no framework in the space has these settings"


def _read(path: AnyPath) -> Space:
    return read_settings(path, declared(Layout), _values)


def _values(key: str, given: Any) -> list[Any]:
    return pinned(declared(Layout)[key], given, WORDS.get(key, ()))


def _insisted(space: Space) -> set[str]:
    """A setting that a space narrows to one value is as good as pinned."""
    return {key for key, values in space.items() if len(values) == 1 and values != [ANY]}


@cache
def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


class _Walk:
    """Chooses the grid, then the sharding, then the batch, and drops a branch at its first refusal.

    A value that is pointless beside the others (virtual stages without a pipeline) is passed over
    in silence, unless nothing else is left, so that a pin always gets its reason.
    """

    def __init__(self, job: Job, space: Space, pins: Mapping[str, Any]) -> None:
        self.job, self.pinned = job, _insisted(space) | set(pins)
        self.space = space | {key: _values(key, value) for key, value in pins.items()}
        self.software = {key: self.space[key] for key in declared(Software) if key in self.space}
        dispatchers = self.software.pop("dispatcher", [DEFAULT])
        self.tunes_experts = FASTEST in dispatchers
        if named := [each for each in dispatchers if each not in WORDS["dispatcher"]]:
            self.software["dispatcher"] = [None, *named] if DEFAULT in dispatchers else named
        self.reasons: Counter[str] = Counter()
        self.passed: dict[str, int] = {}  # how many rules come before each reason

    def branches(self) -> Iterator[Branch]:
        grids = (each for grid in self._grids() for each in self._implementations(grid))
        grids = (each for split in grids for each in self._with_software(split))
        for grid in (split | each for split, each in product(grids, self._generations())):
            if not self._passes(GRID_RULES, Layout(**grid)):
                continue
            if not (batches := self._batches(grid)):
                continue
            states = list(self._states(grid))
            for split, held in [*self._tuned_for_experts(grid, states), (grid, states)]:
                if valid := [s for s in held if self._passes(STATE_RULES, Layout(**split, **s))]:
                    yield Branch(split, valid, batches)

    def _tuned_for_experts(
        self, grid: Settings, states: list[Settings]
    ) -> Iterator[tuple[Settings, list[Settings]]]:
        """Yields the same layouts with the software that speeds up experts and keeps the numerics.

        It is what NVIDIA's recipes turn on. What the space or a pin names stays as it is.
        """
        job = self.job
        if not (self.tunes_experts and grid["framework"] == "megatron" and grid["ep"] > 1):
            return
        fused = self._if_it_runs({"dispatcher": "hybridep"}, grid)
        # Megatron Core 0.16 overlaps neither around a recomputed layer nor around most MTP layers.
        overlaps = job.mtp_layers <= (1 if grid["pp"] > 1 else 0)
        overlapped = self._if_it_runs({"ep_overlap": True}, fused) if overlaps else fused
        kept = [each for each in states if each["recompute"] != "full"]
        if "selective" in self.space["recompute"] and "recompute_modules" not in grid:
            cheap = (*(["mla_up_proj"] if traits(job).latent else []), "layernorm", "moe_act")
            selective = {"recompute": "selective", "recompute_modules": cheap}
            kept += [each | selective for each in kept if each["recompute"] == "none"]
        if "cuda_graphs" not in grid:
            kept = [each | {"cuda_graphs": "partial"} for each in kept]
        yield overlapped, kept
        if fused != grid:
            yield fused, [each for each in states if each["recompute"] == "full"]

    def _if_it_runs(self, software: Settings, grid: Settings) -> Settings:
        """Returns the grid with these settings added, or without them where a rule refuses that."""
        tuned = software | grid
        return grid if first_refusal(GRID_RULES, self.job, Layout(**tuned)) else tuned

    def _generations(self) -> list[Settings]:
        """Returns the ways to run a colocated vLLM. Another job gets those that are pinned."""
        colocated = self.job.generation == "colocate"
        keys = [key for key in COLOCATED if key in (self.space if colocated else self.pinned)]
        return [dict(zip(keys, v, strict=True)) for v in product(*(self.space[k] for k in keys))]

    def _with_software(self, grid: Settings) -> list[Settings]:
        """Leaves out a setting that has nothing to act on, such as tp_overlap without tp."""
        named = (dict(zip(self.software, v, strict=True)) for v in product(*self.software.values()))
        acting = (applying(self.job, Layout(**grid, **each)) if each else each for each in named)
        return [grid | each for each in {repr(each): each for each in acting}.values()]

    def _implementations(self, grid: Settings) -> list[Settings]:
        """A preset that runs through transformers may have native code too, as in torchtitan."""
        job, name = self.job, grid["framework"]
        free = job.model.source == "preset" and "implementation" not in self.space
        if free and has_own_data(job):  # so its published checkpoint is fine-tuned
            loads = job.model.hub_name and frameworks()[name].runs_transformers_models
            return [grid | {"implementation": "transformers"}] if loads else [grid]
        free &= not job.lora_rank and job.task == "lm"
        both = free and uses_transformers_code(job, name) and has_native(job, name)
        return [grid, grid | {"implementation": "native"}] if both else [grid]

    def _passes(self, rules: Sequence[Any], layout: Layout) -> bool:
        for rule in rules:
            if reason := rule(self.job, layout):
                self.reasons[reason] += 1
                self.passed[reason] = _RULES.index(rule) + 1
                return False
        return True

    def _options(self, key: str, framework: str, only: Sequence[Any] | None = None) -> list[Any]:
        values = self.space[key]
        offered = frameworks()[framework].runs.get(key)
        values = [v for v in values if offered is None or v in offered] or values
        return [v for v in values if only is None or v in only] or values

    def _counts(self, key: str, whole: int, what: str) -> list[int]:
        values = self.space.get(key, [ANY])
        if ANY in values:
            return _divisors(whole)
        fitting = [value for value in values if whole % value == 0]
        if not fitting:
            reason = f"{key} {' or '.join(map(str, values))} does not divide {what}"
            self.reasons[reason] += 1
            self.passed[reason] = len(GRID_RULES) + 1 if key in _OF_THE_BATCH else 0
        return fitting

    def _frameworks(self) -> list[str]:
        names = self.space["framework"]
        if self.job.on_cpu and "framework" not in self.pinned:
            return [name for name in names if frameworks()[name].runs_on_cpu] or names
        return names

    def _degrees(self) -> Iterator[Settings]:
        job, gpus = self.job, self.job.cluster.gpus
        for tp in self._counts("tp", gpus, f"{gpus} GPUs"):
            for pp in self._counts("pp", gpus // tp, f"the {gpus // tp} GPU(s) left by tp {tp}"):
                if pp > job.architecture.layers and "pp" not in self.pinned:
                    continue
                left = gpus // (tp * pp)
                for cp in self._counts("cp", left, f"the {left} GPU(s) left by tp {tp} x pp {pp}"):
                    short = (
                        cp > 1 and longest_batch(job, 1).rows.length < cp * LEAST_TOKENS_PER_CP_RANK
                    )
                    if short and "cp" not in self.pinned:
                        continue
                    allowed = self.space.get("dp", [ANY])
                    if ANY in allowed or left // cp in allowed:
                        yield {"dp": left // cp, "tp": tp, "pp": pp, "cp": cp}
                    else:
                        self.reasons[f"dp x tp x pp x cp must be {gpus} GPUs"] += 1

    def _grids(self) -> Iterator[Settings]:
        model = self.job.architecture
        experts = self._counts("ep", model.experts, f"{model.experts} expert(s)")
        for degrees, name in product(list(self._degrees()), self._frameworks()):
            tp, pp = degrees["tp"], degrees["pp"]
            offered = frameworks()[name].runs
            if any(
                degrees[key] not in offered[key] and key not in self.pinned
                for key in degrees.keys() & offered.keys()
            ):
                continue
            splits = self.space.get("stage_layers") or [
                uneven_split(model.layers, pp) if pp <= model.layers else None
            ]
            for mode in self._options("tp_mode", name, ["1d"] if tp == 1 else None):
                plain = mode == "1d" and tp > 1
                for depth, sequence_parallel, chunks, ep, expert_tp, split in product(
                    self._depths(mode, tp),
                    self._options("sequence_parallel", name, None if plain else [False]),
                    self._options("virtual_stages", name, None if pp > 1 else [1]),
                    [ep for ep in experts if ep in offered.get("ep", experts)] or experts,
                    self._expert_tps(tp),
                    splits,
                ):
                    even = split and len(set(split)) == 1 and split[0] * pp == model.layers
                    yield degrees | {
                        "framework": name,
                        "tp_mode": mode,
                        "tp_depth": depth,
                        "sequence_parallel": sequence_parallel,
                        "virtual_stages": chunks,
                        "ep": ep,
                        "expert_tp": expert_tp,
                        "stage_layers": None if even and len(split or ()) == pp else split,
                    }

    def _expert_tps(self, tp: int) -> list[int | None]:
        """None stands for tp itself."""
        values = self.space["expert_tp"]
        if self.job.architecture.experts == 1 and ("tp" in values or "expert_tp" in self.pinned):
            return [None]
        return list(
            dict.fromkeys(
                None if value == "tp" else value
                for value in values
                if value != tp or "tp" not in values
            )
        )

    def _depths(self, mode: str, tp: int) -> list[int]:
        depths = self.space["tp_depth"]
        if mode != "2.5d":
            return [1] if 1 in depths or "tp_depth" not in self.pinned else depths
        square = [d for d in depths if tp % d == 0 and least_depth(tp // d) == 1]
        return square or depths[:1]

    def _states(self, grid: Settings) -> Iterator[Settings]:
        job, name = self.job, grid["framework"]
        # Offload makes room on a GPU, and a pipeline is the faster way to the same end.
        in_place = (grid["pp"] > 1 or job.on_cpu) and "offload" not in self.pinned
        # Flash attention has already dropped what Megatron's selective recomputation drops.
        same = job.attention == "flash" and frameworks()[name].selective == "attention"
        for offload in self._options("offload", name, ["none"] if in_place else None):
            alone = (
                grid["dp"] * grid["cp"] == 1 and offload == "none" and not frameworks()[name].fsdp
            )
            for zero, recompute, threads in product(
                self._options("zero", name, [0] if alone and "zero" not in self.pinned else None),
                self._options("recompute", name, ["none", "full"] if same else None),
                self._threads(offload),
            ):
                states = {"zero": zero, "offload": offload, "recompute": recompute}
                for shard, layers in product(self._shards(grid, zero), self._layers(recompute)):
                    yield states | {
                        "threads": threads,
                        "dp_shard": shard,
                        "recompute_layers": layers,
                    }

    def _shards(self, grid: Settings, zero: int) -> list[int | None]:
        """Sharding within a node keeps the weights' gathers off the network. None is all ranks."""
        values, ranks = self.space["dp_shard"], grid["dp"] * grid["cp"]
        in_node = self.job.cluster.gpus_per_node // grid["tp"]
        pays = zero == 3 and grid["pp"] == 1 and 1 < in_node < ranks and ranks % in_node == 0
        words = {ALL: None, "node": in_node if pays else None}
        return list(dict.fromkeys(words.get(value, value) for value in values))

    def _layers(self, recompute: str) -> list[int | None]:
        """None is all of them. The fewest that fit are found later, by prediction."""
        values = self.space["recompute_layers"]
        counts = [value for value in values if isinstance(value, int)]
        if len(counts) == len(values):
            return [*counts]
        return [None, *counts] if recompute == "full" else [None]

    def _threads(self, offload: str) -> list[int]:
        if offload == "none" and "threads" not in self.pinned:
            return [default_threads(self.job, offload)]
        cores = cores_per_rank(self.job)
        counts = [
            max(1, cores // WORDS_OF_THREADS[value]) if isinstance(value, str) else value
            for value in self.space["threads"]
        ]
        return list(dict.fromkeys(counts))

    def _refuse_batch(self, reason: str) -> None:
        self.reasons[reason] += 1
        self.passed[reason] = len(GRID_RULES) + 1

    def _batches(self, grid: Settings) -> list[Settings]:
        batch, dp = self.job.global_batch, grid["dp"]
        if batch % dp:
            self._refuse_batch(f"a global batch of {batch} does not split across dp {dp}")
            return []
        share = batch // dp
        what = f"a replica's {share} sequence(s) at dp {dp}"
        passes = self._counts("accumulation", share, what)
        sizes = sorted(self._counts("micro_batch", share, what))
        batches = [
            {"micro_batch": size, "accumulation": share // size}
            for size in sizes
            if share // size in passes
        ]
        if passes and sizes and not batches:
            self._refuse_batch(f"micro_batch x accumulation x dp must be the global batch, {batch}")
        return [each for each in batches if self._passes(BATCH_RULES, Layout(**grid, **each))]
