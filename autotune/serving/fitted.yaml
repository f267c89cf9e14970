# Written by `autotune calibrate`. Pass this file with --profile.
format: 1
serving:
  fitted_on: [ada/llamacpp, ada/trtllm, ampere/fastertransformer, ampere/llamacpp, ampere/trtllm, ampere/vllm,
    blackwell/trtllm, blackwell/vllm, cdna3/sglang, cdna3/vllm, hopper/llamacpp, hopper/sglang, hopper/trtllm,
    hopper/vllm]
  constants:
    sustained_clock: {default: 1.044, cpu: 1.076, ada: 1.057, ampere: 1.054, blackwell: 1.055, cdna3: 1.039,
      hopper: 1.026}
    matmul_share: {default: 1.0, fastertransformer: 0.9127, llamacpp: 0.6033, sglang: 1.002, trtllm: 1.015,
      vllm: 0.9949}
    read_share: {default: 1.016, llamacpp: 0.9189, fastertransformer: 1.014, sglang: 1.012, trtllm: 1.023,
      vllm: 0.9958}
    kv_read_share: {default: 0.9706, llamacpp: 0.6844, builtin: 0.6794, fastertransformer: 0.9662, sglang: 0.9656,
      trtllm: 0.9795, vllm: 0.9479}
    expert_share: {default: 1.045, sglang: 1.003, trtllm: 1.188, vllm: 1.042}
    expert_read_share: {default: 1.252}
    collective_share: {default: 0.8677, fastertransformer: 0.8566, sglang: 0.8899, trtllm: 0.8785, vllm: 0.814}
    layer_kernels: {default: 4.618, fastertransformer: 11.18, llamacpp: 14.95, builtin: 18.47, sglang: 4.646,
      trtllm: 4.512, vllm: 5.046}
    routing_kernels: {default: 1.85, sglang: 1.892, trtllm: 1.676, vllm: 1.876}
    activation_passes: {default: 1.053, llamacpp: 2.084, builtin: 2.105, fastertransformer: 1.09, sglang: 0.9885,
      trtllm: 1.087, vllm: 1.082}
    logit_passes: {default: 4.09}
    eager_layer_us: {default: 328.0, fastertransformer: 87.75, llamacpp: 109.3, sglang: 326.0, trtllm: 430.1,
      vllm: 314.7}
    eager_routing_us: {default: 167.3, llamacpp: 33.46, sglang: 167.8, trtllm: 168.0, vllm: 152.6}
    step_us: {default: 278.9, builtin: 111.5, fastertransformer: 339.3, llamacpp: 229.1, sglang: 278.2,
      trtllm: 284.6, vllm: 302.2}
    sequence_us: {default: 7.102, llamacpp: 132.4, builtin: 1.42, fastertransformer: 7.415, sglang: 7.24,
      trtllm: 8.406, vllm: 7.669}
    host_step_us: {default: 1886.0, builtin: 134.7, fastertransformer: 2133.0, llamacpp: 1884.0, sglang: 1821.0,
      trtllm: 1904.0, vllm: 2027.0}
    host_sequence_us: {default: 29.55, builtin: 0.7387, fastertransformer: 33.65, llamacpp: 29.55, sglang: 29.3,
      trtllm: 29.39, vllm: 31.65}
    hand_over_us: {default: 66.16}
    request_us: {default: 7544.0, sglang: 7771.0, trtllm: 7347.0, vllm: 7374.0}
    tokenise_us: {default: 1.972}
    first_token_passes: {default: 1.587}
    first_token_prompts: {default: 1.255, sglang: 1.453, trtllm: 1.389, vllm: 1.164}
    burst_share: {default: 0.08445, sglang: 0.1544, trtllm: 0.07654, vllm: 0.06148}
    runtime_gib: {default: 2.253, vllm: 1.712, llamacpp: 0.7209, builtin: 1.081}
