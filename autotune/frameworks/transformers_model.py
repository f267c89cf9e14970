"""How a plan loads transformers' own model code, under the Trainer, accelerate or DeepSpeed.

What no config file can say of the model becomes a note for the user's script.
Checked against transformers 5.27.1, accelerate 1.16.0, DeepSpeed 0.20.3 and Liger Kernel 0.8.7.
"""

from typing import Any

from autotune.frameworks.export import json_text, present
from autotune.frameworks.profile import uses_transformers_code
from autotune.frameworks.software import recomputed_layers, software_of
from autotune.specs.inputs.files import package_data
from autotune.specs.inputs.values import given
from autotune.specs.models.hugging_face import native_type
from autotune.specs.settings.training import Job, Layout

LORA_FILE = "lora_config.json"
QUANTIZATION_FILE = "quantization_config.json"
DTYPES = {"fp16": "float16", "fp32": "float32"} | dict.fromkeys(("bf16", "fp8", "fp4"), "bfloat16")

_IMPLEMENTATIONS = {"sdpa": "sdpa"} | {f"fa{n}": f"flash_attention_{n}" for n in (2, 3, 4)}
_LOSSES = {
    "cross_entropy": "a fused cross-entropy, with no fp32 copy of the logits",
    "linear_cross_entropy": "a chunked or fused loss, which never holds the logits whole",
}


def _names(qkv: str, o: str, up: str, down: str, gate: str = "") -> dict[str, str]:
    return {"q": qkv, "k": qkv, "v": qkv, "o": o, "gate": gate or up, "up": up, "down": down}


_LLAMA = {target: f"{target}_proj" for target in ("q", "k", "v", "o", "gate", "up", "down")}
_NEOX = _names("query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h")
_GPT2 = _names("c_attn", "attn.c_proj", "c_fc", "mlp.c_proj")
_T5 = {"q": "q", "k": "k", "v": "v", "o": "o", "gate": "wi_0", "up": "wi_1", "down": "wo"}
_BERT = {"q": "query", "k": "key", "v": "value", "o": "attention.output.dense"}
_BERT |= {"up": "intermediate.dense", "down": "output.dense"}
_LATENT = {"q_down": "q_a_proj", "q": "q_b_proj", "kv_down": "kv_a_proj_with_mqa"}
_LATENT |= {"kv_up": "kv_b_proj"}
_TOWERS = ".*(vision|visual|audio|multi_modal).*"  # as transformers names them
# Where an architecture fuses projections, one adapter serves all of them.
_MODULES = {
    "bloom": _NEOX,
    "falcon": _NEOX,
    "gpt_neox": _NEOX,
    "gpt2": _GPT2,
    "gpt_bigcode": _GPT2,
    "gptj": _LLAMA | {"o": "out_proj", "up": "fc_in", "down": "fc_out"},
    "phi": _LLAMA | {"o": "dense", "up": "fc1", "down": "fc2"},
    "starcoder2": _LLAMA | {"up": "c_fc", "down": "c_proj"},
    "opt": _LLAMA | {"o": "out_proj", "up": "fc1", "down": "fc2"},
    "t5": _T5,
    "mt5": _T5,
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), _BERT),
    "phi3": _names("qkv_proj", "o_proj", "gate_up_proj", "down_proj"),
}
_EXPERTS = {"gate": "gate_up_proj", "up": "gate_up_proj", "down": "down_proj"}


def architecture(job: Job) -> str:
    """The model's type in transformers or, for a preset or a bare shape, the nearest one."""
    shape = job.shape
    if job.model.model_type:
        return native_type(job.model.hf_config or {"model_type": job.model.model_type})
    if not shape.gated:
        return "gpt2"
    if shape.is_moe:
        return "qwen3_moe" if shape.qk_norm else "mixtral"
    return "qwen3" if shape.qk_norm else "qwen2" if shape.bias == "qkv" else "llama"


def task_type(job: Job) -> str | None:
    """peft's name for what the model does. It has none for an encoder's masked tokens."""
    model = job.architecture
    if not model.generates:
        return None
    return "SEQ_2_SEQ_LM" if model.blocks[0].encodes else "CAUSAL_LM"


