# The priors of the serving model. `spread` is how far a fit may move a constant, and `scope_spread`
# how far one GPU generation or engine may depart from the rest, both as deviations of its log.

sustained_clock:
  value: {default: 1.0, cdna2: 0.85, cdna3: 0.85, cdna4: 0.9}
  by: generation
  spread: 0.06
  scope_spread: 0.05
  most: 1.15
  source: >-
    The speed of arithmetic under a lasting load, over that of a kernel timed alone. A GPU at its
    power limit lowers its clock. AMD's are estimates, for kernels that are tuned for fewer shapes.
sustained_reads:
  value: {default: 1.0, ada: 1.08, cdna2: 0.85, cdna3: 0.85, cdna4: 0.9}
  by: generation
  scope_spread: 0.04
  most: 1.15
  source: >-
    The same for the speed at which weights and the KV cache are read. On Ada, whole steps of
    llama.cpp read 0.76 to 0.81 of the rated bandwidth, where a lone matmul reads 0.77.
gpu_floor_factor:
  value: {default: 1.0, blackwell: 0.85, cdna2: 1.8, cdna3: 1.8, cdna4: 1.4}
  by: generation
  scope_spread: 0.2
  source: >-
    The least time of a kernel among others, over that of one timed alone. The engines' kernels for
    Blackwell start while the last one ends. In dstack's runs of DeepSeek-R1 at 4 in flight, one release
    of vLLM takes 1.8 times as long for a token on MI300X as on H200.
floor_factor:
  value: {default: 1.0, fastertransformer: 1.2}
  by: software
  spread: 0.2
  scope_spread: 0.15
  source: The same for an engine, which may fuse kernels or run them on two streams, or lack CUDA graphs.
helper_share:
  value: 0.5
  by: software
  spread: 0.3
  scope_spread: 0.2
  source: >-
    What is left of the kernels that quantise, unpack and sort, which an engine fuses into the norms
    and the router. An estimate.
lockstep_factor:
  value: 1.15
  by: software
  spread: 0.15
  source: The time of the slowest copy of attention over that of the mean one. An estimate.
matmul_share:
  value: {default: 1.0, fastertransformer: 0.92}
  by: software
  scope_spread: 0.04
  most: 1.15
  source: An engine's matmul rate beside that of tuned cuBLAS or CUTLASS kernels. An estimate.
read_share:
  value: 1.0
  by: software
  spread: 0.04
  scope_spread: 0.03
  most: 1.2
  source: Likewise for the speed at which it reads weights.
kv_read_share:
  value: {default: 1.0, builtin: 0.7}
  by: software
  spread: 0.08
  scope_spread: 0.06
  most: 1.3
  source: Likewise for attention over the KV cache.
expert_share:
  value: 1.0
  by: software
  spread: 0.15
  scope_spread: 0.1
  source: Likewise for the experts' arithmetic.
unpacked_expert_share:
  value: 1.0
  by: software
  spread: 0.2
  scope_spread: 0.2
  source: The same where their weights are unpacked to 16 bits, which takes other kernels.
expert_skew:
  value: 1.0
  by: software
  spread: 0.5
  source: >-
    The variance of the experts' popularity within one batch, over its mean squared. A trained
    router leaves more experts idle than an even one, and those are not read. An estimate.
collective_share:
  value: 1.0
  by: software
  spread: 0.15
  scope_spread: 0.1
  source: The speed of collectives between other kernels, over that of a loop of them alone.

layer_kernels:
  value: {default: 4, fastertransformer: 9, builtin: 16}
  by: software
  spread: 0.3
  scope_spread: 0.2
  source: The small kernels of a layer. An engine has two norms, rotary with the cache write, and the gate.
routing_kernels:
  value: 2
  by: software
  spread: 0.5
  scope_spread: 0.3
  source: Those that a layer with experts has on top, to pick them and to add the shared one.
activation_passes:
  value: {default: 1.0, builtin: 2.0}
  by: software
  spread: 0.25
  scope_spread: 0.2
  source: A factor on the activation traffic of a layer whose small operations are fused.
logit_passes:
  value: 4
  by: software
  spread: 0.4
  source: Times that sampling goes over the fp32 logits. An estimate.
eager_layer_us:
  value: {default: 250, fastertransformer: 80}
  by: software
  spread: 0.4
  scope_spread: 0.4
  source: Host time to launch one layer outside a CUDA graph, as a prefill is. An estimate.
eager_routing_us:
  value: 150
  by: software
  spread: 0.5
  scope_spread: 0.4
  source: The same for a layer's experts. An estimate.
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
  value: {default: 1200, builtin: 100}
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
pipeline_factor:
  value: {default: 1.1, trtllm: 1.05, fastertransformer: 1.0, builtin: 1.0}
  by: software
  scope_spread: 0.08
  source: >-
    The largest micro-batch's time over the mean one's. vLLM and SGLang leave a request in the
    micro-batch that it happened to join. An estimate.
