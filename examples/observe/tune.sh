#!/bin/sh
# Tunes train.py as it stands, and prints the arguments to change in it.
# Further arguments go to `autotune search`.
set -eu

autotune search --study observe "$@" -- python "$(dirname "$0")/train.py"
autotune export observe --to baseline
