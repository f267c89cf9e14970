# Written by `autotune calibrate`. Pass this file with --profile.
format: 2
serving:
  fitted_on: [ada/llamacpp, ada/trtllm, ampere/fastertransformer, ampere/llamacpp, ampere/trtllm, ampere/vllm,
    blackwell/trtllm, blackwell/vllm, cdna3/sglang, cdna3/vllm, hopper/llamacpp, hopper/sglang, hopper/trtllm,
    hopper/vllm]
  constants:
    sustained_clock: {default: 1.09, cdna2: 0.9264, cdna3: 0.9219, cdna4: 0.9809, ada: 1.106, ampere: 1.071,
      blackwell: 1.119, hopper: 1.08}
    sustained_reads: {default: 1.0, ada: 1.086, cdna2: 0.85, cdna3: 0.8472, cdna4: 0.9, ampere: 1.009,
      blackwell: 0.9966, hopper: 0.981}
    gpu_floor_factor: {default: 1.0, blackwell: 0.8503, cdna2: 1.8, cdna3: 1.856, cdna4: 1.4, ada: 0.9085,
      ampere: 1.118, hopper: 1.225}
    floor_factor: {default: 1.198, fastertransformer: 1.458, llamacpp: 1.191, sglang: 1.198, trtllm: 1.224,
      vllm: 1.243}
    helper_share: {default: 0.302, llamacpp: 0.2838, sglang: 0.3147, trtllm: 0.2927, vllm: 0.2907}
    lockstep_factor: {default: 1.153}
    matmul_share: {default: 1.0, fastertransformer: 0.9126, llamacpp: 0.6023, sglang: 1.006, trtllm: 1.007,
      vllm: 0.9969}
    read_share: {default: 1.005, llamacpp: 1.052, fastertransformer: 1.009, sglang: 1.004, trtllm: 1.015,
      vllm: 1.003}
    kv_read_share: {default: 1.002, llamacpp: 0.7023, builtin: 0.7013, fastertransformer: 1.005, sglang: 0.9997,
      trtllm: 1.007, vllm: 0.9946}
    expert_share: {default: 0.9234, sglang: 0.9045, trtllm: 0.9198, vllm: 0.9213}
    unpacked_expert_share: {default: 1.015, trtllm: 1.382, vllm: 1.012}
    expert_skew: {default: 1.474}
    collective_share: {default: 0.8538, fastertransformer: 0.85, sglang: 0.8737, trtllm: 0.8281, vllm: 0.8229}
    layer_kernels: {default: 4.622, fastertransformer: 10.78, llamacpp: 13.69, builtin: 18.49, sglang: 4.572,
      trtllm: 4.614, vllm: 4.808}
    routing_kernels: {default: 2.08, sglang: 2.113, trtllm: 2.113, vllm: 2.154}
    activation_passes: {default: 1.011, llamacpp: 2.056, builtin: 2.022, fastertransformer: 1.051, sglang: 0.9555,
      trtllm: 1.023, vllm: 1.0}
    logit_passes: {default: 4.028}
    eager_layer_us: {default: 242.5, fastertransformer: 77.74, llamacpp: 96.98, sglang: 239.6, trtllm: 219.4,
      vllm: 243.5}
    eager_routing_us: {default: 147.9, llamacpp: 49.32, sglang: 148.1, trtllm: 141.6, vllm: 148.5}
    step_us: {default: 251.6, builtin: 100.6, fastertransformer: 284.1, llamacpp: 230.0, sglang: 237.6,
      trtllm: 205.0, vllm: 261.8}
    sequence_us: {default: 7.083, llamacpp: 138.0, builtin: 1.417, fastertransformer: 7.267, sglang: 7.118,
      trtllm: 8.706, vllm: 7.169}
    host_step_us: {default: 1620.0, builtin: 135.0, fastertransformer: 1712.0, llamacpp: 1620.0, sglang: 1599.0,
      trtllm: 1532.0, vllm: 1775.0}
    host_sequence_us: {default: 34.72, builtin: 0.868, fastertransformer: 37.16, llamacpp: 34.72, sglang: 34.3,
      trtllm: 26.24, vllm: 36.06}
    hand_over_us: {default: 71.3}
    pipeline_factor: {default: 1.1, trtllm: 1.022, fastertransformer: 1.0, builtin: 1.0}
    request_us: {default: 5257.0, sglang: 8009.0, trtllm: 26300.0, vllm: 5534.0}
    tokenise_us: {default: 0.9028}
    first_token_passes: {default: 1.651}
    first_token_prompts: {default: 0.8625, sglang: 0.9558, trtllm: 0.8982, vllm: 0.86}
    burst_share: {default: 0.06311, sglang: 0.3902, trtllm: 0.04753, vllm: 0.05807}
    runtime_gib: {default: 2.5, vllm: 1.888, llamacpp: 0.7545, builtin: 1.2, fastertransformer: 2.596,
      trtllm: 2.4}