scattered_share:
  value: {default: 0.4, trtllm: 0.25}
  by: software
  source: >-
    How much is left of the stalls that prompts arriving one by one would cause in a pipeline.
    Under a steady load, requests come in waves. An estimate.
request_us:
  value: 5000
  by: software
  spread: 0.5
  scope_spread: 2.0
  source: The front end's time for a request, from its socket to the scheduler and back. An estimate.
tokenise_us:
  value: 1
  by: software
  spread: 0.5
  source: The same for each token of its prompt. A fast tokenizer reads about a million a second.
first_token_passes:
  value: 1.5
  by: software
  spread: 0.3
  source: Steps that a new request waits for, the rest of one under way and one already scheduled.
first_token_prompts:
  value: 0.7
  by: software
  spread: 0.4
  scope_spread: 0.3
  source: The prompts that come in the same wave, and share its pass or go before it. An estimate.
burst_share:
  value: 0.05
  by: software
  spread: 0.4
  scope_spread: 1.0
  source: The share of the other prompts in flight that a new one queues behind. An estimate.
runtime_gib:
  value: {default: 2.5, vllm: 1.9, builtin: 1.2}
  by: software
  scope_spread: 0.25
  affects: memory
  source: >-
    The CUDA context, CUDA graphs and workspaces on a lone GPU. vLLM's is from its start-up logs, and
    the others are estimates.

# llama.cpp's passes are priced from a card's data sheet, and not from the tables of kernels.
gguf_read_share:
  value: 0.88
  by: generation
  spread: 0.08
  scope_spread: 0.04
  most: 1.0
  source: Of a GPU's rated bandwidth. It is the slope of a token's time between files of two sizes.
gguf_matmul_share:
  value: 0.75
  by: generation
  spread: 0.2
  scope_spread: 0.15
  source: Of a GPU's 16-bit peak, in a prompt. An estimate.
gguf_core_gb_per_second:
  value: {default: 13, apple: 16}
  by: generation
  source: >-
    The most rated bandwidth that one multiprocessor keeps busy. It holds back cards with HBM, which
    read little faster than a GeForce in XiongjieDai's runs.
gguf_core_tflops:
  value: {default: 1.0, hopper: 1.4, blackwell: 1.3, apple: 2}
  by: generation
  source: >-
    Likewise for arithmetic. Its kernels scale each block of weights on the ordinary cores, so in the
    same runs an A40 or an A100 does no more for each multiprocessor than an RTX 3090.
gguf_attention_share:
  value: 0.45
  by: generation
  source: >-
    Of a GPU's bandwidth while decoding, and of the matmuls' rate in a prompt. From llama.cpp's
    benches/mac-m2-ultra, with and without 32,768 tokens in the cache.
gguf_unpack_flops:
  value: 4
  by: generation
  spread: 0.5
  source: The work of unpacking one quantised weight. It shows on GPUs with few cores. An estimate.
gguf_expert_idle_tokens:
  value: 32
  by: generation
  spread: 0.5
  source: The places that an expert's tokens leave empty in a tile of its kernel. An estimate.
gguf_block_us:
  value: {default: 45, apple: 90}
  by: generation
  spread: 0.3
  scope_spread: 0.15
  source: What a block's twenty or so kernels take on a GPU, however little they do. An estimate.
gguf_routing_us:
  value: {default: 25, apple: 50}
  by: generation
  spread: 0.4
  source: The same for those that pick and sum its experts. An estimate.
gguf_cpu_block_us:
  value: 50
  by: generation
  spread: 0.6
  source: The hand-overs and barriers of a block that has weights in RAM. An estimate.
gguf_ram_share:
  value: 0.85
  by: generation
  spread: 0.12
  most: 1.0
  source: Of the bandwidth of RAM that is rated 50 GB/s. Published readings were 0.65, 0.88 and 0.92.
gguf_ram_falloff:
  value: 0.15
  by: generation
  spread: 0.5
  most: 0.5
  source: >-
    The power by which that share falls as the rating rises, since the links between the cores and
    the memory keep up less and less. An estimate.
gguf_thread_gflops:
  value: 55
  by: generation
  spread: 0.4
  source: One core's rate on quantised weights. A Ryzen 9 7950X's 16 cores read prompts at 52 each.
gguf_link_share:
  value: 0.7
  by: generation
  spread: 0.2
  most: 1.0
  source: Of the PCIe link's rate, as weights are copied for a prompt. An estimate.

# What `autotune calibrate` learns of a user's own site from a few runs. The shipped fit holds them.
site_time_factor:
  value: 1.0
  by: software
  site_spread: 0.12
  source: Multiplies the time of every pass.
time_range_factor:
  value: 1.0
  by: software
  source: Multiplies the width of a throughput's range.
