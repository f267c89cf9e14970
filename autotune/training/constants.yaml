# The priors of the training model. `spread` is how far a fit may move a constant, and
# `scope_spread` how far one GPU generation or framework may depart from the rest, both as
# deviations of its log. A constant with neither is never fitted. fitted.yaml holds the fit.

matmul_efficiency:
  value: {default: 0.8, volta: 0.76, turing: 0.6, ampere: 0.86, ada: 0.72, hopper: 0.73,
          blackwell: 0.68, cdna3: 0.52, cpu: 0.7}
  by: generation
  spread: 0.02
  scope_spread: 0.15
  most: 0.95
  source: >-
    The best matmul over the peak, from stas00/ml-engineering and mag-/gpu_benchmark. Hopper and
    Blackwell hold a tenth less than that, since they run at their power limit.
matmul_kernel_factor:
  value: {default: 1.0, transformers: 0.92}
  by: kernels
  scope_spread: 0.04
  source: >-
    What a framework gains by fused epilogues, or loses to collectives that run beside them. No
    published run uses transformers, which is set to what native torch's runs give.
fp8_efficiency:
  value: {default: 0.6, cdna3: 0.4}
  by: generation
  spread: 0.15
  most: 0.8
  source: Likewise 0.71 on an H100, less the casts and scalings that training adds.
