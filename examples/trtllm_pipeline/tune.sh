#!/bin/sh
# TensorRT-LLM issue 1819: Llama-2-7B on 4 A100s, where pipeline parallelism barely helped.
# The table and the reason need no GPU. With idle A100s and trtllm-serve, it goes on to measure.
# To see a pipeline scale, add: --concurrency 64
autotune inference --model llama-2-7b --gpus 4 --gpu a100-40gb --engine trtllm \
    --input-tokens 26 --output-tokens 1000 --concurrency 16 --pp 1,2,4 "$@"
