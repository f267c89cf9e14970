title: vLLM
fp8_kv: true
quantises: [fp8]  # its int8 narrows only the experts (config/quantization.py)
worker_flag: --headless
kv_pool: vllm
ep: all
attention_dp: any
custom_all_reduce: true
step_choices: [2048, 4096, 8192, 16384]
on_by_default: (enable|async)[-_].*
