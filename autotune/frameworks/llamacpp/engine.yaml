title: llama.cpp
paged: false
tp_with_pp: false
micro_batches: false
most_batch: 256
aliases: [llama.cpp, llama-cpp]
step_tokens: 512
offloads: true
