#!/bin/sh
# Reads serve.sh, finds the fastest placement on an RTX 3060, and writes the changed line into tuned/.
# It downloads nothing. To measure the finalists on your own machine, name your file instead:
#     autotune inference --model Qwen3-30B-A3B-Q4_K_M.gguf --max-model-len 16384
set -eu
here=$(dirname "$0")

autotune inference --study llama-server --baseline "$here/serve.sh" --model qwen3-30b-a3b \
    --gpu rtx-3060 --gpus 1 --ram "DDR4-3200 x2, 32 GB" --input-tokens 4000 "$@"
autotune export llama-server --to baseline --output tuned
