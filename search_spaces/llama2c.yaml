# Which build of llama2.c, on how many threads? Run it in a checkout of karpathy/llama2.c:
#   autotune tune llama2c --set checkpoint=stories110M.bin
# docs/tune.md describes every key.

# Every target writes ./run, so each build is copied to a folder of its own.
setup:
  - [make, "{build}"]
  - [cp, run, "{folder}/run"]
# -t is the temperature: at 0, every run generates the same text.
command: ["{folder}/run", "{checkpoint}", -t, 0, -n, 128]

knobs:
  build: [run, runfast, runomp]
  threads: {values: [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64], env: OMP_NUM_THREADS}
  checkpoint: stories15M.bin
constraints:
  - build == "runomp" or threads == 1
  - threads <= cpus
default: {build: run, threads: 1}

metric: {name: tokens_per_second, regex: 'achieved tok/s: (\S+)', stream: stderr}
direction: maximize
