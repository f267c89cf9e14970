"""Framework profiles: what each one runs, and what it keeps for every parameter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from autotune.inputs.files import package_data
from autotune.training.job import Job

if TYPE_CHECKING:
    from autotune.training.layout import Layout

_GPT2_DEFAULTS: dict[str, Any] = {"resid_pdrop": 0.1, "attn_pdrop": 0.1}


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

    rms_norm: str = "fused"
    fused_gate: bool = False
    fused_softmax: bool = False
    keeps_unrotated: bool = False
    written_gelu: bool = False
    dropout: bool = False
    attention_dropout: bool = False
    regathers: bool = False
    autocast: bool = False
    tables_in_root: bool = False
    logit_bytes: float = 12
    split_logit_bytes: float | None = None
    loss_chunks: int = 1


@dataclass(frozen=True, kw_only=True)
class Framework:
    title: str
    source: str
    code: Mapping[str, str]
    states: Sequence[Mapping[str, Any]]
    runs: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    kernels: str | None = None
    searched: bool = True
    unmaintained: str | None = None
    runs_unported: bool = False  # takes a transformers model as it is
    runs_on_cpu: bool = False
    fp8: bool = False
    selective: str = "attention"  # what selective recomputation repeats: attention or operators
    stops_recomputing_early: bool = False  # uses torch's non-reentrant checkpoint
    fsdp: bool = False  # casts and gathers fp32 parameters, in every pass
    bucket_elements: float = 0  # of a buffer that gradients are copied into to be reduced
    step_elements: float = float("inf")  # the most that one ZeRO-3 update works on at once
    pads_vocabulary: bool = False  # to a multiple of 128 on each tensor rank
    splits_sends: bool = False  # each tensor rank sends only its share between stages
    repeats_kv_heads: bool = False  # so tp may be a multiple of the KV heads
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


def runs_unported(job: Job, framework: str) -> bool:
    """Whether the model's code is transformers' own."""
    return job.runs_transformers and frameworks()[framework].runs_unported


def kernels_of(job: Job, framework: str) -> str:
    """Two engines that run the same code compute at the same speed."""
    if runs_unported(job, framework):
        return "transformers"
    return frameworks()[framework].kernels or framework


@lru_cache(maxsize=64)
def code_of(job: Job, framework: str) -> Code:
    profile = frameworks()[framework]
    if runs_unported(job, framework):
        return _transformers_code(job)
    # Only the built-in workload runs on CPU ranks.
    code = _codes()["plain-on-cpu" if job.on_cpu else profile.code[job.shape.family]]
    return replace(code, dropout=False, attention_dropout=False) if job.shape.gated else code


def _transformers_code(job: Job) -> Code:
    """A GPT-family model that has no config.json of its own is built as a GPT-2."""
    is_gpt2 = (job.model.model_type or "gpt2") == "gpt2" and not job.shape.gated
    defaults = _GPT2_DEFAULTS if is_gpt2 and job.model.model_type else {}
    config = defaults | dict(job.model.hf_config or {})
    activation = config.get("activation_function") or config.get("hidden_act")
    return replace(
        _codes()["transformers"],
        fused_softmax=is_gpt2,
        written_gelu=activation in ("gelu_new", "gelu_fast") if activation else is_gpt2,
        dropout=any(config.get(key) for key in ("resid_pdrop", "hidden_dropout", "dropout")),
        attention_dropout=any(config.get(key) for key in ("attn_pdrop", "attention_dropout")),
    )


def unmaintained(layout: "Layout") -> str | None:
    if layout.tp_mode != "1d":
        return f"Colossal-AI keeps {layout.tp_mode} tensor parallelism as unsupported legacy code"
    return frameworks()[layout.framework].unmaintained
