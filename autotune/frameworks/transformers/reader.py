"""`TrainingArguments`, as flags, JSON or YAML, with the arguments that scripts usually add to them.

Sources: transformers 5.27.1, training_args.py and the example scripts.
"""

import re
from dataclasses import replace

from autotune.frameworks.deepspeed import reader as deepspeed
from autotune.frameworks.torch import fsdp
from autotune.frameworks.transformers import peft
from autotune.frameworks.user_files.keys import (
    Config,
    Found,
    Key,
    Link,
    Raws,
    Tool,
    choice,
    count,
    flag,
    is_on,
    positive,
    switch,
    text,
    truth,
    word,
    words,
)
from autotune.frameworks.user_files.sections import Raw, Value

_ADAMW = ("torch_fused", "torch", "hf", "apex_fused", "torch_xla", "torch_npu_fused")
_ADAMW_8BIT = (
    "adamw_bnb_8bit",
    "adamw_8bit",
    "adamw_torch_8bit",
    "paged_adamw_8bit",
    "ao_adamw_8bit",
)
_OF_BITSANDBYTES = ("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit")
OPTIMIZERS = {
    **{f"adamw_{each}": "adamw" for each in _ADAMW},
    **dict.fromkeys(_ADAMW_8BIT, "adamw-8bit"),
    "paged_adamw_32bit": "adamw",
    "adafactor": "adafactor",
    "muon": "muon",
}
_KERNELS = {"sdpa": "sdpa", **{f"flash_attention_{n}": f"fa{n}" for n in (2, 3, 4)}, "eager": None}
_KERNELS |= {f"kernels-community/flash-attn{n}": f"fa{n or 2}" for n in ("", 2, 3, 4)}
_KERNELS |= {"kernels-community/vllm-flash-attn3": "fa3", "flash": "fa2", "flash_attn": "fa2"}
DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
DTYPES |= {name: name for name in DTYPES.values()}
_USUAL_RANK = 16
_LORA_SWITCHES = "use_peft use_lora lora_enable use_peft_lora use_qlora qlora q_lora"
_TUNING_METHOD = "train_mode training_mode tuning_strategy peft_type peft_method finetune_type"
_USES_LORA = {"lora": True, "qlora": True, "full": False, "none": False}
_CHECKPOINTING = "gradient_checkpointing_kwargs."
DEFAULTS = {"framework": "torch", "zero": 0, "recompute": "none", "implementation": "transformers"}
DEFAULTS |= {"fused_loss": "none", "accumulation": 1}


def attention(names: str) -> tuple[Key, ...]:
    return (
        choice(names, "attention_kernel", _KERNELS),
        Key(names, "attention", lambda raw: "eager" if word(raw) == "eager" else None),
    )


def optimizer(name: str) -> tuple[Key, ...]:
    return (
        choice(name, "optimizer", OPTIMIZERS),
        Key(name, "bitsandbytes", lambda raw: raw in _OF_BITSANDBYTES),
    )


def limits(found: Found) -> Config:
    """Keeps a run from a sharding that would need other weights or another optimizer.

    bitsandbytes cannot update FSDP2's shards, and accelerate widens 16-bit weights to shard them.
    Quantised weights are sharded only if the code that loads them sets a storage type.
    """
    is_packed = found.get("weight_bits") == 8 or found.get("lacks_quant_storage")
    if found.get("framework") == "deepspeed":
        return {"zero": [0, 1, 2]} if is_packed and found.get("zero") != 3 else {}
    is_tied = is_packed or found.get("bitsandbytes") or found.get("fsdp_would_widen")
    return {"zero": [0]} if is_tied and not found.get("zero") else {}


def _uses_fsdp(raws: Raws) -> bool:
    return is_on(raws, "fsdp")


def _fsdp_zero(raw: Raw) -> int | None:
    stages = [fsdp.STRATEGIES[each] for each in words(raw) if each in fsdp.STRATEGIES]
    return stages[0] if stages else 3 if _uses_fsdp({"fsdp": raw}) else None