def lora_settings(job: Job) -> dict[str, Any]:
    """The arguments of peft.LoraConfig."""
    linears = [each for block in job.architecture.kinds for each in block.linears]
    chosen = [each for each in linears if each.name in job.lora_targets]
    names = _MODULES.get(architecture(job), _LLAMA)
    if any(each.name == "q_down" for each in linears):
        names = names | _LATENT
    if architecture(job) in ("t5", "mt5") and all(each.name != "gate" for each in linears):
        names = names | {"up": "wi"}
    modules = {names.get(each.name) for each in chosen if each.experts == 1}
    settings: dict[str, Any] = {
        "task_type": task_type(job),
        "r": job.lora_rank,
        "lora_alpha": 2 * job.lora_rank,
        "target_modules": sorted(filter(None, modules)),
    }
    # Where we do not know the modules' names, peft finds the linear layers itself.
    every = all(each.name in (*job.lora_targets, "router") for each in linears)
    if None in modules or (every and job.model.reading):
        settings["target_modules"] = "all-linear"
    if job.architecture.tower_parameters:
        settings["exclude_modules"] = _TOWERS
    # transformers stacks a layer's experts in plain parameters.
    if stacked := {_EXPERTS.get(each.name) for each in chosen if each.experts > 1} - {None}:
        gated = any(each.name == "gate" and each.experts > 1 for each in linears)
        found = (f"experts.{name}" for name in stacked)
        settings["target_parameters"] = sorted(
            n if gated else n.replace("gate_", "") for n in found
        )
    if architecture(job) == "gpt2":
        settings["fan_in_fan_out"] = True
    return settings


def quantization_settings(job: Job) -> dict[str, Any]:
    """The arguments of transformers.BitsAndBytesConfig."""
    if job.weight_bits == 8:
        return {"load_in_8bit": True}
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": DTYPES[job.precision],
        # FSDP and ZeRO-3 shard only tensors of the model's own floating type.
        "bnb_4bit_quant_storage": DTYPES[job.precision],
    }


def adapter_files(job: Job) -> dict[str, str]:
    files = {}
    if job.lora_rank:
        files[LORA_FILE] = json_text(lora_settings(job))
    if job.weight_bits < 16:
        files[QUANTIZATION_FILE] = json_text(quantization_settings(job))
    return files


def is_used(job: Job, layout: Layout) -> bool:
    return uses_transformers_code(job, layout.framework, layout.implementation)


def architectures(key: str) -> list[str]:
    """Returns one of the lists in transformers_model.yaml."""
    return package_data("frameworks", "transformers_model.yaml")[key]


def attention_implementation(job: Job, layout: Layout) -> str:
    """The `attn_implementation` to load the model with."""
    kernel = software_of(job, layout).attention_kernel
    if job.attention == "eager" or architecture(job) in architectures("eager_only"):
        return "eager"
    return _IMPLEMENTATIONS[kernel or "sdpa"]


def weight_dtype(job: Job, layout: Layout) -> str:
    """To load the model in. DeepSpeed keeps its own fp32 copy, and frozen weights need none."""
    narrow = job.weight_bits < 32 if job.frozen else job.optimizer == "adamw-bf16"
    return DTYPES[job.precision] if narrow or layout.framework == "deepspeed" else "float32"


def liger_kernels(job: Job, layout: Layout) -> dict[str, bool] | None:
    """Liger's arguments, where it gives the loss. Its other kernels stay on, as by default."""
    loss = software_of(job, layout).fused_loss
    if loss in ("none", "chunked"):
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


def newer_features(job: Job, layout: Layout) -> dict[str, str]:
    """Returns what a plan uses that transformers 5.6 lacks, and the first release that has each."""
    is_t5 = architecture(job) in ("t5", "mt5")
    features = [
        (is_t5 and job.attention == "flash", "sdpa attention in T5", "5.15"),
        (recomputed_layers(job, layout), "recompute_layers", "5.16"),
        (layout.activation_offload, "activation_offload", "5.17"),
    ]
    return {feature: release for used, feature, release in features if used}


def release_notes(job: Job, layout: Layout) -> tuple[str, ...]:
    needs = newer_features(job, layout).items()
    return tuple(
        f"With {what}, it needs transformers {release} or later." for what, release in needs
    )


def task_arguments(job: Job, layout: Layout) -> dict[str, Any]:
    """Returns what TRL 1.21's DPOConfig or GRPOConfig takes beyond `TrainingArguments`."""
    if job.task == "lm":
        return {}
    arguments: dict[str, Any] = {"pad_to_multiple_of": job.pad_to_multiple_of}
    if job.task == "dpo":
        arguments["max_length"] = job.seq_len
        arguments["precompute_ref_log_probs"] = job.reference == "precomputed" or None
        return given(arguments)
    arguments |= {
        "num_generations": job.num_generations,
        "num_iterations": job.num_iterations,
        "max_completion_length": job.max_completion_length,
        # steps_per_generation counts micro-batches, so their size would change the algorithm.
        "generation_batch_size": job.generated,
        "use_vllm": job.generation != "transformers",
        "vllm_mode": None if job.generation == "transformers" else job.generation,
    }
    if job.generation == "colocate":
        arguments |= {
            "vllm_gpu_memory_utilization": layout.gpu_memory_utilization,
            "vllm_tensor_parallel_size": layout.vllm_tp,
            "vllm_enable_sleep_mode": layout.vllm_sleep,
            "vllm_max_model_length": job.seq_len,  # or its cache must hold the model's own limit
        }
    return given(arguments)


