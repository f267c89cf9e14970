title: vLLM
fp8_kv: true
quantises: [fp8, int8]
worker_flag: --headless
