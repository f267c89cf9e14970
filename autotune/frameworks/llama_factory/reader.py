"""LLaMA-Factory's YAML and flags. Source: LLaMA-Factory 0.9.5, hparams."""

from autotune.errors import InvalidInput
from autotune.frameworks.torch import fsdp
from autotune.frameworks.transformers import peft
from autotune.frameworks.transformers import reader as trainer
from autotune.frameworks.trl import reader as trl
from autotune.frameworks.user_files.keys import (
    Config,
    Found,
    Key,
    Raws,
    Tool,
    choice,
    count,
    positive,
    switch,
    text,
    truth,
    unplanned,
    word,
)

_KERNELS = {"sdpa": "sdpa", "fa2": "fa2", "fa3": "fa3", "disabled": None}


def _uses_lora(raws: Raws) -> bool:
    return word(raws.get("finetuning_type", "lora")).lower() == "lora"


def _settle(found: Found) -> list[str]:
    if found.get("other_trainer"):
        raise InvalidInput(
            "LLaMA-Factory's v1 and Megatron trainers take other keys, which are not read. Give "
            "the job as flags, and the layout as in --baseline tp=2,pp=2."
        )
    stage, tuning = found.get("stage", "sft").lower(), found.get("finetuning_type", "lora").lower()
    if stage not in ("pt", "sft", "dpo"):
        raise unplanned(f"LLaMA-Factory's stage {stage}")
    if tuning not in ("lora", "full"):
        raise unplanned(f"LLaMA-Factory's finetuning_type {tuning}")
    if tuning == "lora":
        found.setdefault("lora_rank", 8)
    found["task"] = "dpo" if stage == "dpo" else "lm"
    found.setdefault("packing", stage == "pt")
    trl.settle_task(found)
    # DeepSpeed keeps a float32 copy of any weights.
    if found.get("pure_bf16") and found["framework"] == "torch" and trainer.narrows_adam(found):
        found["optimizer"] = "adamw-bf16"
    if tuning == "lora":  # under FSDP2, the accelerate that it pins widens frozen weights too
        found["fsdp_would_widen"] = True
        if found.get("zero") and found.get("fsdp_version") == 2:
            found.setdefault("weight_bits", 32)
    return []


def _limits(found: Found) -> Config:
    if found["framework"] == "deepspeed" and found.get("refuses_zero_3"):
        return {"zero": [0, 1, 2]}
    return trainer.limits(found)


TOOL = Tool(
    title="LLaMA-Factory",
    defaults=trainer.DEFAULTS
    | {"micro_batch": 8, "seq_len": 2048, "precision": "fp32", "recompute": "full"},
    keys=(
        text("model_name_or_path", "model"),
        Key("model_class dist_config.name tensor_model_parallel_size", "other_trainer", word),
        text("stage", "stage"),
        text("finetuning_type", "finetuning_type"),
        Key("ref_model", "reference", lambda raw: "copy"),
        Key("pref_loss", "reference", lambda raw: "none" if raw in ("orpo", "simpo") else None),
        count("cutoff_len", "seq_len"),
        *trainer.SHARED_KEYS,
        switch("pure_bf16", "precision", "bf16"),
        switch("pure_bf16", "pure_bf16"),
        *(
            switch(name, "refuses_zero_3")
            for name in (
                "pure_bf16",
                "use_unsloth",
                "use_kt",
                "pissa_init",
                "predict_with_generate",
            )
        ),
        switch("neat_packing", "packing"),
        Key("fsdp_config.version fsdp_config.fsdp_version", "fsdp_version", positive),
        fsdp.starter("fsdp_config.version", 2),  # the transformers that it pins starts FSDP1
        switch("use_muon", "optimizer", "muon"),
        switch("fp8", "precision", "fp8"),
        count("lora_rank", "lora_rank", when=_uses_lora),
        peft.targets("lora_target", when=_uses_lora),
        choice("quantization_bit", "weight_bits", {"4": 4, "8": 8}, when=_uses_lora),
        choice("flash_attn", "attention_kernel", _KERNELS),
        Key("flash_attn", "attention", lambda raw: "eager" if raw == "disabled" else None),
        switch("enable_liger_kernel", "fused_loss", "linear_cross_entropy"),
        switch("use_unsloth_gc", "activation_offload"),
        # It recomputes unless told not to, whatever the Trainer's own argument says.
        Key(
            "disable_gradient_checkpointing",
            "recompute",
            lambda raw: "none" if truth(raw) else None,
            lambda config, _: config["recompute"] == "none",
            usual=False,
        ),
        switch("gradient_checkpointing activation_checkpointing", "recompute", "full", adds=False),
    ),
    links=trainer.LINKS,
    unmodelled=rf"{trainer.UNMODELLED}|use_(adam_mini|unsloth)"
    r"|shift_attn|mixture_of_depths|upcast_\w+|additional_target|(image|video)_max_pixels"
    r"|use_v1_kernels",
    unplanned="use_(galore|apollo|badam|llama_pro|mca|kt|hyper_parallel)|export_dir|infer_backend",
    limits=_limits,
    settle=_settle,
    needs=trainer.needs,
)
