#!/bin/sh
# Colossal-AI issue 124 ran a 4B GPT on 8 A100s under each kind of tensor parallelism, DeepSpeed and
# PatrickStar, and half the cells of its table were OOM or invalid. This predicts that table, with
# the issue's own settings, and needs no GPU.
set -eu

autotune search --model gpt-4b --gpus 8 --gpu a100-40gb --global-batch 8,16,128 \
    --precision fp16 --attention eager --recompute full --accumulation 1 --trials 0
