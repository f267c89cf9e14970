# Written by `autotune calibrate`. Pass this file with --profile.
format: 1
training:
  fitted_on: [ampere/colossalai, ampere/deepspeed, ampere/megatron, ampere/megatron-deepspeed, ampere/torch,
    blackwell/megatron, hopper/nanotron, hopper/torch, volta/deepspeed, volta/megatron, volta/megatron-deepspeed]
  constants: {}
