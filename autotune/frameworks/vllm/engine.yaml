title: vLLM
fp8_kv: true
quantises: [fp8, int8]
worker_flag: --headless
kv_pool: vllm
ep: all
attention_dp: any
custom_all_reduce: true
