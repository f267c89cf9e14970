"""LoRA and QLoRA settings, as peft and transformers take them."""

from typing import Any

from autotune.frameworks.export import json_text
from autotune.specs.models.hugging_face import native_type
from autotune.specs.settings.training import Job

LORA_FILE = "lora_config.json"
QUANTIZATION_FILE = "quantization_config.json"
DTYPES = {"fp16": "float16", "fp32": "float32"} | dict.fromkeys(("bf16", "fp8", "fp4"), "bfloat16")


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
