# How each engine schedules and stores. What it costs is in constants.yaml.
#   continuous    requests join a running batch. Otherwise one batch runs from start to end
#   paged         requests wait while the KV cache is full. Otherwise all the batch's KV must fit
#   fp8_kv        fp8 weights come with an fp8 KV cache unless the user says otherwise
#   whole_prefill a batch's prompts go through in one pass, unless there is a pipeline to fill
#   tp_with_pp    one replica may use both
#   micro_batches the stages of a pipeline decode different parts of the batch at once
#   most_batch    the largest max_batch that a search proposes
#   nvidia_only   it does not run on AMD's GPUs
#   quantises     the precisions that it makes from a 16-bit checkpoint as it loads
vllm: {title: vLLM, fp8_kv: true, quantises: [fp8, int8]}
trtllm: {title: TensorRT-LLM, fp8_kv: true, nvidia_only: true, aliases: [tensorrt-llm, tensorrt, trt-llm]}
sglang: {title: SGLang, quantises: [fp8]}
llamacpp:
  title: llama.cpp
  paged: false
  tp_with_pp: false
  micro_batches: false
  most_batch: 256
  aliases: [llama.cpp, llama-cpp]
fastertransformer: {title: FasterTransformer, continuous: false, paged: false, whole_prefill: true}
builtin: {title: the built-in decoder, continuous: false, paged: false, aliases: [torch]}
other: {title: a generic engine}
