"""The flags that describe a training job and its layout."""

from autotune.cli.options import PROFILE, Flag, Group

JOB = Group(
    "Training job",
    (
        Flag("global_batch", "N", "Sequences a step. A search compares a list, as in 8,16,128."),
        Flag("seq_len", "N", "Tokens a sequence. Default: the model's limit, at most 4096."),
        Flag("precision", "NAME", "bf16, fp16, fp8 or fp32."),
        Flag("attention", "NAME", "flash or eager."),
        Flag("optimizer", "NAME", "adamw, adamw-8bit or adafactor."),
        Flag("lora_rank", "N", "Trains LoRA adapters of this rank."),
        Flag("lora_targets", "LIST", "Of q,k,v,o,gate,up,down. Default: all."),
        Flag("weight_bits", "N", "Of the frozen weights: 16, 8 or 4 (QLoRA)."),
        PROFILE,
    ),
)
LAYOUT_FLAGS = (
    Flag(
        "framework",
        "NAME",
        "deepspeed, torch, megatron, megatron-deepspeed, colossalai or patrickstar.",
    ),
    Flag("dp", "N", "Data-parallel replicas."),
    Flag("tp", "N", "Tensor-parallel ranks."),
    Flag("tp_mode", "NAME", "1d, 2d, 2.5d or 3d."),
    Flag("tp_depth", "N", "Depth of a 2.5d grid."),
    Flag("sequence_parallel", "BOOL", "Splits norms and residuals over the tensor ranks."),
    Flag("pp", "N", "Pipeline stages."),
    Flag("virtual_stages", "N", "Model chunks on each pipeline rank."),
    Flag("stage_layers", "LIST", "Layers on each stage, as in 7,9,9,7."),
    Flag("cp", "N", "Context-parallel ranks."),
    Flag("ep", "N", "Expert-parallel ranks."),
    Flag("zero", "N", "ZeRO stage, 0 to 3."),
    Flag("offload", "NAME", "none, optimizer or full."),
    Flag("threads", "N", "CPU threads for each rank."),
    Flag("recompute", "NAME", "none, selective or full."),
    Flag("micro_batch", "N", "Sequences in one forward pass of a replica."),
    Flag("accumulation", "N", "Micro-batches a step."),
)
