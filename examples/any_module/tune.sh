#!/bin/sh
# Plans a CNN for 8 GPUs without one, and then trains it for real on two CPU ranks.
set -e
model="$(dirname "$0")/train.py:build"
autotune search --model "$model" --gpus 8 --gpu a100-40gb --global-batch 4096 --framework torch --trials 0
autotune search --model "$model" --gpus 2 --device cpu --global-batch 16 --framework torch --trials 2