def task_notes(job: Job) -> tuple[str, ...]:
    """Returns what the plan assumes of DPO or GRPO, and no argument says."""
    notes = [
        job.task == "grpo"
        and f"Keep prompts to {job.seq_len - (job.max_completion_length or 0)} tokens: TRL does "
        "not cut them. The plan has no room for a reward model.",
        job.task == "grpo"
        and (
            "Leave beta at 0."
            if job.reference == "none"
            else "Set beta above 0, for the reference."
        ),
        job.reference == "copy" and job.lora_rank and "Pass the trainer a ref_model.",
        job.generation in ("colocate", "server") and "Generation needs the package vllm.",
        job.generation == "server" and "Start vLLM's server on other GPUs first.",
    ]
    return present(notes)


def script_notes(job: Job, *, groups: bool = False) -> tuple[str, ...]:
    """Returns what a script has to do itself. `groups` is whether an argument groups samples."""
    notes = [
        job.joins_samples
        and f"Join the samples into {'full rows' if job.packing else 'one row'}, with "
        "position_ids that start afresh in each, and no attention mask.",
        job.group_by_length and not groups and "Put samples of like length into a micro-batch.",
        job.trained_parts is not None
        and f"Train only these parts of the model: {', '.join(job.trained_parts)}.",
        job.transformers_release < 5
        and "The plan is for transformers 4, but these files are for 5.",
    ]
    return (*present(notes), *task_notes(job))


def upcasts_for_kbit(job: Job, layout: Layout) -> bool:
    """Whether the recipe has peft's `prepare_model_for_kbit_training`.

    Sharding needs weights of one type, and with a fused loss the fp32 tables would be wasted.
    """
    sharded = layout.zero == 3 or (layout.zero > 0 and layout.framework == "torch")
    return job.weight_bits < 16 and not sharded and software_of(job, layout).fused_loss == "none"


def checkpoint_warnings(job: Job) -> tuple[str, ...]:
    return present([_quantised_checkpoint(job), _unquantised_experts(job)])


def _unquantised_experts(job: Job) -> str | None:
    """A warning, where the plan counts on quantised experts."""
    if job.weight_bits >= 16 or job.architecture.experts == 1 or job.model.source != "shape":
        return None
    return (
        "transformers 5 keeps experts in stacked parameters, which bitsandbytes leaves in 16 bits. "
        "Quantised experts need transformers 4, or a trainer that quantises them itself."
    )


def _quantised_checkpoint(job: Job) -> str | None:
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


def model_notes(job: Job, layout: Layout, *, recomputes: bool = False) -> tuple[str, ...]:
    """For a loop of the user's own. `recomputes` is whether the target turns that on itself."""
    recomputing = layout.recompute == "full" and layout.pp == 1 and not recomputes
    if not is_used(job, layout):
        return (*_native_notes(job, layout, recomputing), *adapter_notes(job, layout))
    liger = liger_kernels(job, layout)
    partly = checkpointing(job, layout)
    arguments = ", ".join(f"{name}={value}" for name, value in partly.items())
    notes = [
        f"Load the model with {loading_arguments(job, layout)}.",
        recomputing and f"Call model.gradient_checkpointing_enable({arguments}).",
        liger is not None
        and f"Call transformers.integrations.liger.apply_liger_kernel(model, {liger}), which "
        "needs the package liger-kernel.",
        *release_notes(job, layout),
    ]
    return (*present(notes), *adapter_notes(job, layout))


def loading_arguments(job: Job, layout: Layout) -> str:
    dtype = weight_dtype(job, layout)
    attention = attention_implementation(job, layout)
    return f'dtype="{dtype}" and attn_implementation="{attention}"'


def adapter_notes(job: Job, layout: Layout) -> tuple[str, ...]:
    preparing = "peft's prepare_model_for_kbit_training"
    return present(
        [
            *checkpoint_warnings(job),
            job.weight_bits < 16
            and f"{QUANTIZATION_FILE} holds the arguments of BitsAndBytesConfig: pass it to "
            "from_pretrained as quantization_config.",
            job.weight_bits < 16
            and (
                f"Then call {preparing}(model, use_gradient_checkpointing=False)."
                if upcasts_for_kbit(job, layout)
                else f"Do not call {preparing}: the plan has no room for its fp32 copies."
            ),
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
