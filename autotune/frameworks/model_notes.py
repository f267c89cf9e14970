"""What a user's script must do to its model, since no config file of the target can say it."""

from autotune.frameworks import unported
from autotune.frameworks.adapters import LORA_FILE, QUANTIZATION_FILE
from autotune.frameworks.export import present
from autotune.frameworks.software import software_of
from autotune.frameworks.support import recomputed_layers
from autotune.specs.settings.training import Job, Layout

_LOSSES = {
    "cross_entropy": "a fused cross-entropy, with no fp32 copy of the logits",
    "linear_cross_entropy": "a chunked or fused loss, which never holds the logits whole",
}


def model_notes(job: Job, layout: Layout, *, recomputes: bool = False) -> tuple[str, ...]:
    """For a loop of the user's own. `recomputes` is whether the target turns that on itself."""
    recomputing = layout.recompute == "full" and layout.pp == 1 and not recomputes
    if not unported.holds(job, layout):
        return (*_native_notes(job, layout, recomputing), *adapter_notes(job, layout))
    liger = unported.liger_kernels(job, layout)
    partly = unported.checkpointing(job, layout)
    checkpointing = ", ".join(f"{name}={value}" for name, value in partly.items())
    notes = [
        f"Load the model with {loading_arguments(job, layout)}.",
        recomputing and f"Call model.gradient_checkpointing_enable({checkpointing}).",
        liger is not None
        and f"Call transformers.integrations.liger.apply_liger_kernel(model, {liger}), which "
        "needs the package liger-kernel.",
    ]
    return (*present(notes), *adapter_notes(job, layout))


def loading_arguments(job: Job, layout: Layout) -> str:
    dtype = unported.weight_dtype(job, layout)
    attention = unported.attention_implementation(job, layout)
    return f'dtype="{dtype}" and attn_implementation="{attention}"'


def adapter_notes(job: Job, layout: Layout) -> tuple[str, ...]:
    preparing = "peft's prepare_model_for_kbit_training"
    return present(
        [
            unported.quantised_checkpoint(job),
            job.weight_bits < 16
            and f"{QUANTIZATION_FILE} holds the arguments of BitsAndBytesConfig: pass it to "
            "from_pretrained as quantization_config.",
            job.weight_bits < 16
            and (
                f"Then call {preparing}(model, use_gradient_checkpointing=False)."
                if unported.upcasts_for_kbit(job, layout)
                else f"Do not call {preparing}: the plan has no room for its fp32 copies."
            ),
            unported.unquantised_experts(job),
            job.lora_rank
            and f"{LORA_FILE} holds the arguments of peft.LoraConfig: pass it to get_peft_model.",
        ]
    )


def _native_notes(job: Job, layout: Layout, recomputing: bool) -> tuple[str, ...]:
    software, some = software_of(job, layout), recomputed_layers(job, layout)
    layers = f"{some} of the layers" if some else "each layer"
    kernel = software.attention_kernel or "sdpa"
    return present(
        [
            recomputing and f"Put torch.utils.checkpoint around {layers}.",
            layout.activation_offload
            and "Keep the layers' saved activations on the host, with "
            "torch.autograd.graph.save_on_cpu.",
            software.fused_loss in _LOSSES
            and f"The plan counts on {_LOSSES[software.fused_loss or '']}.",
            kernel != "sdpa" and f"The plan counts on FlashAttention {kernel.removeprefix('fa')}.",
        ]
    )
