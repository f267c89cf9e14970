"""Framework profiles: what each one runs, and what it keeps for every parameter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from autotune.specs.inputs.files import tool_profiles
from autotune.specs.settings.training import Job, Layout

Rule = Callable[[Job, Layout], str | None]


@dataclass(frozen=True, kw_only=True)
class StateBytes:
    """Bytes per trained parameter, before sharding and without the optimizer's moments.

    ZeRO shards `master`, `step` and the moments from stage 1, `gradients` from stage 2 and
    `weights` at stage 3.
    """

    weights: float = 0
    gradients: float = 0
    master: float = 0
    step: float = 0  # exists only during the optimizer step


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What a framework refuses beyond what its profile says. Each returns a refusal or None."""

    grid: Rule = lambda job, layout: None  # sees only the job and the split over ranks
    states: Rule = lambda job, layout: None  # also sees zero, offload and recompute
    # The splits that it runs but that we cannot predict. A search leaves them out.
    planned: Rule = lambda job, layout: None


@dataclass(frozen=True, kw_only=True)
class Framework:
    """The framework.yaml in a tool's folder."""

    title: str
    source: str  # the code that the profile was read from
    preference: int  # a layout that names no framework gets the lowest that runs it
    searched: bool = True  # False where a search looks at it only when it is named
    unmaintained: str | None = None  # the warning that goes with its layouts
    targets: Sequence[str] = ()  # the tools whose exports run on it
    # Those that are tried in turn when the user names none. Left out, they are its targets.
    default_targets: Sequence[str] = ()

    # The values that it has for a setting. A setting left out takes any value.
    runs: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    why_not: Mapping[str, str] = field(default_factory=dict)  # the reason for refusing another
    runs_transformers_models: bool = False  # takes a transformers model as it is
    runs_on_cpu: bool = False
    repeats_kv_heads: bool = False  # so tp may be a multiple of the KV heads
    uneven_chunks: bool = False  # some virtual stages may be a layer short
    experts_need_sequence_parallel: bool = False  # under tensor parallelism
    needs_full_pipeline: bool = False  # a step has at least a micro-batch for each stage

    code: Mapping[str, str]  # for each family of model, its entry in model_code.yaml
    kernels: str | None = None  # whose compute constants it shares, if it has no kernels of its own
    states: Sequence[Mapping[str, Any]]  # cases of StateBytes; the first whose `when` holds is used
    selective: str = "attention"  # what selective recomputation repeats: attention or operators
    stops_recomputing_early: bool = False  # uses torch's non-reentrant checkpoint
    fsdp: bool = False  # casts and gathers fp32 parameters, in every pass
    bucket_elements: float = 0  # of a buffer that gradients are copied into to be reduced
    step_elements: float = float("inf")  # the most that one ZeRO-3 update works on at once
    pads_vocabulary: bool = False  # to a multiple of 128 on each tensor rank
    splits_sends: bool = False  # each tensor rank sends only its share between stages
    fills_gpu: bool = False  # keeps offloaded state on the GPU while there is room

    @property
    def runs_zero_engine(self) -> bool:
        """Whether DeepSpeed's engine reduces its gradients."""
        return self.bucket_elements > 0

    def state_bytes(self, **facts: Any) -> StateBytes:
        case = next(
            case
            for case in self.states
            if all(facts[key] in values for key, values in case.get("when", {}).items())
        )
        return StateBytes(**{key: value for key, value in case.items() if key != "when"})


@cache
def frameworks() -> dict[str, Framework]:
    """Returns every profile by name, in order of preference."""
    found = {name: Framework(**profile) for name, profile in tool_profiles("framework").items()}
    return dict(sorted(found.items(), key=lambda item: item[1].preference))


@cache
def framework(name: str) -> Framework:
    return frameworks()[name]


@cache
def module_of(name: str) -> Any:
    """Returns the module of a framework or an export target, or None if it has only a profile."""
    path = f"{__package__}.{name.replace('-', '_')}.export"
    return import_module(path) if find_spec(path) else None


@cache
def own_rules(name: str) -> Rules:
    return getattr(module_of(name), "RULES", Rules())


def uses_transformers_code(job: Job, name: str, implementation: str | None = None) -> bool:
    """Whether the model's code is transformers' own. A named `implementation` decides it."""
    wanted = implementation == "transformers" if implementation else job.runs_transformers
    return wanted and framework(name).runs_transformers_models


def kernels_of(job: Job, name: str, implementation: str | None = None) -> str:
    """Two frameworks that run the same code compute at the same speed."""
    in_transformers = uses_transformers_code(job, name, implementation)
    return "transformers" if in_transformers else framework(name).kernels or name


def unmaintained(layout: Layout) -> str | None:
    if layout.tp_mode != "1d":
        return f"Colossal-AI keeps {layout.tp_mode} tensor parallelism as unsupported legacy code"
    return framework(layout.framework).unmaintained