matmul_tail_waves:
  value: {default: 0.5, cpu: 0.05}
  spread: 0.5
  source: On average half of the last wave of tiles is idle (NVIDIA's matrix multiplication guide).
matmul_ramp_depth:
  value: {default: 200, cpu: 10}
  by: generation
  spread: 0.5
  source: An estimate of a tile's prologue and epilogue, in steps along the summed dimension.
attention_efficiency:
  value: {default: 0.55, volta: 0.25, turing: 0.25, ampere: 0.62, hopper: 0.38, blackwell: 0.48,
          cdna3: 0.25, cpu: 0.4}
  by: generation
  spread: 0.03
  scope_spread: 0.1
  most: 0.8
  source: Causal FlashAttention 2 reaches 0.6 of an A100's peak and 0.35 of an H100's (arXiv 2307.08691).
attention_kernel_factor:
  value: 1.0
  by: kernels
  scope_spread: 0.35
  source: A framework's own attention kernel against FlashAttention 2.
attention_ramp_tokens:
  value: 500
  spread: 0.5
  source: The sequence length at which attention runs at half that rate, from the same paper's curves.
memory_efficiency:
  value: {default: 0.8, blackwell: 0.72, cdna3: 0.68}
  by: generation
  scope_spread: 0.1
  most: 0.95
  source: An estimate of the share of the rated bandwidth that element-wise kernels reach.
traffic_factor:
  value: 1.2
  by: kernels
  spread: 0.12
  scope_spread: 0.08
  site_spread: 0.9
  source: Bytes moved over those that we count, for the copies, casts and transposes that we do not.
score_traffic_factor:
  value: 1.0
  spread: 0.3
  source: The same for eager attention's scores.
loss_traffic_factor:
  value: 1.0
  by: kernels
  spread: 0.4
  scope_spread: 0.3
  source: The same for the logits.
summing_traffic_factor:
  value: {default: 1.0, megatron: 0.25}
  by: software
  spread: 0.3
  scope_spread: 0.3
  source: >-
    The same for adding each micro-batch's gradients to the step's. Megatron adds them within the
    matmul that makes them (gradient_accumulation_fusion), where most of the traffic is hidden.
update_traffic_factor:
  value: 1.0
  spread: 0.3
  source: The same for the optimizer step.
launch_us:
  value: {default: 750, torch: 600, transformers: 870}
  by: kernels
  spread: 0.5
  scope_spread: 0.4
  source: >-
    Host time to launch a GPT layer's forward pass, at some 40 operators of 15 to 20 us.
    transformers' layers take 1.45 times as long as plain ones (benchmarks/host_time.py).
collective_call_us:
  value: 20
  by: software
  spread: 0.3
  scope_spread: 0.5
  source: An estimate of the host time of one call into c10d and NCCL.
launch_jitter:
  value: 0.2
  spread: 0.7
  source: What is added to that time when eight tensor ranks all wait for the slowest host.
link_efficiency:
  value: {default: 0.8, ampere: 0.78, cpu: 1.0}
  by: generation
  spread: 0.08
  scope_spread: 0.1
  most: 1.1
  source: All-reduce bus bandwidth over the rated link, from stas00/ml-engineering (network).
link_hop_us:
  value: {default: 1.5, cpu: 60}
  by: generation
  spread: 0.4
  source: A small all-reduce on 2, 4 and 8 A100s takes 10, 15 and 23 us (ai-dynamo/aiconfigurator).
network_efficiency:
  value: 0.75
  spread: 0.1
  site_spread: 1.5  # BigScience measured a tenth of its network's nominal speed
  most: 0.95
  source: 0.95 for huge messages on InfiniBand (stas00/ml-engineering), and less under training.
network_hop_us:
  value: {default: 5, cpu: 100}
  by: generation
  spread: 0.5
  source: A small all-reduce over 32 GPUs takes 0.4 ms (stas00/ml-engineering, network).
exposed_reduction:
  value: {default: 0.7, torch: 0.15, deepspeed: 0.5, nanotron: 0.3, patrickstar: 0.5}
  by: software
  spread: 0.2
  scope_spread: 0.35
  most: 1.0
  source: >-
    Share of the data-parallel traffic that is not hidden, of what could be. FSDP prefetches;
    Megatron overlaps only when asked to, and DeepSpeed's pipeline never does.
exposed_send:
  value: 1.0
  by: software
  spread: 0.4
  scope_spread: 0.4
  source: Transfers between stages that 1F1B waits for, over the two that a micro-batch makes.
exposed_exchange:
  value: 0.5
  spread: 0.4
  most: 1.0
  source: An estimate of what ring attention and SUMMA's double buffering fail to hide.
straggling:
  value: 0.005
  spread: 0.4
  source: Time lost to the slowest GPU for each doubling of the nodes, from MosaicML's scaling runs.
thrashing:
  value: 0.1
  by: software
  spread: 0.5
  scope_spread: 0.7
  source: Time lost when the allocator has no room for any cache. An estimate.
step_overhead_ms:
  value: 10
  by: software
  spread: 0.7
  scope_spread: 0.5
  source: An estimate for the data loader, the loss's reduction, logging and the host's syncs.
pcie_efficiency:
  value: 0.5
  by: generation
  spread: 0.3
  most: 0.95
  source: Pinned copies reach 0.8 of the rated PCIe speed, and two GPUs share a switch's uplink.
host_adam_thread_rate:
  value: 0.15
  by: generation
  spread: 0.4
  source: Billions of parameters a second that one thread updates. An estimate, at 5 GB/s a thread.
host_adam_node_rate:
  value: 2.5
  by: software
  spread: 0.4
  scope_spread: 0.5
  source: >-
    The same for all of a node's cores, which share its memory bandwidth. ZeRO-Offload updates 10
    billion in 2.6 s (arXiv 2101.06840), before it casts and checks the gradients.

context_gib:
  value: {default: 1.0, cpu: 0.05}
  by: generation
  affects: memory
  spread: 0.3
  source: The driver's share, the CUDA context, loaded kernels and cuBLAS's workspace.
group_gib:
  value: {default: 0.4, cpu: 0.001}
  by: generation
  affects: memory
  spread: 0.4
  source: An estimate of NCCL's buffers for one group of ranks.
fragmentation:
  value: 0.08
  affects: memory
  spread: 0.4
  source: Share of the short-lived tensors' bytes that is lost in split blocks. An estimate.
rounding:
  value: 0.02
  affects: memory
  spread: 0.6
  source: Likewise of all tensors, for blocks rounded up and for those that start-up leaves pinned.
cached_passing:
  value: 0.12
  by: software
  affects: memory
  spread: 0.6
  scope_spread: 0.4
  source: Share of the same bytes that the allocator caches beyond that while there is room.
cached_share:
  value: 0.04
  by: software
  affects: memory
  spread: 0.6
  scope_spread: 0.5
  source: Likewise of all tensors, for the blocks left from start-up and the optimizer step.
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
