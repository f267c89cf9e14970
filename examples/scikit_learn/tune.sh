#!/bin/sh
# More joblib workers, or more BLAS threads in each? The script is not changed for the search.
autotune threads "$@" -- python "$(dirname "$0")/fit.py"
