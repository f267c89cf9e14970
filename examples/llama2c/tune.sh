#!/bin/sh
# "runomp is slower than runfast": which build, and how many threads?
# Set LLAMA2C to a checkout of karpathy/llama2.c. Without one, the stand-in beside this is built.
set -e
sources=${LLAMA2C:-$(dirname "$0")}

mkdir -p llama2c-builds
cp "$sources/run.c" "$sources/Makefile" llama2c-builds
for build in runfast runomp; do
    make -s -C llama2c-builds $build
    mv llama2c-builds/run llama2c-builds/$build  # every target writes ./run
done

autotune threads --engine llama2c \
    --binary llama2c-builds/runfast --binary llama2c-builds/runomp "$@"
