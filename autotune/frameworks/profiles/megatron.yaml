title: Megatron
source: NVIDIA/Megatron-LM d98e8a64, training/arguments.py, docs/user-guide/features
fp8: true
code: {gpt: megatron, llama: transformer-engine}
runs:
  tp_mode: [1d]
  zero: [0, 1]
  offload: [none, optimizer]
states:
  - {when: {precision: [fp32]}, weights: 4, gradients: 4}
  - {when: {precision: [fp16]}, weights: 2, gradients: 2, master: 4, step: 4}
  - {weights: 2, gradients: 4, master: 4}
pads_vocabulary: true
splits_sends: true
repeats_kv_heads: true
targets: [megatron]
uneven_chunks: true
experts_need_sequence_parallel: true
preference: 2
