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
  accumulation: [1]
  recompute: [none, full]
  sequence_parallel: [false]
  precision: [bf16, fp16, fp32]
  optimizer: [adamw]
  mtp_layers: []
  dp_shard: []
  recompute_layers: []
  implementation: [native]
  compile: [false]
  cuda_graphs: [none]
  activation_offload: [false]
  routing: [learned]
  dp_overlap: [true]
  fused_loss: [none]
  attention_kernel: [sdpa]
why_not:
  tp: &data_parallel PatrickStar has data parallelism only
  pp: *data_parallel
  zero: &offloads PatrickStar always shards and offloads everything (zero 3, offload full)
  offload: *offloads
  accumulation: PatrickStar's gradients overwrite its weights, so none accumulate
states:
  - {weights: 2, master: 4}
fills_gpu: true
targets: [patrickstar]
preference: 6
