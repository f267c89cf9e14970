# Written by `autotune calibrate`. Pass this file with --profile.
format: 1
serving:
  fitted_on: [ada/llamacpp, ada/trtllm, ampere/fastertransformer, ampere/llamacpp, ampere/trtllm, ampere/vllm,
    blackwell/trtllm, blackwell/vllm, cdna3/sglang, cdna3/vllm, hopper/llamacpp, hopper/sglang, hopper/trtllm,
    hopper/vllm]
  constants:
    sustained_clock: {default: 1.092, cdna2: 0.9285, cdna3: 0.9239, cdna4: 0.9831, ada: 1.109, ampere: 1.072,
      blackwell: 1.093, hopper: 1.11}
    sustained_reads: {default: 1.0, cdna2: 0.85, cdna3: 0.8472, cdna4: 0.9, ada: 1.012, ampere: 0.9989,
      blackwell: 0.9962, hopper: 0.9574}
    gpu_floor_factor: {default: 1.0, cdna2: 1.8, cdna3: 1.86, cdna4: 1.4, ada: 0.8895, ampere: 1.189,
      blackwell: 0.8644, hopper: 1.093}
    floor_factor: {default: 0.9579, fastertransformer: 0.9948, llamacpp: 0.9472, sglang: 0.9653, trtllm: 0.8251,
      vllm: 0.9923}
    lockstep_factor: {default: 1.156}
    matmul_share: {default: 1.0, fastertransformer: 0.9135, llamacpp: 0.6022, sglang: 1.008, trtllm: 1.001,
      vllm: 0.9985}
    read_share: {default: 0.9832, llamacpp: 1.08, fastertransformer: 0.9852, sglang: 0.982, trtllm: 0.991,
      vllm: 0.9722}
    kv_read_share: {default: 1.016, llamacpp: 0.7122, builtin: 0.7109, fastertransformer: 1.018, sglang: 1.009,
      trtllm: 1.028, vllm: 1.014}
    expert_share: {default: 1.049, sglang: 1.024, trtllm: 1.121, vllm: 1.047}
    expert_skew: {default: 1.397}
    collective_share: {default: 0.8429, fastertransformer: 0.8351, sglang: 0.8665, trtllm: 0.8206, vllm: 0.8003}
    layer_kernels: {default: 4.787, fastertransformer: 11.38, llamacpp: 14.08, builtin: 19.15, sglang: 4.76,
      trtllm: 4.744, vllm: 5.084}
    routing_kernels: {default: 1.971, sglang: 2.002, trtllm: 1.938, vllm: 1.951}
    activation_passes: {default: 1.041, llamacpp: 2.125, builtin: 2.082, fastertransformer: 1.081, sglang: 0.9632,
      trtllm: 1.073, vllm: 1.058}
    logit_passes: {default: 4.079}
    eager_layer_us: {default: 249.2, fastertransformer: 80.01, llamacpp: 99.68, sglang: 251.6, trtllm: 272.8,
      vllm: 245.7}
    eager_routing_us: {default: 146.1, llamacpp: 48.7, sglang: 146.3, trtllm: 146.6, vllm: 140.0}
    step_us: {default: 271.1, builtin: 108.5, fastertransformer: 321.6, llamacpp: 245.4, sglang: 261.4,
      trtllm: 277.8, vllm: 283.8}
    sequence_us: {default: 7.574, llamacpp: 147.0, builtin: 1.515, fastertransformer: 7.863, sglang: 7.936,
      trtllm: 9.044, vllm: 7.962}
    host_step_us: {default: 2034.0, builtin: 145.3, fastertransformer: 2251.0, llamacpp: 2034.0, sglang: 2004.0,
      trtllm: 2055.0, vllm: 2209.0}
    host_sequence_us: {default: 31.54, builtin: 0.7885, fastertransformer: 35.96, llamacpp: 31.54, sglang: 31.3,
      trtllm: 28.79, vllm: 33.85}
    hand_over_us: {default: 70.79}
    request_us: {default: 16460.0, sglang: 36200.0, trtllm: 49290.0, vllm: 15160.0}
    tokenise_us: {default: 1.769}
    first_token_passes: {default: 1.572}
    first_token_prompts: {default: 0.6654, sglang: 0.7415, trtllm: 0.6898, vllm: 0.6703}
    burst_share: {default: 0.06311, sglang: 0.3792, trtllm: 0.05543, vllm: 0.05123}
    runtime_gib: {default: 2.253, vllm: 1.712, llamacpp: 0.7208, builtin: 1.081}
