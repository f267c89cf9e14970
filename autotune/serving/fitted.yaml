# Written by `autotune calibrate`. Pass this file with --profile.
format: 2
serving:
  fitted_on: [ada/llamacpp, ada/trtllm, ampere/fastertransformer, ampere/llamacpp, ampere/trtllm, ampere/vllm,
    blackwell/trtllm, blackwell/vllm, cdna3/sglang, cdna3/vllm, hopper/llamacpp, hopper/sglang, hopper/trtllm,
    hopper/vllm]
  constants:
    sustained_clock: {default: 1.091, cdna2: 0.9269, cdna3: 0.9225, cdna4: 0.9815, ada: 1.107, ampere: 1.068,
      blackwell: 1.093, hopper: 1.094}
    sustained_reads: {default: 1.0, cdna2: 0.85, cdna3: 0.8473, cdna4: 0.9, ada: 1.011, ampere: 0.9972,
      blackwell: 0.9996, hopper: 0.9694}
    gpu_floor_factor: {default: 1.0, cdna2: 1.8, cdna3: 1.86, cdna4: 1.4, ada: 0.8924, ampere: 1.177,
      blackwell: 0.9964, hopper: 1.269}
    floor_factor: {default: 1.107, fastertransformer: 1.352, llamacpp: 1.103, sglang: 1.108, trtllm: 1.06,
      vllm: 1.147}
    helper_share: {default: 0.4344, llamacpp: 0.4025, sglang: 0.4556, trtllm: 0.4008, vllm: 0.4242}
    lockstep_factor: {default: 1.156}
    matmul_share: {default: 1.0, fastertransformer: 0.9128, llamacpp: 0.6022, sglang: 1.006, trtllm: 1.008,
      vllm: 0.9966}
    read_share: {default: 1.0, llamacpp: 1.098, fastertransformer: 1.005, sglang: 1.0, trtllm: 1.008,
      vllm: 0.9973}
    kv_read_share: {default: 1.012, llamacpp: 0.7097, builtin: 0.7087, fastertransformer: 1.016, sglang: 1.011,
      trtllm: 1.021, vllm: 1.007}
    expert_share: {default: 1.032, sglang: 1.011, trtllm: 1.12, vllm: 1.027}
    expert_skew: {default: 1.363}
    collective_share: {default: 0.8588, fastertransformer: 0.8543, sglang: 0.8779, trtllm: 0.8209, vllm: 0.8214}
    layer_kernels: {default: 4.481, fastertransformer: 10.53, llamacpp: 13.34, builtin: 17.93, sglang: 4.432,
      trtllm: 4.432, vllm: 4.654}
    routing_kernels: {default: 2.035, sglang: 2.063, trtllm: 2.019, vllm: 2.055}
    activation_passes: {default: 1.054, llamacpp: 2.146, builtin: 2.109, fastertransformer: 1.095, sglang: 1.001,
      trtllm: 1.076, vllm: 1.056}
    logit_passes: {default: 4.054}
    eager_layer_us: {default: 254.5, fastertransformer: 81.61, llamacpp: 101.8, sglang: 253.4, trtllm: 252.5,
      vllm: 255.2}
    eager_routing_us: {default: 148.4, llamacpp: 49.45, sglang: 148.5, trtllm: 144.6, vllm: 147.9}
    step_us: {default: 250.8, builtin: 100.3, fastertransformer: 287.9, llamacpp: 231.7, sglang: 237.4,
      trtllm: 227.4, vllm: 258.5}
    sequence_us: {default: 7.404, llamacpp: 144.9, builtin: 1.481, fastertransformer: 7.608, sglang: 7.435,
      trtllm: 8.406, vllm: 7.669}
    host_step_us: {default: 1478.0, builtin: 123.2, fastertransformer: 1579.0, llamacpp: 1478.0, sglang: 1464.0,
      trtllm: 1478.0, vllm: 1640.0}
    host_sequence_us: {default: 33.05, builtin: 0.8261, fastertransformer: 35.61, llamacpp: 33.04, sglang: 32.77,
      trtllm: 27.68, vllm: 34.87}
    hand_over_us: {default: 71.15}
    pipeline_factor: {default: 1.1, trtllm: 1.021, fastertransformer: 1.0, builtin: 1.0}
    request_us: {default: 5446.0, sglang: 8853.0, trtllm: 31240.0, vllm: 5723.0}
    tokenise_us: {default: 0.9435}
    first_token_passes: {default: 1.618}
    first_token_prompts: {default: 0.8694, sglang: 0.9662, trtllm: 0.8966, vllm: 0.8666}
    burst_share: {default: 0.06329, sglang: 0.3943, trtllm: 0.05129, vllm: 0.0547}
    runtime_gib: {default: 2.5, vllm: 1.888, llamacpp: 0.7545, builtin: 1.2, fastertransformer: 2.596,
      trtllm: 2.4}
