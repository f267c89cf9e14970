"""Axolotl's YAML. Source: Axolotl 0.19.0, utils/schemas and utils/config/__init__.py."""

from autotune.frameworks.accelerate import reader as accelerate
from autotune.frameworks.deepspeed import reader as deepspeed
from autotune.frameworks.torch import fsdp
from autotune.frameworks.transformers import peft
from autotune.frameworks.transformers import reader as trainer
from autotune.frameworks.user_files.keys import (
    Config,
    Found,
    Key,
    Link,
    Raws,
    Tool,
    count,
    flag,
    is_on,
    switch,
    text,
    truth,
    word,
)
from autotune.frameworks.user_files.sections import Raw, Value


def _uses_lora(raws: Raws) -> bool:
    return word(raws.get("adapter", "")) in ("lora", "qlora")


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
    if "replica_batch" in found and "micro_batch" in found:
        found["accumulation"] = max(1, found["replica_batch"] // found["micro_batch"])
    return accelerate.settle_mesh(found)


def _limits(found: Found) -> Config:
    """FSDP is on as long as its block is there, and the user's block is not ours to remove."""
    return (
        {"zero": [2, 3]}
        if found["framework"] == "torch" and found.get("zero")
        else trainer.limits(found)
    )


TOOL = Tool(
    title="Axolotl",
    marks="base_model|sequence_len|sample_packing|dataset_prepared_path|num_epochs|val_set_size"
    "|lora_target_linear",
    defaults=trainer.DEFAULTS | {"micro_batch": 1, "seq_len": 512},
    keys=(
        text("base_model", "model"),
        count("sequence_len", "seq_len"),
        count("micro_batch_size", "micro_batch"),
        count("gradient_accumulation_steps", "accumulation", usual=1),
        count("batch_size", "replica_batch", adds=False, serves="global_batch gpus"),
        switch("float32", "precision", "fp32"),
        switch("fp16 float16", "precision", "fp16"),
        switch("bf16 bfloat16", "precision", "bf16"),
        switch("fp8", "precision", "fp8"),
        *trainer.optimizer("optimizer"),
        count("lora_r", "lora_rank", when=_uses_lora),
        peft.targets("lora_target_modules", when=_uses_lora),
        peft.targets("lora_target_parameters", "expert_targets", when=_uses_lora),
        switch("lora_target_linear", "lora_targets", ("all",), when=_uses_lora),
        *peft.quantised(when=_uses_lora),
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
    unmodelled=rf"{trainer.UNMODELLED}|rl|reward_model|process_reward_model|unfrozen_parameters"
    r"|lora_\w+_kernel|tiled_mlp|layer_offloading|chunked_cross_entropy|deepcompile|gptq|relora"
    r"|peft_use_dora|qat\.weight_dtype|quantize_moe_experts|(xformers|flex|sage)_attention"
    r"|selective_checkpointing.*|use_kernels|experts_implementation|kd_trainer"
    r"|expert_parallel_size",
    limits=_limits,
    settle=_settle,
    view=lambda c: {**accelerate.mesh(c), "replica_batch": c["global_batch"] // c["dp"]},
    cautions=trainer.cautions,
)
