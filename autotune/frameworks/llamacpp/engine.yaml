title: llama.cpp
paged: false
tp_with_pp: false
micro_batches: false
most_batch: 256
aliases: [llama.cpp, llama-cpp]
step_tokens: 512
table_on_host: true
int4_size: 1.17  # Q4_K_M has about 4.85 bits a weight