def _fsdp_options(config: Config, raws: Raws) -> Value:
    """Writes the options as words, which every release takes, unless `fsdp_config` holds them."""
    old = raws.get("fsdp", "auto_wrap")
    if config["framework"] != "torch" or not config["zero"]:
        return None if _uses_fsdp(raws) else raws.get("fsdp")
    if word(old).lower() == "true" and any(key.startswith("fsdp_config") for key in raws):
        return True
    options = [fsdp.strategy(config["zero"], hybrid="hybrid" in word(old)), "auto_wrap"]
    options += ["offload"] * (config["offload"] != "none")
    return options if isinstance(old, list) else " ".join(options)


FSDP_KEYS = (
    Key("fsdp", "zero", _fsdp_zero, _fsdp_options, serves="offload"),
    Key("fsdp", "offload", lambda raw: "full" if "offload" in words(raw) else None),
    Key("fsdp", "shards_by_node", lambda raw: "hybrid" in word(raw) or None),
)
# While FSDP accumulates, each rank keeps whole gradients unless this is on.
SYNC_EACH_BATCH = switch(
    "accelerator_config.gradient_accumulation_kwargs.sync_each_batch", "syncs_each_batch"
)
ACCELERATOR_CONFIG = Link("accelerator_config", prefix="accelerator_config.")
LENGTH_KEYS = (
    Key("packing", "packing", truth),
    Key("padding_free", "padding_free", truth),
    Key("group_by_length", "group_by_length", truth),
    Key("train_sampling_strategy", "group_by_length", lambda raw: raw == "group_by_length"),
    Key("pad_to_multiple_of", "pad_to_multiple_of", positive),
)
# Those that LLaMA-Factory, whose arguments extend the Trainer's, has too.
SHARED_KEYS = (
    count("per_device_train_batch_size per_gpu_train_batch_size", "micro_batch"),
    count("gradient_accumulation_steps", "accumulation", usual=1),
    switch("fp16", "precision", "fp16"),
    switch("bf16", "precision", "bf16", otherwise="fp32"),
    *optimizer("optim"),
    *LENGTH_KEYS,
    Key("freeze_llm freeze_language_model tune_mm_mlp_adapter", "freezes_language_model", truth),
    Key("tune_llm tune_mm_llm", "freezes_language_model", lambda raw: not truth(raw)),
    Key("mm_tunable_parts", "freezes_language_model", lambda raw: "language" not in word(raw)),
    SYNC_EACH_BATCH,
    flag("torch_compile", "compile"),
    switch("use_cpu no_cuda", "device", "cpu"),
    *FSDP_KEYS,
    *fsdp.keys(_uses_fsdp, prefixed=False, offload="cpu_offload"),
)
LINKS = (
    Link("deepspeed", deepspeed.TOOL),
    Link("fsdp_config", prefix="fsdp_config."),
    ACCELERATOR_CONFIG,
)
UNMODELLED = (
    rf"{fsdp.UNMODELLED}|auto_find_batch_size|ddp_(bucket_cap_mb|find_unused_parameters)"
    r"|torch_empty_cache_steps|full_determinism|use_dora|optim_target_modules"
    r"|lora_modules_to_save|modules_to_save|freeze_\w+|tune_mm_\w+"
)


def _uses_lora(raws: Raws) -> bool:
    """Scripts that have a switch for it ignore the rank without that."""
    if any(word(raws.get(name, "")).lower() == "full" for name in _TUNING_METHOD.split()):
        return False
    return is_on(raws, _LORA_SWITCHES) or not raws.keys() & _LORA_SWITCHES.split()[:4]


