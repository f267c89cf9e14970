#!/bin/sh
# T5's speed by batch size and interpreter. A setting that loses BLEU is rejected, however fast.
# To compare interpreters, add: --set python=python3.11,python3.12
autotune tune t5 --set script="$(dirname "$0")/translate.py" "$@"
