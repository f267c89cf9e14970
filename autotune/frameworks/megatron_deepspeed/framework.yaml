title: Megatron-DeepSpeed
source: deepspeedai/Megatron-DeepSpeed; DeepSpeed 0.20.3, runtime/bf16_optimizer.py
unmaintained: Megatron-DeepSpeed imports deepspeed.compression, which DeepSpeed 0.20 has dropped
code: {gpt: megatron, llama: megatron}
runs:
  tp_mode: [1d]
  virtual_stages: [1]
  cp: [1]
  ep: [1]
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
  - {when: {precision: [fp32], zero: [0]}, weights: 4, gradients: 4}
  - {when: {precision: [fp32]}, weights: 4, gradients: 4, master: 4}
  # Its bf16 optimizer accumulates in fp32 beside the 16-bit gradients.
  - {when: {precision: [bf16], zero: [0, 1], offload: [none]}, weights: 2, gradients: 6, master: 4}
  - {weights: 2, gradients: 2, master: 4, step: 4}
bucket_elements: 5.0e+8
step_elements: 1.0e+9
pads_vocabulary: true
splits_sends: true
targets: [megatron-deepspeed]
preference: 4
