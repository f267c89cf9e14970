"""What transformers' own model code can do, under the Trainer, accelerate or DeepSpeed.

Checked against transformers 5.27.1, accelerate 1.16.0, DeepSpeed 0.20.3 and Liger Kernel 0.8.7.
"""

from typing import Any

from autotune.frameworks.adapters import DTYPES, architecture
from autotune.frameworks.profile import runs_unported
from autotune.frameworks.software import software_of
from autotune.frameworks.support import recomputed_layers
from autotune.frameworks.traits import traits
from autotune.specs.inputs.files import package_data
from autotune.specs.settings.training import Job, Layout

_IMPLEMENTATIONS = {"sdpa": "sdpa"} | {f"fa{n}": f"flash_attention_{n}" for n in (2, 3, 4)}


def _listed(key: str) -> list[str]:
    return package_data("frameworks", "unported.yaml")[key]


def attention_implementation(job: Job, layout: Layout) -> str:
    """The `attn_implementation` to load the model with."""
    kernel = software_of(job, layout).attention_kernel
    if job.attention == "eager" or architecture(job) in _listed("eager_only"):
        return "eager"
    return _IMPLEMENTATIONS[kernel or "sdpa"]


def weight_dtype(job: Job, layout: Layout) -> str:
    """To load the model in. DeepSpeed keeps its own fp32 copy, and frozen weights need none."""
    narrow = job.weight_bits < 32 if job.lora_rank else job.optimizer == "adamw-bf16"
    return DTYPES[job.precision] if narrow or layout.framework == "deepspeed" else "float32"


def liger_kernels(job: Job, layout: Layout) -> dict[str, bool] | None:
    """Liger's arguments, where it gives the loss. Its other kernels stay on, as by default."""
    loss = software_of(job, layout).fused_loss
    if loss == "none":
        return None
    linear = loss == "linear_cross_entropy"
    return {"cross_entropy": not linear, "fused_linear_cross_entropy": linear}


def checkpointing(job: Job, layout: Layout) -> dict[str, Any]:
    """The arguments of `gradient_checkpointing_enable` that differ from its defaults."""
    arguments: dict[str, Any] = {}
    if count := recomputed_layers(job, layout):
        arguments["every_n_layers"] = -(-job.architecture.layers // count)
    if layout.activation_offload:
        arguments["offload"] = True
    return arguments


def upcasts_for_kbit(job: Job, layout: Layout) -> bool:
    """Whether the recipe has peft's `prepare_model_for_kbit_training`.

    Sharding needs weights of one type, and with a fused loss the fp32 tables would be wasted.
    """
    sharded = layout.zero == 3 or (layout.zero > 0 and layout.framework == "torch")
    return job.weight_bits < 16 and not sharded and liger_kernels(job, layout) is None


def unquantised_experts(job: Job) -> str | None:
    """A warning, where the plan counts on quantised experts."""
    if job.weight_bits >= 16 or job.architecture.experts == 1 or job.model.source != "shape":
        return None
    return (
        "transformers 5 keeps experts in stacked parameters, which bitsandbytes leaves in 16 bits. "
        "Quantised experts need transformers 4, or a trainer that quantises them itself."
    )


def quantised_checkpoint(job: Job) -> str | None:
    """A warning, where the checkpoint's own weights are not those that the plan loads."""
    stored = (job.model.hf_config or {}).get("quantization_config")
    if not (stored or job.model.quant_config):
        return None
    method = stored.get("quant_method") if isinstance(stored, dict) else None
    if method == "bitsandbytes" and job.weight_bits < 16:
        return None
    warning = "This checkpoint is quantised, and the plan starts from 16-bit weights."
    loader = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}.get(str(method))
    if not loader:
        return f"{warning} Load the model's 16-bit checkpoint instead."
    return (
        f"{warning} Load its 16-bit checkpoint instead. To make one, load this with "
        f"quantization_config={loader}(dequantize=True), and save it."
    )


def holds(job: Job, layout: Layout) -> bool:
    return runs_unported(job, layout.framework, layout.implementation)


def grid_refusal(job: Job, layout: Layout) -> str | None:
    if layout.pp * layout.ep > 1 or layout.sequence_parallel:
        return "a transformers model must be ported for pp, ep or sequence parallelism"
    kind = architecture(job)
    if layout.fused_loss not in (None, "none"):
        if kind not in _listed("liger"):
            return f"transformers' fused loss comes from Liger, which has none for {kind}"
        if job.on_cpu:
            return "transformers' fused loss comes from Liger, which needs a GPU"
        if layout.tp > 1:
            return "Liger's kernels read whole weights, which tp would split"
    if layout.attention_kernel and kind in _listed("eager_only"):
        return f"transformers runs {kind} with eager attention only"
    if layout.cuda_graphs not in (None, "none"):
        return "transformers does not train in CUDA graphs"
    if layout.routing == "balanced" and job.architecture.experts > 1:
        return "transformers cannot force its routers to be balanced"
    if job.optimizer == "adamw-bf16-moments":
        return "the Trainer has no AdamW with bf16 moments beside fp32 weights"
    if job.precision == "fp4":
        return "neither the Trainer nor accelerate trains in fp4"
    if job.precision == "fp8" and layout.fp8_recipe not in (None, "tensorwise"):
        return f"accelerate's fp8 is tensorwise, not {layout.fp8_recipe}"
    return _context_refusal(job, layout) if layout.cp > 1 else None


def _context_refusal(job: Job, layout: Layout) -> str | None:
    model, software = traits(job), software_of(job, layout)
    if model.recurrences:
        return "transformers cannot pass a recurrent layer's state between context ranks"
    if model.sparse:
        return "transformers' sparse indexer sees only its own rank's tokens under cp"
    if architecture(job) in _listed("own_attention"):
        return f"transformers' {architecture(job)} computes attention itself, so it has no cp"
    if layout.framework == "deepspeed":
        if model.latent:
            return "DeepSpeed's Ulysses needs values as wide as keys, which latent attention lacks"
        if 0 < model.window < job.seq_len and software.attention_kernel == "sdpa":
            return "Ulysses drops sdpa's mask, so a sliding window needs attention_kernel fa2"
    elif software.cp_mode != "ring":
        return "accelerate runs Ulysses on DeepSpeed only"
    elif model.window:
        return "accelerate's ring attention has no sliding window"
    elif software.attention_kernel != "sdpa":
        return "accelerate's ring attention needs attention_kernel sdpa"
    return None


def states_refusal(job: Job, layout: Layout) -> str | None:
    if layout.recompute == "selective":
        return "transformers recomputes whole layers or nothing"
    if layout.activation_offload and layout.recompute != "full":
        return "transformers offloads only the inputs of recomputed layers"
    if count := recomputed_layers(job, layout):
        layers = job.architecture.layers
        given = -(-layers // checkpointing(job, layout)["every_n_layers"])
        if given != count:
            return f"transformers recomputes every nth of {layers} layers: {given}, not {count}"
    return None
