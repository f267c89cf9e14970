title: TensorRT-LLM
fp8_kv: true
nvidia_only: true
aliases: [tensorrt-llm, tensorrt, trt-llm]
mpi: true
