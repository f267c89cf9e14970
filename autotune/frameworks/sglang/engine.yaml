title: SGLang
quantises: [fp8]
kv_pool: sglang
ep: any
attention_dp: any
batch_per_stage: true
mixed_steps: false
custom_all_reduce: true
