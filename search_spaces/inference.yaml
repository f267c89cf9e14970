# What `autotune inference` searches. Copy this file, replace `any` with a value or a list, as in
# `tp: [1, 2, 4]`, and pass it as --space. A line that is left out keeps its meaning here, and a
# flag such as --tp 2 overrides its line.

# GPUs that share each layer, and pipeline stages. `any` takes the pairs whose product divides the
# GPUs or is a power of two.
tp: any
pp: any

# For a model with experts: groups of the tp GPUs that each hold their own experts, and groups that
# each run attention for their own requests. `any` takes 1, all of tp, and what the model calls for.
ep: any
attention_dp: any

# The most tokens in one pass. `any` is the engine's default for the GPU, unless 2048, 4096, 8192 or
# 16384 is predicted to do better.
max_batched_tokens: any

# Copies of the model. `any` is as many as there is room for, or as a request rate needs.
replicas: any

# The most sequences that one replica runs. `any` goes up to what the KV cache holds, or 1024 for
# each copy of attention, and includes the largest batch that keeps the latency limits.
max_batch: any

# Sequences in flight over all replicas. `any` is replicas x max_batch. Given a list, the best
# layout for each is reported.
concurrency: any

# For llama.cpp. `any` takes the most layers and experts that the GPUs have room for, and half,
# three quarters or all of the cores, where their number is known. Its `concurrency: any` is one
# request at a time, unless a rate, a latency limit or `max_batch` is given.
gpu_layers: any
cpu_moe_layers: any
threads: any
