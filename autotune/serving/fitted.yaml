# Written by `autotune calibrate`. Pass this file with --profile.
format: 2
serving:
  fitted_on: [ada/llamacpp, ada/trtllm, ampere/fastertransformer, ampere/llamacpp, ampere/trtllm, ampere/vllm,
    blackwell/trtllm, blackwell/vllm, cdna3/sglang, cdna3/vllm, hopper/llamacpp, hopper/sglang, hopper/trtllm,
    hopper/vllm]
  constants:
    sustained_clock: {default: 1.093, cdna2: 0.9288, cdna3: 0.9244, cdna4: 0.9835, ada: 1.11, ampere: 1.069,
      blackwell: 1.096, hopper: 1.1}
    sustained_reads: {default: 1.0, cdna2: 0.85, cdna3: 0.8473, cdna4: 0.9, ada: 1.011, ampere: 0.997,
      blackwell: 0.9993, hopper: 0.9715}
    gpu_floor_factor: {default: 1.0, cdna2: 1.8, cdna3: 1.86, cdna4: 1.4, ada: 0.8928, ampere: 1.18, blackwell: 0.9961,
      hopper: 1.264}
    floor_factor: {default: 1.102, fastertransformer: 1.347, llamacpp: 1.098, sglang: 1.101, trtllm: 1.042,
      vllm: 1.157}
    helper_share: {default: 0.4315, llamacpp: 0.3999, sglang: 0.463, trtllm: 0.3868, vllm: 0.4216}
    lockstep_factor: {default: 1.156}
    matmul_share: {default: 1.0, fastertransformer: 0.9125, llamacpp: 0.6021, sglang: 1.009, trtllm: 1.004,
      vllm: 0.9972}
    read_share: {default: 0.9997, llamacpp: 1.097, fastertransformer: 1.004, sglang: 1.0, trtllm: 1.007,
      vllm: 0.9962}
    kv_read_share: {default: 1.019, llamacpp: 0.7144, builtin: 0.7134, fastertransformer: 1.022, sglang: 1.011,
      trtllm: 1.032, vllm: 1.021}
    expert_share: {default: 1.014, sglang: 0.9892, trtllm: 1.117, vllm: 1.008}
    expert_skew: {default: 1.354}
    collective_share: {default: 0.8733, fastertransformer: 0.8675, sglang: 0.8998, trtllm: 0.8414, vllm: 0.8366}
    layer_kernels: {default: 4.44, fastertransformer: 10.44, llamacpp: 13.23, builtin: 17.76, sglang: 4.355,
      trtllm: 4.381, vllm: 4.633}
    routing_kernels: {default: 2.048, sglang: 2.09, trtllm: 2.038, vllm: 2.064}
    activation_passes: {default: 1.034, llamacpp: 2.107, builtin: 2.068, fastertransformer: 1.076, sglang: 0.9538,
      trtllm: 1.083, vllm: 1.032}
    logit_passes: {default: 4.069}
    eager_layer_us: {default: 257.2, fastertransformer: 82.47, llamacpp: 102.9, sglang: 257.4, trtllm: 283.7,
      vllm: 254.6}
    eager_routing_us: {default: 148.0, llamacpp: 49.35, sglang: 148.2, trtllm: 151.3, vllm: 143.4}
    step_us: {default: 249.3, builtin: 99.73, fastertransformer: 286.3, llamacpp: 230.6, sglang: 228.4,
      trtllm: 230.0, vllm: 255.6}
    sequence_us: {default: 7.562, llamacpp: 148.2, builtin: 1.512, fastertransformer: 7.777, sglang: 8.046,
      trtllm: 8.847, vllm: 7.94}
    host_step_us: {default: 1548.0, builtin: 129.0, fastertransformer: 1648.0, llamacpp: 1548.0, sglang: 1538.0,
      trtllm: 1572.0, vllm: 1707.0}
    host_sequence_us: {default: 33.01, builtin: 0.8253, fastertransformer: 35.58, llamacpp: 33.01, sglang: 32.86,
      trtllm: 28.68, vllm: 35.1}
    hand_over_us: {default: 71.2}
    pipeline_factor: {default: 1.15, trtllm: 1.022, fastertransformer: 1.0, builtin: 1.0}
    request_us: {default: 16160.0, sglang: 34910.0, trtllm: 48970.0, vllm: 13850.0}
    tokenise_us: {default: 1.735}
    first_token_passes: {default: 1.567}
    first_token_prompts: {default: 0.6493, sglang: 0.7237, trtllm: 0.6713, vllm: 0.6509}
    burst_share: {default: 0.06297, sglang: 0.3783, trtllm: 0.05463, vllm: 0.05111}
    runtime_gib: {default: 2.5, vllm: 1.876, llamacpp: 0.7479, builtin: 1.2, fastertransformer: 2.643,
      sglang: 2.493, trtllm: 2.402}
