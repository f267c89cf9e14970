# The priors of the serving model. `spread` is how far a fit may move a constant, and `scope_spread`
# how far one GPU generation or engine may depart from the rest, both as deviations of its log.

memory_efficiency:
  value: {default: 0.87, blackwell: 0.8, cdna3: 0.72, cpu: 0.8}
  by: generation
  spread: 0.015
  scope_spread: 0.015
  most: 0.95
  source: >-
    Share of the rated bandwidth at which weights are read. Llama-2-7B at batch 1 gains 4.3 ms from
    a second A100 in Argonne's LLM-Inference-Bench. Blackwell and CDNA 3 are estimates.
matmul_efficiency:
  value: {default: 0.74, volta: 0.68, turing: 0.55, ada: 0.68, blackwell: 0.68, cdna3: 0.48, cpu: 0.6}
  by: generation
  spread: 0.08
  scope_spread: 0.08
  most: 0.9
  source: Nine tenths of the best matmul over the peak, from stas00/ml-engineering and mag-/gpu_benchmark.
fp8_matmul_efficiency:
  value: {default: 0.66, ada: 0.62, cdna3: 0.42}
  by: generation
  spread: 0.05
  scope_spread: 0.05
  most: 0.8
  source: Likewise, from 1,403 and 1,453 of 1,979 TFLOP/s on H100 and H200 (stas00/ml-engineering).
unpacking_efficiency:
  value: 0.85
  by: generation
  spread: 0.15
  most: 1.0
  source: An estimate of what is left of both rates when weights are unpacked to 16 bits on the fly.
attention_efficiency:
  value: {default: 0.52, volta: 0.25, turing: 0.25, blackwell: 0.42, cdna3: 0.28}
  by: generation
  spread: 0.15
  scope_spread: 0.15
  most: 0.75
  source: The share of the 16-bit peak that a fused, causal attention kernel reaches. An estimate.
kernel_us:
  value: {default: 4.5, ampere: 6.0, turing: 7.0, volta: 7.0, cdna3: 6.0, cpu: 8.0}
  by: generation
  spread: 0.2
  scope_spread: 0.15
  source: >-
    What one kernel costs however little it does: its start, its ramp and its last, partial wave.
    Argonne's batch-1 runs keep about 2.2 ms for 32 layers at every tp.
link_efficiency:
  value: {default: 0.8, cpu: 1.0}
  by: generation
  spread: 0.1
  scope_spread: 0.1
  most: 1.1  # a switch that sums in place moves fewer bytes than a ring
  source: All-reduce bus bandwidth over the link's, in aiconfigurator's NCCL measurements.
library_hop_us:
  value: {default: 1.7, cpu: 60}
  by: generation
  spread: 0.4
  source: A small NCCL all-reduce takes 12 and 23 us on 4 and 8 L40S (aiconfigurator). cpu is gloo's.
network_efficiency:
  value: 0.7
  by: generation
  spread: 0.25
  most: 0.95
  source: 4 nodes of B200 reach 0.4 to 0.8 of their network at 64 to 512 MiB (stas00/ml-engineering).
network_hop_us:
  value: {default: 5.0, cpu: 100}
  by: generation
  spread: 0.4
  source: An estimate for each hop of an all-reduce that crosses InfiniBand.

layer_kernels:
  value: {default: 12, fastertransformer: 17, builtin: 24}
  by: software
  spread: 0.1
  scope_spread: 0.04
  source: Four matmuls, two norms, rotary, the cache write, attention and its merge, and the gate.
matmul_factor:
  value: {default: 1.0, fastertransformer: 0.92, llamacpp: 0.6}
  by: software
  scope_spread: 0.03
  most: 1.0
  source: An engine's matmul rate beside that of tuned cuBLAS or CUTLASS kernels. An estimate.
kv_efficiency:
  value: {default: 0.83, llamacpp: 0.6, builtin: 0.6}
  by: software
  spread: 0.08
  scope_spread: 0.06
  most: 0.95
  source: Share of the rated bandwidth at which attention reads a paged cache. An estimate.
activation_passes:
  value: {default: 0.9, llamacpp: 2.0, builtin: 2.0}
  by: software
  spread: 0.25
  scope_spread: 0.2
  source: A factor on the activation traffic of a layer whose small operations are fused.
logit_passes:
  value: 4
  by: software
  spread: 0.4
  source: Times that sampling goes over the fp32 logits. An estimate.
all_reduce_hop_us:
  value: {default: 0.8, fastertransformer: 1.5, builtin: 1.5, llamacpp: 3.0}
  by: software
  spread: 0.3
  scope_spread: 0.15
  source: >-
    Half of NCCL's 6, 9 and 16 us on 2, 4 and 8 H100s (aiconfigurator), for engines that bring an
    all-reduce kernel of their own.
eager_layer_us:
  value: {default: 300, fastertransformer: 80, llamacpp: 100}
  by: software
  spread: 0.4
  scope_spread: 0.4
  source: Host time to launch one layer outside a CUDA graph, as a prefill is. An estimate.
step_us:
  value: {default: 250, builtin: 100}
  by: software
  spread: 0.3
  scope_spread: 0.5
  source: Time between two steps that the GPU sits idle. An estimate.
sequence_us:
  value: {default: 5, llamacpp: 100, builtin: 1}
  by: software
  spread: 0.6
  scope_spread: 0.5
  source: The same for each sequence in the step. llama.cpp samples on the host.
host_step_us:
  value: {default: 1400, builtin: 100}
  by: software
  spread: 0.4
  scope_spread: 0.4
  source: The scheduler's work for a step, which runs beside the GPU's. An estimate.
host_sequence_us:
  value: {default: 40, builtin: 1}
  by: software
  spread: 0.6
  scope_spread: 0.5
  source: The same for each sequence, with detokenising and streaming. An estimate.
hand_over_us:
  value: 80
  by: software
  spread: 0.5
  source: In Argonne's runs at batch 1, pp 4 adds 0.2 ms to a token of Llama-2-7B.
scattered_share:
  value: 0.25
  by: software
  source: >-
    How much is left of the stalls that prompts arriving one by one would cause in a pipeline.
    Requests come in bursts, and vLLM cuts a prompt over its micro-batches. An estimate.
first_token_passes:
  value: 1.5
  by: software
  spread: 0.2
  source: Passes that a new request waits for, the rest of one under way and one already scheduled.
burst_share:
  value: 0.1
  by: software
  spread: 0.3
  source: The share of the other prompts in flight that a new one queues behind. An estimate.
runtime_gib:
  value: {default: 2.5, llamacpp: 0.8, builtin: 1.2}
  by: software
  spread: 0.25
  affects: memory
  source: The CUDA context, NCCL's buffers, CUDA graphs and workspaces. An estimate.
