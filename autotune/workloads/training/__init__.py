"""The parts of the built-in training workload, which `autotune.workloads.train` runs.

The same code runs on CUDA with NCCL and on a CPU with gloo, with gradient clipping and a real
optimizer. `frameworks/builtin.py` says what it refuses.

On torch it is DDP at `zero` 0, FSDP2 above that, and torch's own 1F1B schedules. On DeepSpeed it is
the real engine, from the JSON that the export writes. Our model has both families, grouped queries,
QK norms, biases, a sliding window and dropless experts, but no dropout. Its tensor parallelism uses
plain collectives and not DTensor, so that DeepSpeed runs the same layers.

These only stand in for the real thing:

- ZeRO-1 on torch is FSDP2 that gathers and reduces once a step.
- `cp` gathers all keys and values, and 2d gathers the blocks that SUMMA broadcasts in turn.
- Our model's fused losses are ordinary operations on a chunk of tokens at a time. Those of a
  transformers model are Liger's, which need a GPU and the package liger-kernel.

Each rank makes only its own layers, so it holds a whole model only where the layout keeps one.
AutoTP below ZeRO-3 is the exception, as in a real run. Offload on GPUs compiles DeepSpeed's CPU
Adam once, into ~/.cache/autotune.

Peak memory is the largest over the ranks, from the end of start-up. On a GPU it is torch's peak
reserved memory plus what the device holds outside torch. On a CPU it is the peak resident memory,
less the loaded libraries.

tests/workloads holds each layout's losses and gradient norms to those of one process, and our
logits to those of transformers' models. No test runs `compile` or `activation_offload`.
"""
