#!/bin/sh
# Threads help a large batch and may do nothing for a small one, so each batch gets its own answer.
# The study goes under studies/ in this example's folder.
cd "$(dirname "$0")" && autotune tune matrixmultiply "$@"
