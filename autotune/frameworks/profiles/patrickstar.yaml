title: PatrickStar
source: Tencent/PatrickStar 2384535, INSIDE.md
unmaintained: PatrickStar has had no code change since March 2022, and trains in fp16 only
kernels: torch
code: {gpt: plain, llama: plain}
runs:
  tp_mode: [1d]
  tp: [1]
  pp: [1]
  virtual_stages: [1]
  cp: [1]
  ep: [1]
  zero: [3]
  offload: [full]
  accumulation: [1]  # gradients overwrite the weights
  recompute: [none, full]
  sequence_parallel: [false]
states:
  - {weights: 2, master: 4}
fills_gpu: true
targets: [patrickstar]
preference: 6
