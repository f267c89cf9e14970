"""The software that runs a layout: what the user named, and otherwise what our export launches."""

from dataclasses import replace
from functools import lru_cache
from operator import attrgetter
from typing import Any

from autotune.frameworks.profile import framework, uses_transformers_code
from autotune.specs.inputs.files import package_data
from autotune.specs.inputs.settings import declared
from autotune.specs.models.execution import ModelCode
from autotune.specs.settings.training import Job, Layout, Software

named_software = attrgetter(*declared(Software))
_NOTHING_NAMED = named_software(Software())
# The defaults follow from these settings of a layout, and from no others.
_DECIDING = ("framework", "zero", "offload", "recompute", "tp", "pp", "cp", "ep")

_GPT2_DEFAULTS: dict[str, Any] = {"resid_pdrop": 0.1, "attn_pdrop": 0.1}
_NARROW_SOFTMAX = ("gpt_oss", "t5")  # like GPT-2, their eager attention stays in 16 bits
_FUSED_BLOCKS: dict[str, Any] = {"rms_norm": "fused", "fused_gate": True, "fused_rotary": True}
_COMPILED_OPERATORS = 0.6  # a compiled block launches its kernels without autograd or dispatch


def software_of(job: Job, layout: Layout) -> Software:
    """Returns each setting's value in this run. One that does not apply to it stays None."""
    own = layout.framework, layout.zero, layout.offload, layout.recompute
    # Of each degree it matters only whether it is above 1.
    degrees = 1 + (layout.tp > 1), 1 + (layout.pp > 1), 1 + (layout.cp > 1), 1 + (layout.ep > 1)
    return _software(job, own + degrees, named_software(layout))


@lru_cache(maxsize=20_000)
def _software(job: Job, deciding: tuple[Any, ...], named: tuple[Any, ...]) -> Software:
    given = {key: v for key, v in zip(declared(Software), named, strict=True) if v is not None}
    layout = Layout(**dict(zip(_DECIDING, deciding, strict=True)), **given)
    return Software(**_launched(job, layout) | given)


def applying(job: Job, layout: Layout) -> dict[str, Any]:
    """The software settings that the user named, less those with nothing to act on."""
    values = named_software(layout)
    if values == _NOTHING_NAMED:
        return {}
    idle = {
        "cp_mode": layout.cp == 1,
        "fp8_recipe": job.precision != "fp8",
        "dispatcher": layout.ep == 1,
        "ep_overlap": layout.ep == 1,
        "routing": job.architecture.experts == 1,
        "tp_overlap": layout.tp == 1,
    }
    pairs = zip(declared(Software), values, strict=True)
    return {key: value for key, value in pairs if value is not None and not idle.get(key)}


