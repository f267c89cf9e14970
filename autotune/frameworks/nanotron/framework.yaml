title: nanotron
source: huggingface/nanotron 67c5ebb6, optim/gradient_accumulator.py, models/llama.py
searched: false
code: {gpt: nanotron, llama: nanotron}
runs:
  tp_mode: [1d]
  virtual_stages: [1]
  zero: [0, 1]
  offload: [none]
  precision: [bf16, fp16, fp32]
  optimizer: [adamw]
  mtp_layers: []
  dp_shard: []
  implementation: [native]
states:
  - {when: {precision: [fp32]}, weights: 4, gradients: 4}
  - {weights: 2, gradients: 6, master: 4}  # fp32 sums beside the 16-bit gradients
default_targets: [megatron, torch]
preference: 7
