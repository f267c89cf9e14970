title: Colossal-AI
source: hpcaitech/ColossalAI 0.5.0, booster/plugin, legacy/{context,nn/layer}
kernels: torch
code: {gpt: colossalai, llama: colossalai}
runs:
  cp: [1]
  ep: [1]
  recompute: [none, full]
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
  tp_overlap: [false]
  fused_loss: [none]
  attention_kernel: [fa2]
states:
  - {when: {precision: [fp32]}, weights: 4, gradients: 4}
  # Gemini writes each gradient over its 16-bit weight, unless it has to accumulate them.
  - {when: {zero: [3], accumulates: [false]}, weights: 2, master: 4}
  - {when: {zero: [3]}, weights: 2, gradients: 2, master: 4}
  # The legacy engine runs torch's AMP: fp32 weights and gradients, and 16-bit casts.
  - {when: {tp_mode: [2d, 2.5d, 3d]}, weights: 2, gradients: 4, master: 4}
  - {weights: 2, gradients: 2, master: 4, step: 4}
targets: [colossalai]
needs_full_pipeline: true
preference: 5
