"""`autotune inference`."""

from autotune.cli.options import (
    HARDWARE,
    MODEL,
    PROFILE,
    SLURM,
    STUDY,
    Flag,
    Group,
    Json,
    UserCommand,
    with_flags,
)

SERVING = Group(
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
        PROFILE,
    ),
)
SERVING_LAYOUT = Group(
    "Pin a setting (--tp 2) or narrow it (--tp 1,2)",
    (
        Flag("tp", "N", "GPUs that share each layer."),
        Flag("pp", "N", "Pipeline stages."),
        Flag("replicas", "N", "Copies of the model."),
        Flag("max_batch", "N", "Sequences in flight on one replica, over all its stages."),
        Flag("concurrency", "N", "Sequences in flight over all replicas."),
        Flag("space", "FILE", "A search space in place of the default one."),
    ),
)
_TRIALS = Group(
    "Trials",
    (
        Flag("benchmark", "NAME", "engine or builtin. Default: the engine's, where installed."),
        Flag("metric_regex", "REGEX", "Finds output tokens a second in your command's output."),
    ),
)


@with_flags(MODEL, HARDWARE, SERVING, SERVING_LAYOUT, STUDY, _TRIALS, SLURM)
def command(user_command: UserCommand = None, as_json: Json = False, **values: str | None) -> None:
    """Find the fastest way to serve a model, and say why.

    Predicts every split by tensor and pipeline parallelism, number of replicas and batch. Where
    the GPUs are idle and the engine is installed it then measures the most promising, by default
    within 6 trials and an hour. --trials 0 only predicts.

    Example: autotune inference --model llama-2-7b --gpus 4 --gpu a100-40gb --concurrency 16
    """
    from autotune.api.inference import run_inference
    from autotune.cli.answering import answer
    from autotune.serving.layout import describe_with_batch

    answer(
        lambda: run_inference(values, command=user_command or None, measure_if_able=True),
        as_json=as_json,
        describe_settings=describe_with_batch,
    )
