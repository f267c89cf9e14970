title: a Megatron-like framework
source: as Megatron
searched: false
code: {gpt: megatron, llama: megatron}
states:
  - {when: {precision: [fp32]}, weights: 4, gradients: 4}
  - {when: {precision: [fp16]}, weights: 2, gradients: 2, master: 4, step: 4}
  - {weights: 2, gradients: 4, master: 4}
pads_vocabulary: true
splits_sends: true
default_targets: [megatron, torch]
preference: 8
