#!/bin/sh
# Finds the fastest Trainer settings for train.py on two CPU ranks, and exports them.
# Further arguments go to `autotune search`. Paste the line that it prints last, in this folder.
set -eu

autotune search --study fine-tune --model distilbert/distilgpt2 --lora-rank 8 \
    --device cpu --gpus 2 --global-batch 4 --seq-len 32 --trials 3 "$@" \
    -- torchrun --nproc-per-node {gpus} "$(dirname "$0")/train.py" {training_args}

autotune export fine-tune --to transformers
