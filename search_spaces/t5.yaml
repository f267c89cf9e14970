# Which batch size and Python interpreter translate fastest, with BLEU held? Run it beside a script
# that prints a result table, such as examples/t5/translate.py:
#   autotune tune t5 --set python=python3.11,python3.12 --set batch=64,128
# docs/tune.md describes every key.

command: ["{python}", "{script}", --batch, "{batch}"]

knobs:
  python: [python3]  # each needs the script's packages
  batch: [4, 16]
  script: translate.py

# These are the columns of fastseq's tab-separated table. Where a benchmark writes that to a file,
# add `file: NAME` to both: its last row is read.
metric: {name: samples_per_second, column: Throughput(samples/s)}
direction: maximize
# Held to the first setting's BLEU. Add `expected: 27.4` to hold it to a published score.
guard: {name: bleu, column: Bleu, tolerance: 0.5, direction: maximize}