def settle(found: Found) -> list[str]:
    if (
        found.get("recompute_every", 1) > 1
        and found.get("recompute") == "full"
        and "layers" in found
    ):
        found["recompute_layers"] = -(-found["layers"] // found["recompute_every"])
    if "source_length" in found and "target_length" in found:
        found.setdefault("seq_len", found["source_length"] + found["target_length"])
    found["lacks_quant_storage"] = found.get("weight_bits") == 4
    assumes_rank = found.get("has_trls_lora") and "lora_rank" not in found
    if assumes_rank:
        found["lora_rank"] = _USUAL_RANK
    if (dtype := found.get("weights_dtype")) in ("bf16", "fp16"):
        if found.get("precision", "fp32") == "fp32":
            found["precision"] = dtype
        # Adam's moments are as wide as the weights, unless DeepSpeed or FSDP keeps a wider copy.
        is_plain = found.get("framework") == "torch" and found.get("zero") == 0
        if is_plain and dtype == "bf16" and narrows_adam(found):
            found |= {"optimizer": "adamw-bf16", "fsdp_would_widen": True}
    return (
        [f"They give no LoRA rank, so TRL's {_USUAL_RANK} is assumed (--lora-rank)."]
        if assumes_rank
        else []
    )


def narrows_adam(found: Found) -> bool:
    is_adam = found.get("optimizer", "adamw") == "adamw" and not found.get("bitsandbytes")
    return is_adam and found.get("precision") == "bf16" and not found.get("lora_rank")


def needs(old: Config, new: Config) -> Config:
    accumulates = new["framework"] == "torch" and new["zero"] > 0 and new["accumulation"] > 1
    is_new = any(
        old.get(key) != new[key] for key in ("zero", "micro_batch", "recompute", "offload")
    )
    return {"syncs_each_batch": True} if accumulates and is_new else {}


def _bits(raw: Raw) -> int | None:
    """Of 4, 4bit, int4, nf4 or bnb-4bit."""
    if not (
        match := re.fullmatch(
            r"(?:bnb[-_.]?)?(?:int|nf|fp(?=4))?(4|8|16|32)(?:-?bits?)?", word(raw).lower()
        )
    ):
        if is_on({"it": raw}, "it"):
            raise ValueError(raw)
        return None
    return int(match[1]) if match[1] in "48" else None


_MODEL = "model_name_or_path model_name model_id model_path base_model model config_name"
_LENGTH = (
    "max_length max_seq_length model_max_length block_size seq_length max_seq_len seq_len "
    "sequence_length context_length cutoff_len max_len"
)
_RECOMPUTE = switch(
    "gradient_checkpointing activation_checkpointing use_gradient_checkpointing grad_checkpoint",
    "recompute",
    "full",
    otherwise="none",
)
# These mean the same in any script that has them.
_COMMON_KEYS = (
    text(_MODEL, "model"),
    count(_LENGTH, "seq_len"),
    count("max_source_length source_max_len max_input_length", "source_length"),
    count("max_target_length target_max_len max_output_length", "target_length"),
    choice(
        "dtype torch_dtype model_init_kwargs.dtype model_init_kwargs.torch_dtype",
        "weights_dtype",
        DTYPES,
    ),
    switch("use_flash_attn use_flash_attention_2", "attention_kernel", "fa2", adds=False),
    *attention("attn_implementation model_init_kwargs.attn_implementation"),
    *(
        Key(name, "uses_lora", lambda raw: truth(raw) or None, otherwise=False)
        for name in _LORA_SWITCHES.split()
    ),
    Key(_TUNING_METHOD, "uses_lora", lambda raw: _USES_LORA.get(word(raw).lower())),
    Key(_TUNING_METHOD, "weight_bits", lambda raw: 4 if word(raw).lower() == "qlora" else None),
    switch("use_peft", "has_trls_lora"),
    Key("deepspeed use_deepspeed", "asks_for_deepspeed", lambda raw: word(raw).lower() == "true"),
    count("lora_r lora_rank lora_dim use_llm_lora", "lora_rank", when=_uses_lora),
    switch("use_peft", "lora_targets", ("q", "v")),  # peft's choice for most models
    peft.targets("lora_target_modules target_modules", when=_uses_lora),
    *peft.quantised(),
    *(switch(name, "weight_bits", 8) for name in ("use_8bit", "use_8bit_quantization", "use_int8")),
    *(
        switch(name, "weight_bits", 4)
        for name in (
            "use_4bit",
            "use_4bit_quantization",
            "use_int4",
            "q_lora",
            "qlora",
            "use_qlora",
        )
    ),
    Key(
        "bits quantization_bit quant_bits load_in_bits load_in_kbits quantization",
        "weight_bits",
        _bits,
    ),
)
_WORD = r"(.*[._])?({})([._].*)?"
SUSPECTS = {
    "global_batch": r"(?!.*(val|test|infer|predict|ref_|generation))"
    + r"(?!.*(process|encod|dataset|map_|tokeniz))"
    + _WORD.format(r"batch(_?size)?|bsz?|[mg]bs|micro_?batch|accum\w*|grad_?acc|gas|update_freq"),
    "precision": r"(?!.*(bnb|compute|eval|save))(.*[._])?(precision|dtype|amp|fp8|half|[fb][pf]16)",
    "zero": r"strategy|plugin|device_map|parallelism_config.*|(.*[._])?("
    r"zero_?(\d|stage)?|fsdp|shard(ing|ed)_\w+|offload(_(optim|param|adam)\w*)?"
    r"|(tensor|pipeline|sequence|seq|context|model)_parallel\w*|[tpsc]p(_size|_degree)?"
    r"|ulysses\w*)",
    "weight_bits": r"(?!.*(double|nested|type|storage|optim|adam))"
    r".*(quant|[48]_?bit|nf4|int[48]|gptq|awq).*",
    "recompute": r"(.*[._])?(recomput\w*|(grad\w*|act\w*)_(checkpoint(ing)?|ckpt)(_enable)?)",
    "processes": r"world_size|(n|num)_?(gpus?|nodes|devices)|gpus|devices",
    "lora_rank": _WORD.format("lora|peft|low_rank|use_adapters?"),
    "task": r"(dpo_|pref_)?beta|ref_model\w*|reward_(model|funcs)\w*",
}
TOOL = Tool(
    title="TrainingArguments",
    marks=r"per_(device|gpu)_train_batch_size|(save|eval|evaluation)_strategy|use_liger_kernel",
    defaults=DEFAULTS | {"micro_batch": 8, "precision": "fp32"},
    keys=(
        *_COMMON_KEYS,
        *SHARED_KEYS,
        _RECOMPUTE,
        Key(
            f"{_CHECKPOINTING}every_n_layers",
            "recompute_every",
            positive,
            lambda c, _: 1,
            adds=False,
            serves="recompute_layers",
        ),
        switch(f"{_CHECKPOINTING}offload", "activation_offload", adds=False),
        switch("use_liger_kernel use_liger", "fused_loss", "linear_cross_entropy"),
        switch("liger_kernel_config.cross_entropy", "fused_loss", "cross_entropy", adds=False),
        flag("activation_offloading", "activation_offload", adds=False),
    ),
    links=(*LINKS, Link(_CHECKPOINTING[:-1], prefix=_CHECKPOINTING)),
    unmodelled=UNMODELLED,
    unplanned="pre_seq_len|num_virtual_tokens",  # prefix and prompt tuning
    suspects=SUSPECTS,
    limits=limits,
    settle=settle,
    needs=needs,
)
# A program that we do not know. It has no defaults, and is given no flag that it lacks.
OWN_PROGRAM = Tool(
    title="your program",
    keys=tuple(
        replace(key, adds=False)
        for key in (
            *_COMMON_KEYS,
            count("per_device_train_batch_size micro_batch_size", "micro_batch"),
            count("gradient_accumulation_steps", "accumulation"),
            count("global_batch_size", "global_batch"),
            switch("fp16", "precision", "fp16"),
            switch("bf16", "precision", "bf16"),
            _RECOMPUTE,
            deepspeed.stage("zero_stage"),
            Key("zero_stage", "framework", lambda raw: "deepspeed"),
        )
    ),
    links=(Link("deepspeed_config ds_config deepspeed", deepspeed.TOOL),),
    suspects=SUSPECTS,
    settle=settle,
)
