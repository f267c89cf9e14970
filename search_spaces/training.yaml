# What `autotune search` tries. Copy this file, edit it and pass it with --space.
# A flag such as --tp 1,2 overrides a line here. A line left out keeps the value shown.
# `any` stands for every value that divides evenly. dp and accumulation follow from the rest.
# Any other setting of a layout or its software may have a line too, such as `stage_layers`.

framework: [deepspeed, torch, megatron, megatron-deepspeed, colossalai, patrickstar]

tp: [1, 2, 3, 4, 6, 8, 16]
tp_mode: [1d, 2d, 2.5d, 3d]
tp_depth: [1, 2]  # of a 2.5d grid
sequence_parallel: [false, true]

pp: any  # where the layers do not divide, the end stages get fewer
virtual_stages: [1, 2, 4]

cp: [1, 2, 4, 8, 16, 32]  # tried while each rank keeps 2048 tokens of a sequence
ep: any
expert_tp: [tp, 1]  # tensor ranks of one expert
# `fastest` is Megatron with HybridEP, ep_overlap, partial CUDA graphs and cheap recomputation.
dispatcher: [default, fastest]

zero: [0, 1, 2, 3]
dp_shard: [all, node]  # ranks that ZeRO-3 shards over: all, those of a node, or counts
offload: [none, optimizer, full]  # tried without a pipeline
threads: [all, half]  # of a rank's share of the cores, or counts; tried with offload

recompute: [none, selective, full]
recompute_layers: [all, fewest]  # of each stage: all, the fewest that fit, or counts
micro_batch: any

# For GRPO, the vLLM that generates on the same GPUs.
gpu_memory_utilization: [0.15, 0.3, 0.45, 0.6, 0.75]
vllm_tp: [1, 2, 4, 8]
vllm_sleep: [false, true]
