"""Axolotl's YAML. Source: Axolotl 0.19.0, utils/schemas and utils/config/__init__.py."""

from autotune.frameworks.deepspeed import reader as deepspeed
from autotune.frameworks.torch import fsdp
from autotune.frameworks.transformers import peft
from autotune.frameworks.transformers import reader as trainer
from autotune.frameworks.trl import reader as trl
from autotune.frameworks.user_files.keys import (
    AUTO,
    Config,
    Found,
    Key,
    Link,
    Raws,
    Tool,
    companion,
    count,
    flag,
    is_on,
    positive,
    switch,
    text,
    truth,
    unplanned,
    word,
)
from autotune.frameworks.user_files.sections import Raw, Value

_TASKS = {"lm": "lm", "dpo": "dpo", "ipo": "dpo", "grpo": "grpo"}


def _uses_lora(raws: Raws) -> bool:
    return word(raws.get("adapter", "")).lower() in ("lora", "qlora")


def _uses_fsdp(raws: Raws) -> bool:
    return is_on(raws, "fsdp") or any(key.startswith("fsdp_config.") for key in raws)


def _recompute(raw: Raw) -> str:
    return "full" if word(raw).startswith("offload") or truth(raw) else "none"


def _activation_offloading(config: Config, raws: Raws) -> Value:
    """It works only with recomputation. Its value may name a way to offload, which then stays."""
    if not config.get("activation_offload") or config["recompute"] == "none":
        return False
    return raws["activation_offloading"] if is_on(raws, "activation_offloading") else True


def _settle(found: Found) -> list[str]:
    objective, adapter = found.get("rl", "lm").lower(), found.get("adapter", "lora").lower()
    if objective not in _TASKS:
        raise unplanned(f"Axolotl's {objective}")
    if adapter not in ("lora", "qlora"):
        raise unplanned(f"Axolotl's adapter {adapter}")
    found |= {"task": _TASKS[objective], "prompt_length": found.get("seq_len")}
    if found["task"] == "grpo":
        found["fused_loss"] = "chunked"
    if found.get("pads_to_limit", found.get("packing")) and found["task"] == "lm":
        found["pad_to_multiple_of"] = found.get("seq_len")
    trl.settle_task(found, vllm_share=0.9)
    # It trains the 16-bit weights that it loads. Only DeepSpeed and FSDP1 keep a wider copy.
    is_wide = found["framework"] != "torch" or (
        found.get("zero") and found.get("fsdp_version") != 2
    )
    if not is_wide and trainer.narrows_adam(found):
        found["optimizer"] = "adamw-bf16"
    fsdp.settle_mesh(found)
    if found.get("cp", 1) > 1 and found["framework"] == "torch":
        found.pop("attention_kernel", None)
        return ["Its ring attention, on FlashAttention 2, is planned as PyTorch's."]
    return []


def _limits(found: Found) -> Config:
    """FSDP is on as long as its block is there, and the user's block is not ours to remove."""
    return (
        {"zero": [2, 3]}
        if found["framework"] == "torch" and found.get("zero")
        else trainer.limits(found)
    )


