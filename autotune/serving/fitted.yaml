# Written by `autotune calibrate`. Pass this file with --profile.
format: 2
serving:
  fitted_on: [ada/llamacpp, ada/trtllm, ampere/fastertransformer, ampere/llamacpp, ampere/trtllm, ampere/vllm,
    blackwell/trtllm, blackwell/vllm, cdna3/sglang, cdna3/vllm, hopper/llamacpp, hopper/sglang, hopper/trtllm,
    hopper/vllm]
  constants:
    sustained_clock: {default: 1.088, cdna2: 0.9248, cdna3: 0.9203, cdna4: 0.9792, ada: 1.105, ampere: 1.066,
      blackwell: 1.117, hopper: 1.077}
    sustained_reads: {default: 1.0, cdna2: 0.85, cdna3: 0.8473, cdna4: 0.9, ada: 1.01, ampere: 0.9979,
      blackwell: 0.9949, hopper: 0.9789}
    gpu_floor_factor: {default: 1.0, blackwell: 0.8503, cdna2: 1.8, cdna3: 1.861, cdna4: 1.4, ada: 0.8915,
      ampere: 1.138, hopper: 1.224}
    floor_factor: {default: 1.176, fastertransformer: 1.431, llamacpp: 1.171, sglang: 1.179, trtllm: 1.196,
      vllm: 1.21}
    helper_share: {default: 0.3655, llamacpp: 0.3337, sglang: 0.3871, trtllm: 0.3534, vllm: 0.3559}
    lockstep_factor: {default: 1.152}
    matmul_share: {default: 1.0, fastertransformer: 0.9127, llamacpp: 0.6022, sglang: 1.006, trtllm: 1.007,
      vllm: 0.9967}
    read_share: {default: 1.007, llamacpp: 1.106, fastertransformer: 1.012, sglang: 1.007, trtllm: 1.018,
      vllm: 1.005}
    kv_read_share: {default: 1.009, llamacpp: 0.7074, builtin: 0.7063, fastertransformer: 1.013, sglang: 1.007,
      trtllm: 1.019, vllm: 1.001}
    expert_share: {default: 0.9254, sglang: 0.9069, trtllm: 0.9221, vllm: 0.9232}
    unpacked_expert_share: {default: 1.018, trtllm: 1.387, vllm: 1.014}
    expert_skew: {default: 1.473}
    collective_share: {default: 0.8526, fastertransformer: 0.8491, sglang: 0.8727, trtllm: 0.8268, vllm: 0.8198}
    layer_kernels: {default: 4.696, fastertransformer: 10.93, llamacpp: 13.96, builtin: 18.79, sglang: 4.645,
      trtllm: 4.693, vllm: 4.909}
    routing_kernels: {default: 2.086, sglang: 2.116, trtllm: 2.116, vllm: 2.166}
    activation_passes: {default: 1.007, llamacpp: 2.049, builtin: 2.015, fastertransformer: 1.047, sglang: 0.9515,
      trtllm: 1.018, vllm: 0.9976}
    logit_passes: {default: 4.032}
    eager_layer_us: {default: 242.4, fastertransformer: 77.71, llamacpp: 96.94, sglang: 239.7, trtllm: 217.8,
      vllm: 243.5}
    eager_routing_us: {default: 147.8, llamacpp: 49.27, sglang: 147.9, trtllm: 141.0, vllm: 148.5}
    step_us: {default: 252.4, builtin: 101.0, fastertransformer: 284.3, llamacpp: 232.0, sglang: 238.5,
      trtllm: 212.1, vllm: 263.8}
    sequence_us: {default: 7.122, llamacpp: 139.0, builtin: 1.424, fastertransformer: 7.301, sglang: 7.161,
      trtllm: 8.734, vllm: 7.223}
    host_step_us: {default: 1631.0, builtin: 135.9, fastertransformer: 1723.0, llamacpp: 1631.0, sglang: 1611.0,
      trtllm: 1536.0, vllm: 1803.0}
    host_sequence_us: {default: 34.33, builtin: 0.8583, fastertransformer: 36.76, llamacpp: 34.33, sglang: 33.92,
      trtllm: 26.18, vllm: 35.74}
    hand_over_us: {default: 71.05}
    pipeline_factor: {default: 1.1, trtllm: 1.022, fastertransformer: 1.0, builtin: 1.0}
    request_us: {default: 5259.0, sglang: 8015.0, trtllm: 26270.0, vllm: 5535.0}
    tokenise_us: {default: 0.9035}
    first_token_passes: {default: 1.658}
    first_token_prompts: {default: 0.859, sglang: 0.9517, trtllm: 0.8944, vllm: 0.8563}
    burst_share: {default: 0.06308, sglang: 0.3901, trtllm: 0.04751, vllm: 0.05786}
    runtime_gib: {default: 2.5, vllm: 1.888, llamacpp: 0.7545, builtin: 1.2, fastertransformer: 2.596,
      trtllm: 2.4}