def shard_groups(layout: Layout) -> int:
    """How many groups of ranks each hold a whole sharded copy of the states."""
    return max(1, layout.shards // layout.dp_shard) if layout.dp_shard else 1


def recomputed_layers(job: Job, layout: Layout) -> int | None:
    """How many layers of each virtual stage are recomputed, where that is not all of them."""
    if layout.recompute != "full" or layout.recompute_layers is None:
        return None
    most = max(map(len, layout.chunk_layers(job.architecture.layers)))
    return layout.recompute_layers if layout.recompute_layers < most else None


def expert_tp(layout: Layout) -> int:
    return layout.expert_tp or layout.tp


def _launched(job: Job, layout: Layout) -> dict[str, Any]:
    name, profile = layout.framework, framework(layout.framework)
    in_transformers = uses_transformers_code(job, name, layout.implementation)
    titan = name == "torch" and not in_transformers and job.shape.gated and not job.on_cpu
    routed = job.architecture.experts > 1
    graphed = titan and not routed and layout.pp == 1 and layout.offload == "none"
    loss = "linear_cross_entropy" if titan else "cross_entropy" if name == "megatron" else "none"
    if job.task != "lm":
        loss = "chunked"
    # DeepSpeed's overlap_comm works from ZeRO-2 on.
    overlaps = layout.zero >= 2 or "deepspeed" not in name
    selective = ("per_op",) if profile.selective == "operators" else ("core_attn",)
    return {
        "implementation": "transformers" if in_transformers else "native",
        "fused_loss": loss,
        "attention_kernel": _attention_kernel(job, layout, titan),
        # torchao's casts cost more than its narrow matmuls save, unless they are compiled.
        "compile": name == "torch" and job.precision in ("fp8", "fp4"),
        "grad_precision": _grad_precision(job, layout),
        "cp_mode": None if layout.cp == 1 else "ulysses" if name == "deepspeed" else "ring",
        "fp8_recipe": _fp8_recipe(job, in_transformers),
        "cuda_graphs": "full" if graphed else "none",
        "recompute_modules": selective if layout.recompute == "selective" else None,
        "activation_offload": False,
        "dispatcher": "alltoall" if layout.ep > 1 else None,
        "routing": "learned" if routed else None,
        "tp_overlap": False if layout.tp > 1 else None,
        "dp_overlap": overlaps,
        "ep_overlap": False if layout.ep > 1 else None,
    }


def _attention_kernel(job: Job, layout: Layout, titan: bool) -> str | None:
    """Transformer Engine chooses its own: cuDNN from Hopper on, and FlashAttention 2 before."""
    if job.attention != "flash" or layout.framework in ("megatron", "other"):
        return None
    if titan and layout.cp == 1 and job.precision != "fp32":
        gpu = job.cluster.gpu
        return "fa2" if gpu.graphics_chip else gpu.capabilities.flash_attention or "fa2"
    if layout.framework in ("torch", "deepspeed", "patrickstar"):
        # SDPA would compute, and then mask, the scores between samples that share a row.
        joined = job.joins_samples and not job.on_cpu and job.precision != "fp32"
        return "fa2" if joined or job.model.model_type == "gemma2" else "sdpa"
    return "fa2"


def _grad_precision(job: Job, layout: Layout) -> str:
    """`bf16` stands for 16 bits, in fp16 training too."""
    if job.precision == "fp32":
        return "fp32"
    if job.optimizer == "adamw-bf16":
        return "bf16"
    each = framework(layout.framework).state_bytes(
        precision="fp16" if job.precision == "fp16" else "bf16",
        zero=layout.zero,
        offload=layout.offload,
        tp_mode="1d",
        accumulates=True,
    )
    return "fp32" if each.gradients >= 4 else "bf16"


def _fp8_recipe(job: Job, in_transformers: bool) -> str | None:
    if job.precision != "fp8":
        return None
    has_mxfp8 = "mxfp8" in job.cluster.gpu.capabilities.runs
    return "mxfp8" if has_mxfp8 and not in_transformers else "tensorwise"


def model_code(job: Job, layout: Layout) -> ModelCode:
    """Returns the habits of the code that runs, with the kernels that its software fuses."""
    software = software_of(job, layout)
    return _model_code(
        job, layout.framework, software.implementation, software.fused_loss, software.compile
    )


@lru_cache(maxsize=256)
def _model_code(job: Job, name: str, implementation: str, loss: str, compiled: bool) -> ModelCode:
    if uses_transformers_code(job, name, implementation):
        code = _transformers_code(job)
    else:
        # Only the built-in workload runs on CPU ranks.
        code = _code("plain-on-cpu" if job.on_cpu else framework(name).code[job.shape.family])
        if job.shape.gated:
            code = replace(code, dropout=False, attention_dropout=False)
    # The libraries that fuse a loss, such as Liger, fuse these too. TRL does not.
    if loss not in ("none", "chunked") and not job.on_cpu:
        code = replace(code, **_FUSED_BLOCKS)
    if compiled:
        code = replace(code, **_FUSED_BLOCKS, fused_softmax=True, written_gelu=False)
        code = replace(code, compiled=True, operators=_COMPILED_OPERATORS)
    return code


def _code(name: str) -> ModelCode:
    return ModelCode(**package_data("frameworks", "model_code.yaml")[name])


def _transformers_code(job: Job) -> ModelCode:
    """A GPT-family model that has no config.json of its own is built as a GPT-2."""
    model = job.model
    is_gpt2 = (model.model_type or "gpt2") == "gpt2" and not job.shape.gated
    defaults = _GPT2_DEFAULTS if is_gpt2 and (model.model_type or model.hub_name) else {}
    config = defaults | dict(model.hf_config or {})
    activation = config.get("activation_function") or config.get("hidden_act")
    drops = job.task != "dpo"  # TRL turns dropout off for it
    return replace(
        _code("transformers"),
        fused_softmax=is_gpt2 or model.model_type in _NARROW_SOFTMAX,
        fused_qkv=not job.shape.gated,
        looped_experts=not job.stacks_experts,
        written_gelu=activation in ("gelu_new", "gelu_fast") if activation else is_gpt2,
        dropout=drops
        and any(config.get(key) for key in ("resid_pdrop", "hidden_dropout", "dropout")),
        attention_dropout=drops
        and any(config.get(key) for key in ("attn_pdrop", "attention_dropout")),
    )
