title: DeepSpeed
source: deepspeedai/DeepSpeed 0.20.3, runtime/{engine,config}.py, runtime/zero, runtime/pipe
runs_transformers_models: true
runs_on_cpu: true
stops_recomputing_early: true
kernels: torch
code: {gpt: plain, llama: plain}
runs:
  tp_mode: [1d]
  virtual_stages: [1]
  ep: [1]
  recompute: [none, full]
  sequence_parallel: [false]
  precision: [bf16, fp16, fp32]
  optimizer: [adamw, adamw-bf16, adamw-8bit, adafactor, muon]
  mtp_layers: []
  dp_shard: []  # MiCS is gone from 0.20, and ZeRO++ still shards the optimizer over all ranks
  cp_mode: [ulysses]
  cuda_graphs: [none]
  routing: [learned]
  tp_overlap: [false]
states:
  - {when: {precision: [fp32], zero: [0]}, weights: 4, gradients: 4}
  - {when: {precision: [fp32]}, weights: 4, gradients: 4, master: 4}
  - {weights: 2, gradients: 2, master: 4, step: 4}
bucket_elements: 5.0e+8  # reduce_bucket_size
step_elements: 1.0e+9  # sub_group_size, at stage 3
targets: [deepspeed, transformers, accelerate, trl]
default_targets: [trl, deepspeed]
preference: 1
