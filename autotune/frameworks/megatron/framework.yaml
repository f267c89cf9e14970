title: Megatron
source: Megatron Core 0.21.0, training/arguments.py, core/transformer/transformer_config.py
code: {gpt: megatron, llama: transformer-engine}
runs:
  tp_mode: [1d]
  zero: [0, 1]
  offload: [none, optimizer]
  optimizer: [adamw, adamw-bf16-moments, muon]
  implementation: [native]
  fused_loss: [none, cross_entropy]
  attention_kernel: [fa2, fa3, fa4]
  compile: [false]
  fp8_recipe: [tensorwise, delayed, blockwise, mxfp8]
why_not:
  zero: Megatron's distributed optimizer is ZeRO-1, not ZeRO-{}
  offload: Megatron offloads the optimizer, but not the weights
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
