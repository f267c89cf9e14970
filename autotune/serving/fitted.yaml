# Written by `autotune calibrate`. Pass this file with --profile.
format: 1
serving:
  fitted_on: [ada/llamacpp, ada/trtllm, ampere/fastertransformer, ampere/llamacpp, ampere/trtllm, ampere/vllm,
    blackwell/trtllm, blackwell/vllm, cdna3/sglang, cdna3/vllm, hopper/llamacpp, hopper/sglang, hopper/trtllm,
    hopper/vllm]
  constants:
    sustained_clock: {default: 1.017, cpu: 1.049, ada: 1.031, ampere: 1.004, blackwell: 1.024, cdna3: 1.012,
      hopper: 1.008}
    matmul_share: {default: 1.0, fastertransformer: 0.9146, llamacpp: 0.602, sglang: 1.004, trtllm: 1.015,
      vllm: 0.9966}
    read_share: {default: 0.9738, llamacpp: 1.07, fastertransformer: 0.9743, sglang: 0.9713, trtllm: 0.9817,
      vllm: 0.9584}
    kv_read_share: {default: 0.9921, llamacpp: 0.6983, builtin: 0.6945, fastertransformer: 0.9886, sglang: 0.9862,
      trtllm: 1.014, vllm: 0.9703}
    expert_share: {default: 1.031, sglang: 0.9943, trtllm: 1.125, vllm: 1.029}
    expert_skew: {default: 1.616}
    collective_share: {default: 0.8674, fastertransformer: 0.8579, sglang: 0.8921, trtllm: 0.8634, vllm: 0.8173}
    layer_kernels: {default: 4.667, fastertransformer: 11.24, llamacpp: 13.42, builtin: 18.67, sglang: 4.667,
      trtllm: 4.527, vllm: 5.021}
    routing_kernels: {default: 1.848, sglang: 1.882, trtllm: 1.705, vllm: 1.846}
    activation_passes: {default: 1.073, llamacpp: 2.2, builtin: 2.145, fastertransformer: 1.104, sglang: 1.002,
      trtllm: 1.101, vllm: 1.099}
    logit_passes: {default: 4.086}
    eager_layer_us: {default: 319.0, fastertransformer: 85.35, llamacpp: 106.3, sglang: 313.7, trtllm: 408.0,
      vllm: 306.6}
    eager_routing_us: {default: 174.5, llamacpp: 34.9, sglang: 174.9, trtllm: 175.8, vllm: 160.2}
    step_us: {default: 268.7, builtin: 107.5, fastertransformer: 326.7, llamacpp: 228.8, sglang: 264.3,
      trtllm: 257.1, vllm: 286.1}
    sequence_us: {default: 7.4, llamacpp: 140.3, builtin: 1.48, fastertransformer: 7.693, sglang: 7.605,
      trtllm: 8.628, vllm: 8.141}
    host_step_us: {default: 1900.0, builtin: 135.7, fastertransformer: 2147.0, llamacpp: 1898.0, sglang: 1831.0,
      trtllm: 1918.0, vllm: 2032.0}
    host_sequence_us: {default: 30.02, builtin: 0.7506, fastertransformer: 34.1, llamacpp: 30.02, sglang: 29.78,
      trtllm: 28.47, vllm: 32.15}
    hand_over_us: {default: 69.09}
    request_us: {default: 12470.0, sglang: 13260.0, trtllm: 16250.0, vllm: 11370.0}
    tokenise_us: {default: 1.997}
    first_token_passes: {default: 1.565}
    first_token_prompts: {default: 1.166, sglang: 1.35, trtllm: 1.241, vllm: 1.079}
    burst_share: {default: 0.08266, sglang: 0.1497, trtllm: 0.07423, vllm: 0.06003}
    runtime_gib: {default: 2.253, vllm: 1.712, llamacpp: 0.7208, builtin: 1.081}
