title: SGLang
fp8_kv: true
quantises: [fp8]
kv_pool: sglang
ep: any
attention_dp: any
batch_per_stage: true
mixed_steps: false
custom_all_reduce: true
step_choices: [2048, 4096, 8192, 16384]
