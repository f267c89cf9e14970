"""Framework profiles: what each one runs, and what it keeps for every parameter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

from autotune.inputs.files import package_data
from autotune.training.job import Job

if TYPE_CHECKING:
    from autotune.training.layout import Layout


@dataclass(frozen=True, kw_only=True)
class StateBytes:
    """Bytes per trained parameter, before sharding and without the optimizer's moments."""

    weights: float = 0
    gradients: float = 0
    master: float = 0
    step: float = 0


@dataclass(frozen=True, kw_only=True)
class Code:
    """Habits of the model's code. frameworks.yaml explains each."""

    fused_norm: bool
    fused_gate: bool
    fused_softmax: bool
    dropout: bool
    regathers: bool
    splits_logits: bool
    logit_bytes: float


@dataclass(frozen=True, kw_only=True)
class Framework:
    title: str
    source: str
    code: Mapping[str, str]
    states: Sequence[Mapping[str, Any]]
    runs: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    searched: bool = True
    unmaintained: str | None = None
    runs_unported: bool = False  # takes a transformers model as it is
    runs_on_cpu: bool = False
    fp8: bool = False
    selective: str = "attention"  # what selective recomputation repeats: attention or operators
    fsdp: bool = False  # casts and gathers fp32 parameters, in every pass
    lazy_gradients: bool = False  # allocates gradients in the backward pass, not at start-up
    bucket_elements: float = 0  # of a buffer that gradients are copied into to be reduced
    step_elements: float = float("inf")  # the most that one ZeRO-3 update works on at once
    pads_vocabulary: bool = False  # to a multiple of 128 on each tensor rank
    splits_sends: bool = False  # each tensor rank sends only its share between stages
    fills_gpu: bool = False  # keeps offloaded state on the GPU while there is room

    def state_bytes(self, **facts: Any) -> StateBytes:
        case = next(
            case
            for case in self.states
            if all(facts[key] in values for key, values in case.get("when", {}).items())
        )
        return StateBytes(**{key: value for key, value in case.items() if key != "when"})


@cache
def _data() -> dict[str, Any]:
    return dict(package_data("training", "frameworks.yaml"))


@cache
def frameworks() -> dict[str, Framework]:
    return {name: Framework(**entry) for name, entry in _data()["frameworks"].items()}


@cache
def _codes() -> dict[str, Code]:
    return {name: Code(**entry) for name, entry in _data()["codes"].items()}


def code_of(job: Job, framework: str) -> Code:
    profile = frameworks()[framework]
    if job.runs_transformers and profile.runs_unported:
        return _codes()["transformers"]
    if job.on_cpu:  # only the built-in workload runs there
        return _codes()["plain"]
    return _codes()[profile.code[job.shape.family]]


def unmaintained(layout: "Layout") -> str | None:
    if layout.tp_mode != "1d":
        return f"Colossal-AI keeps {layout.tp_mode} tensor parallelism as unsupported legacy code"
    return frameworks()[layout.framework].unmaintained
