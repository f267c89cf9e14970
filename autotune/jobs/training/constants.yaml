# The priors of the training model: what timing one kernel cannot show. `spread` is how far a fit
# may move a constant, `scope_spread` how far one GPU generation or framework may depart from the
# rest, and `site_spread` how far a user's own site may, all as deviations of its log. A constant
# with none of them is never fitted. fitted.yaml holds the fit.

sustained_clock:
  value: 0.95
  by: generation
  spread: 0.012
  most: 1.1
  source: >-
    Arithmetic in a run of hours, on the slowest of its GPUs, over that of one long kernel. GPUs of
    one node differ by some 5% at their power limit (stas00/ml-engineering).
traffic_factor:
  value: {default: 1.4, megatron: 1.1, megatron-deepspeed: 1.1, other: 1.1}
  by: kernels
  spread: 0.06
  site_spread: 0.9
  source: >-
    Time of a block's element-wise work over that of a tuned copy of the bytes that we count. Timed
    norms, rotations and activations reach 0.3 to 0.8 of the bandwidth, where a copy reaches 0.9.
    Megatron's kernels are written for its layouts, and need few copies between them.
score_traffic_factor:
  value: 0.9
  spread: 0.2
  source: The same for eager attention's scores.
loss_traffic_factor:
  value: 1.0
  by: kernels
  spread: 0.3
  source: The same for the logits.
cast_traffic_factor:
  value: 1.0
  spread: 0.4
  source: The same for narrowing activations and gradients to fp8 or fp4.
summing_traffic_factor:
  value: {default: 1.0, megatron: 0.25, other: 0.25}
  by: software
  spread: 0.3
  source: >-
    The same for adding each micro-batch's gradients to the step's. Megatron adds them within the
    matmul that makes them (gradient_accumulation_fusion), where most of the traffic is hidden.
update_traffic_factor:
  value: 1.0
  spread: 0.3
  source: The same for the optimizer step.
launch_us:
  value: 470
  by: kernels
  spread: 0.4
  site_spread: 0.6
  source: Host time to launch a plain GPT layer's forward pass, at some 35 operators of 13 us.
routing_launches:
  value: 2.6
  spread: 0.3
  source: >-
    The same for a router, and for sorting tokens to their experts and back, in GPT layers. An
    estimate from their 90 or so operators in Megatron's moe_utils.py and token_dispatcher.py.
sharding_hook_us:
  value: 180
  spread: 0.4
  source: Host time of one hook of FSDP or ZeRO that gathers, frees or reduces. An estimate.
collective_call_us:
  value: 20
  by: software
  spread: 0.3
  source: An estimate of the host time of one call into c10d and NCCL.
launch_jitter:
  value: 0.2
  spread: 0.7
  source: What is added to that time when eight tensor ranks all wait for the slowest host.
link_share:
  value: 0.95
  spread: 0.05
  most: 1.2
  source: A collective's speed within a node during training, over its speed in a benchmark.
network_share:
  value: 0.85
  spread: 0.15
  most: 1.2
  source: The same between nodes, where other groups and other jobs share the switches.
exposed_reduction:
  value: {default: 0.3, deepspeed: 0.5, megatron-deepspeed: 0.5, patrickstar: 0.5}
  by: software
  spread: 0.15
  site_spread: 0.6
  most: 1.0
  source: >-
    What overlapped data-parallel traffic still costs, since NCCL takes multiprocessors from the
    kernels beside it. FSDP and Megatron run a layer ahead, and DeepSpeed only a small bucket.
exposed_send:
  value: 1.0
  by: software
  spread: 0.4
  source: Transfers between stages that 1F1B waits for, over the two that a micro-batch makes.
exposed_exchange:
  value: 0.4
  spread: 0.3
  most: 1.0
  source: An estimate of what tp, cp, ep or pp traffic still costs where it runs beside kernels.
routing_spread:
  value: 0.45
  spread: 0.3
  source: >-
    Deviation of one expert's tokens under a learned router, over their mean. An estimate: NVIDIA's
    runs of Qwen3 take 9% to 24% longer than with even routing (Megatron-MoE-ModelZoo).
