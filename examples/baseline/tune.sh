#!/bin/sh
# Reads train.sh and the DeepSpeed config that it names, writes faster copies of both into tuned/,
# and trains with those. Further arguments go to `autotune search`: --trials 0 only predicts.
set -eu
here=$(dirname "$0")

autotune search --study baseline --baseline "$here/train.sh" --device cpu "$@"
autotune export baseline --to baseline --output tuned

cp -R "$here/train.py" "$here/model" tuned/
sh tuned/train.sh
