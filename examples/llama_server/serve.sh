#!/bin/sh
# A common way to run a 17 GiB model on a 12 GB card: every expert stays in RAM.
llama-server -hf unsloth/Qwen3-30B-A3B-GGUF:Q4_K_M -ngl 99 --cpu-moe -c 16384 --jinja