TOOL = Tool(
    title="Axolotl",
    defaults=trainer.DEFAULTS | {"micro_batch": 1, "seq_len": 512, "precision": "bf16"},
    keys=(
        text("base_model", "model"),
        count("sequence_len", "seq_len"),
        count("micro_batch_size", "micro_batch"),
        count("gradient_accumulation_steps", "accumulation", usual=1),
        # It has no effect, since the accumulation defaults to 1, and is refused beside that key.
        companion("batch_size", "accumulation", lambda config: config["accumulation"] == 1),
        text("rl", "rl"),
        text("adapter", "adapter"),
        *trl.grpo_keys("trl.", "vllm."),
        switch("rl_adapter_ref_model", "reference", "copy"),
        switch("precompute_ref_log_probs", "reference", "precomputed"),
        switch("dpo_use_liger_kernel", "fused_loss", "linear_cross_entropy", adds=False),
        Key("sample_packing", "packing", truth),
        Key("batch_flattening", "padding_free", truth),
        Key("group_by_length", "group_by_length", truth),
        Key("pad_to_sequence_len", "pads_to_limit", truth),
        trainer.SYNC_EACH_BATCH,
        switch("float32", "precision", "fp32"),
        switch("fp16 float16", "precision", "fp16"),
        switch(
            "bf16",
            "precision",
            "bf16",
            otherwise="fp32",
            when=lambda raws: raws.get("bf16") != AUTO,
        ),
        switch("bfloat16", "precision", "bf16"),
        switch("fp8", "precision", "fp8"),
        *trainer.optimizer("optimizer"),
        count("lora_r", "lora_rank", when=_uses_lora),
        peft.targets("lora_target_modules", when=_uses_lora),
        peft.targets("lora_target_parameters", "expert_targets", when=_uses_lora),
        switch("lora_target_linear", "lora_targets", ("all",), when=_uses_lora),
        *peft.quantised(when=_uses_lora),
        switch("gptq", "weight_bits", 4, when=_uses_lora),
        Key("fsdp_version fsdp_config.fsdp_version", "fsdp_version", positive),
        switch("sdp_attention", "attention_kernel", "sdpa", adds=False),
        switch("flash_attention", "attention_kernel", "fa2", adds=False),
        switch("eager_attention", "attention", "eager"),
        *trainer.attention("attn_implementation"),
        switch("liger_cross_entropy", "fused_loss", "cross_entropy", adds=False),
        switch("flash_attn_cross_entropy", "fused_loss", "cross_entropy", adds=False),
        Key(
            "plugins",
            "fused_loss",
            lambda raw: "linear_cross_entropy" if "CutCrossEntropy" in word(raw) else None,
        ),
        switch(
            "liger_fused_linear_cross_entropy", "fused_loss", "linear_cross_entropy", adds=False
        ),
        switch("cut_cross_entropy", "fused_loss", "linear_cross_entropy", adds=False),
        flag("torch_compile", "compile"),
        Key(
            "activation_offloading",
            "activation_offload",
            lambda raw: is_on({"it": raw}, "it"),
            _activation_offloading,
            adds=False,
            serves="recompute",
        ),
        Key(
            "gradient_checkpointing",
            "recompute",
            lambda raw: "full" if _recompute(raw) == "full" else None,
            lambda config, _: config["recompute"] == "full",
            usual=False,
        ),
        Key("fsdp_version fsdp_config.fsdp_version", "zero", lambda raw: 3, when=_uses_fsdp),
        Key("fsdp_config.auto_wrap_policy fsdp_config.offload_params", "zero", lambda raw: 3),
        *(
            Key(k.names, k.setting, k.read, k.write, adds=False, serves=k.serves)
            for k in trainer.FSDP_KEYS
        ),
        fsdp.starter("fsdp_version", 2),
        fsdp.starter("fsdp_config.auto_wrap_policy", "TRANSFORMER_BASED_WRAP"),
        *fsdp.keys(_uses_fsdp, prefixed=False, offload="offload_params"),
        count("dp_replicate_size", "mesh_replicas", adds=False, serves="gpus tp cp"),
        count("dp_shard_size", "mesh_shards", adds=False, serves="gpus tp cp"),
        count("tensor_parallel_size", "tp", usual=1),
        count("context_parallel_size sequence_parallel_degree", "cp", usual=1),
    ),
    links=(Link("deepspeed", deepspeed.TOOL),),
    unmodelled=rf"{trainer.UNMODELLED}|unfrozen_parameters"
    r"|lora_\w+_kernel|tiled_mlp|layer_offloading|chunked_cross_entropy|deepcompile|relora"
    r"|peft_use_dora|qat\.weight_dtype|quantize_moe_experts|(xformers|flex|sage)_attention"
    r"|selective_checkpointing.*|use_kernels|experts_implementation",
    unplanned=r"(process_)?reward_model|kd_trainer|lisa_n_layers|expert_parallel_size|diffusion\..*"
    r"|hatchery\..*",
    limits=_limits,
    settle=_settle,
    view=fsdp.mesh,
    needs=trainer.needs,
)
