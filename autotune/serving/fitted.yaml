# Written by `autotune calibrate`. Pass this file with --profile.
format: 2
serving:
  fitted_on: [ada/llamacpp, ada/trtllm, ampere/fastertransformer, ampere/llamacpp, ampere/trtllm, ampere/vllm,
    blackwell/trtllm, blackwell/vllm, cdna3/sglang, cdna3/vllm, hopper/llamacpp, hopper/sglang, hopper/trtllm,
    hopper/vllm]
  constants:
    sustained_clock: {default: 1.089, cdna2: 0.9254, cdna3: 0.9209, cdna4: 0.9799, ada: 1.105, ampere: 1.072,
      blackwell: 1.087, hopper: 1.105}
    sustained_reads: {default: 1.0, ada: 1.086, cdna2: 0.85, cdna3: 0.8472, cdna4: 0.9, ampere: 1.01,
      blackwell: 0.9921, hopper: 0.9827}
    gpu_floor_factor: {default: 1.0, blackwell: 0.851, cdna2: 1.8, cdna3: 1.856, cdna4: 1.4, ada: 0.9066,
      ampere: 1.116, hopper: 1.194}
    floor_factor: {default: 1.211, fastertransformer: 1.474, llamacpp: 1.203, sglang: 1.213, trtllm: 1.23,
      vllm: 1.269}
    helper_share: {default: 0.316, llamacpp: 0.2972, sglang: 0.3295, trtllm: 0.3066, vllm: 0.3053}
    lockstep_factor: {default: 1.156}
    matmul_share: {default: 1.0, fastertransformer: 0.9129, llamacpp: 0.6024, sglang: 1.005, trtllm: 1.017,
      vllm: 0.9958}
    read_share: {default: 1.002, llamacpp: 1.05, fastertransformer: 1.007, sglang: 1.002, trtllm: 1.01,
      vllm: 1.001}
    kv_read_share: {default: 1.007, llamacpp: 0.7064, builtin: 0.7052, fastertransformer: 1.011, sglang: 1.008,
      trtllm: 1.015, vllm: 0.9995}
    expert_share: {default: 1.021, sglang: 0.9998, trtllm: 1.176, vllm: 1.016}
    unpacked_expert_share: {default: 1.001, trtllm: 1.008, vllm: 0.9956}
    expert_skew: {default: 1.511}
    collective_share: {default: 0.8284, fastertransformer: 0.8271, sglang: 0.8401, trtllm: 0.7932, vllm: 0.8002}
    layer_kernels: {default: 4.623, fastertransformer: 10.79, llamacpp: 13.66, builtin: 18.49, sglang: 4.577,
      trtllm: 4.611, vllm: 4.813}
    routing_kernels: {default: 2.081, sglang: 2.114, trtllm: 2.108, vllm: 2.161}
    activation_passes: {default: 1.052, llamacpp: 2.139, builtin: 2.105, fastertransformer: 1.09, sglang: 1.007,
      trtllm: 1.078, vllm: 1.041}
    logit_passes: {default: 4.025}
    eager_layer_us: {default: 242.2, fastertransformer: 77.68, llamacpp: 96.88, sglang: 242.0, trtllm: 226.2,
      vllm: 242.7}
    eager_routing_us: {default: 148.1, llamacpp: 49.37, sglang: 148.2, trtllm: 143.0, vllm: 148.2}
    step_us: {default: 251.8, builtin: 100.7, fastertransformer: 286.9, llamacpp: 229.0, sglang: 239.6,
      trtllm: 203.0, vllm: 262.3}
    sequence_us: {default: 7.305, llamacpp: 142.2, builtin: 1.461, fastertransformer: 7.488, sglang: 7.431,
      trtllm: 9.102, vllm: 7.386}
    host_step_us: {default: 1253.0, builtin: 104.4, fastertransformer: 1309.0, llamacpp: 1252.0, sglang: 1245.0,
      trtllm: 1189.0, vllm: 1391.0}
    host_sequence_us: {default: 42.55, builtin: 1.064, fastertransformer: 43.84, llamacpp: 42.55, sglang: 42.38,
      trtllm: 31.21, vllm: 43.92}
    hand_over_us: {default: 71.11}
    pipeline_factor: {default: 1.1, trtllm: 1.02, fastertransformer: 1.0, builtin: 1.0}
    request_us: {default: 5261.0, sglang: 8112.0, trtllm: 25820.0, vllm: 5549.0}
    tokenise_us: {default: 0.9196}
    first_token_passes: {default: 1.66}
    first_token_prompts: {default: 0.8588, sglang: 0.9522, trtllm: 0.8683, vllm: 0.8589}
    burst_share: {default: 0.06351, sglang: 0.3876, trtllm: 0.04976, vllm: 0.05926}
    runtime_gib: {default: 2.5, vllm: 1.888, llamacpp: 0.7545, builtin: 1.2, fastertransformer: 2.596,
      trtllm: 2.4}
