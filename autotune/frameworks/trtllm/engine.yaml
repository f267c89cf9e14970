title: TensorRT-LLM
fp8_kv: true
nvidia_only: true
aliases: [tensorrt-llm, tensorrt, trt-llm]
mpi: true
ep: any
attention_dp: all
batch_per_stage: true
custom_all_reduce: true
step_choices: [2048, 4096, 8192, 16384]
