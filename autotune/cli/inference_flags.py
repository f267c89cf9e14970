"""The flags of a serving job and layout, which `inference` and `estimate` share."""

from autotune.cli.options import Flag, Group

JOB = Group(
    "Serving",
    (
        Flag("engine", "NAME", "vllm (the default), trtllm, sglang, llamacpp or builtin."),
        Flag("input_tokens", "N", "Length of a prompt."),
        Flag("output_tokens", "N", "Tokens generated for a request."),
        Flag("precision", "NAME", "Of the weights: bf16, fp16, fp32, fp8, int8 or int4."),
        Flag("weight_bits", "N", "8 or 4: the same as --precision int8 or int4."),
        Flag("kv_precision", "NAME", "Of the KV cache: bf16, fp16, fp32 or fp8."),
        Flag("max_ttft_ms", "MS", "Limit on the mean time to the first token."),
        Flag("max_tpot_ms", "MS", "Limit on the mean time for each later token."),
        Flag("request_rate", "X", "Requests a second to hold; also finds the fewest GPUs."),
    ),
)
LAYOUT_FLAGS = (
    Flag("tp", "N", "GPUs that share each layer."),
    Flag("pp", "N", "Pipeline stages."),
    Flag("replicas", "N", "Copies of the model."),
    Flag("max_batch", "N", "Sequences in flight on one replica, over all its stages."),
    Flag("concurrency", "N", "Sequences in flight over all replicas."),
)
