# Written by `autotune calibrate`. Pass this file with --profile.
format: 2
serving:
  fitted_on: [ada/llamacpp, ada/trtllm, ampere/fastertransformer, ampere/llamacpp, ampere/trtllm, ampere/vllm,
    blackwell/trtllm, blackwell/vllm, cdna3/sglang, cdna3/vllm, hopper/llamacpp, hopper/sglang, hopper/trtllm,
    hopper/vllm]
  constants:
    sustained_clock: {default: 1.094, cdna2: 0.9301, cdna3: 0.9257, cdna4: 0.9848, ada: 1.111, ampere: 1.071,
      blackwell: 1.097, hopper: 1.103}
    sustained_reads: {default: 1.0, cdna2: 0.85, cdna3: 0.8473, cdna4: 0.9, ada: 1.011, ampere: 0.9971,
      blackwell: 0.9993, hopper: 0.9709}
    gpu_floor_factor: {default: 1.0, cdna2: 1.8, cdna3: 1.86, cdna4: 1.4, ada: 0.8926, ampere: 1.179,
      blackwell: 0.9961, hopper: 1.268}
    floor_factor: {default: 1.103, fastertransformer: 1.348, llamacpp: 1.099, sglang: 1.102, trtllm: 1.044,
      vllm: 1.16}
    helper_share: {default: 0.4294, llamacpp: 0.3979, sglang: 0.4606, trtllm: 0.384, vllm: 0.4197}
    lockstep_factor: {default: 1.156}
    matmul_share: {default: 1.0, fastertransformer: 0.9125, llamacpp: 0.6021, sglang: 1.009, trtllm: 1.003,
      vllm: 0.9979}
    read_share: {default: 0.9994, llamacpp: 1.097, fastertransformer: 1.004, sglang: 1.0, trtllm: 1.007,
      vllm: 0.996}
    kv_read_share: {default: 1.019, llamacpp: 0.7145, builtin: 0.7134, fastertransformer: 1.023, sglang: 1.011,
      trtllm: 1.032, vllm: 1.021}
    expert_share: {default: 1.022, sglang: 0.9973, trtllm: 1.126, vllm: 1.016}
    expert_skew: {default: 1.354}
    collective_share: {default: 0.869, fastertransformer: 0.8635, sglang: 0.8948, trtllm: 0.835, vllm: 0.8326}
    layer_kernels: {default: 4.445, fastertransformer: 10.45, llamacpp: 13.24, builtin: 17.78, sglang: 4.36,
      trtllm: 4.391, vllm: 4.638}
    routing_kernels: {default: 2.049, sglang: 2.089, trtllm: 2.036, vllm: 2.066}
    activation_passes: {default: 1.035, llamacpp: 2.11, builtin: 2.07, fastertransformer: 1.077, sglang: 0.9556,
      trtllm: 1.087, vllm: 1.03}
    logit_passes: {default: 4.069}
    eager_layer_us: {default: 271.6, fastertransformer: 87.1, llamacpp: 108.6, sglang: 272.9, trtllm: 283.6,
      vllm: 272.6}
    eager_routing_us: {default: 148.9, llamacpp: 49.64, sglang: 149.1, trtllm: 147.8, vllm: 147.8}
    step_us: {default: 250.3, builtin: 100.1, fastertransformer: 287.2, llamacpp: 231.6, sglang: 229.3,
      trtllm: 232.7, vllm: 256.9}
    sequence_us: {default: 7.58, llamacpp: 148.6, builtin: 1.516, fastertransformer: 7.794, sglang: 8.057,
      trtllm: 8.877, vllm: 7.971}
    host_step_us: {default: 1544.0, builtin: 128.6, fastertransformer: 1644.0, llamacpp: 1544.0, sglang: 1535.0,
      trtllm: 1568.0, vllm: 1699.0}
    host_sequence_us: {default: 32.74, builtin: 0.8184, fastertransformer: 35.3, llamacpp: 32.74, sglang: 32.59,
      trtllm: 28.67, vllm: 34.67}
    hand_over_us: {default: 71.19}
    pipeline_factor: {default: 1.15, trtllm: 1.021, fastertransformer: 1.0, builtin: 1.0}
    request_us: {default: 5741.0, sglang: 32550.0, trtllm: 44540.0, vllm: 6152.0}
    tokenise_us: {default: 0.9336}
    first_token_passes: {default: 1.5}
    first_token_prompts: {default: 0.8937, sglang: 1.018, trtllm: 0.8913, vllm: 0.8951}
    burst_share: {default: 0.06281, sglang: 0.3717, trtllm: 0.0538, vllm: 0.05153}
    runtime_gib: {default: 2.5, vllm: 1.888, llamacpp: 0.7545, builtin: 1.2, fastertransformer: 2.642,
      trtllm: 2.4}
