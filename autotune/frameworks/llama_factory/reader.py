"""LLaMA-Factory's YAML and flags. Source: LLaMA-Factory 0.9.5, hparams."""

from autotune.errors import InvalidInput
from autotune.frameworks.transformers import peft
from autotune.frameworks.transformers import reader as trainer
from autotune.frameworks.user_files.keys import (
    Found,
    Key,
    Raws,
    Tool,
    choice,
    count,
    switch,
    text,
    truth,
    word,
)

_KERNELS = {"sdpa": "sdpa", "fa2": "fa2", "fa3": "fa3", "disabled": None}


def _uses_lora(raws: Raws) -> bool:
    return word(raws.get("finetuning_type", "lora")) == "lora"


def _settle(found: Found) -> list[str]:
    if found.get("other_trainer"):
        raise InvalidInput(
            "LLaMA-Factory's v1 and Megatron trainers take other keys, which are not read. Give "
            "the job as flags, and the layout as in --baseline tp=2,pp=2."
        )
    if found.get("finetuning_type", "lora") == "lora":
        found.setdefault("lora_rank", 8)
    if found.get("stage", "sft") in ("sft", "pt"):
        return []
    return [f"The stage {found['stage']} needs more memory and time than is planned for."]


TOOL = Tool(
    title="LLaMA-Factory",
    marks="finetuning_type|cutoff_len|lora_target|plot_loss|quantization_bit|dataset_dir",
    defaults=trainer.DEFAULTS
    | {"micro_batch": 8, "seq_len": 2048, "precision": "fp32", "recompute": "full"},
    keys=(
        text("model_name_or_path", "model"),
        Key("model_class dist_config.name tensor_model_parallel_size", "other_trainer", word),
        choice("stage", "stage", {each: each for each in ("pt", "sft", "rm", "ppo", "dpo", "kto")}),
        choice(
            "finetuning_type", "finetuning_type", {"lora": "lora", "full": "full"}, otherwise="full"
        ),
        count("cutoff_len", "seq_len"),
        *trainer.SHARED_KEYS,
        switch("pure_bf16", "precision", "bf16"),
        switch("pure_bf16", "optimizer", "adamw-bf16"),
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
    unmodelled=rf"{trainer.UNMODELLED}|use_(galore|apollo|badam|adam_mini|unsloth|llama_pro|mca|kt)"
    r"|shift_attn|mixture_of_depths|upcast_\w+|additional_target|(image|video)_max_pixels"
    r"|use_hyper_parallel|use_v1_kernels",
    limits=trainer.limits,
    settle=_settle,
    cautions=trainer.cautions,
)