straggling:
  value: 0.005
  spread: 0.4
  source: Time lost to the slowest GPU for each doubling of the nodes, from MosaicML's scaling runs.
thrashing:
  value: {default: 0.08, megatron: 0.03, torch: 0.03}
  by: software
  spread: 0.4
  source: >-
    Time lost when the allocator has no room for any cache. An estimate. It is less where no block
    waits for another stream to be freed: Megatron's buffers are fixed, and FSDP2 uses events.
step_overhead_ms:
  value: 10
  by: software
  spread: 0.7
  source: An estimate for the data loader, the loss's reduction, logging and the host's syncs.
host_link_share:
  value: 0.9
  spread: 0.2
  most: 1.2
  source: Copies between the host and a GPU during training, over their speed in a benchmark.
host_adam_thread_rate:
  value: 0.15
  by: generation
  spread: 0.4
  source: Billions of parameters a second that one thread updates. An estimate, at 5 GB/s a thread.
host_adam_node_rate:
  value: {default: 2.5, deepspeed: 1.5, megatron-deepspeed: 1.5}
  by: software
  spread: 0.4
  source: >-
    The same for all of a node's cores, which share its memory bandwidth. ZeRO-Offload updates 10
    billion in 2.6 s (arXiv 2101.06840), before it casts and checks the gradients. Until
    recently DeepSpeed also scaled, measured and cast them on the host, each in a pass of its own.

context_gib:
  value: {default: 0.8, cpu: 0.05}
  by: generation
  affects: memory
  spread: 0.3
  source: The driver's share, the CUDA context, loaded kernels and cuBLAS's workspace.
group_gib:
  value: {default: 0.6, cpu: 0.001}
  by: generation
  affects: memory
  spread: 0.4
  source: An estimate of NCCL's buffers for one group of ranks.
fragmentation:
  value: {default: 0.08, megatron: 0.05, transformers: 0.11}
  by: kernels
  affects: memory
  spread: 0.1
  source: >-
    Share of the short-lived tensors' bytes that is lost in split blocks. An estimate: least where
    fused layers repeat a few sizes, and most where written-out ones mix 16-bit and fp32 tensors.
rounding:
  value: 0.01
  affects: memory
  spread: 0.6
  source: Likewise of all tensors, for blocks rounded up and for those that start-up leaves pinned.
cached_passing:
  value: 0.12
  by: software
  affects: memory
  spread: 0.2
  source: Share of the same bytes that the allocator caches beyond that while there is room.
cached_share:
  value: {default: 0.03, deepspeed: 0.18, megatron-deepspeed: 0.18}
  by: software
  affects: memory
  spread: 0.6
  source: >-
    Likewise of all tensors but the weights, for the blocks left from start-up and the optimizer
    step. DeepSpeed leaves most, since it makes its state tensor by tensor and then flattens it.
process_gib:
  value: {default: 3.0, cpu: 0.35}
  by: generation
  affects: memory
  source: Host memory of one rank with torch and CUDA loaded. On CPU, measured.
host_slack:
  value: 1.15
  affects: memory
  source: 545 GiB of offloaded state fails with 600 GB of RAM and runs with 750 (DeepSpeed issue 3448).
gpu_fill:
  value: 0.8
  affects: memory
  source: PatrickStar's overall_gpu_mem_ratio.

# What `autotune calibrate` learns of a user's own site from a few runs. The shipped fit holds them.
site_time_factor:
  value: 1.0
  by: software
  site_spread: 0.12
  source: Multiplies every part of the step time.
site_activation_factor:
  value: 1.0
  by: software
  affects: memory
  site_spread: 0.2
  source: Multiplies the saved activations, the working tensors and the logits.
site_state_factor:
  value: 1.0
  by: software
  affects: memory
  site_spread: 0.08
  source: Multiplies the weights, gradients and optimizer state on the GPU, and their buffers.
time_range_factor:
  value: 1.0
  by: software
  source: Multiplies the width of a step time's range.
memory_range_factor:
  value: 1.0
  by: software
  affects: memory
  source: Multiplies the width of the memory's range.
