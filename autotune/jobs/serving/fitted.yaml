# Written by `autotune calibrate`. Pass this file with --profile.
format: 2
serving:
  fitted_on: [ada/llamacpp, ada/trtllm, ampere/fastertransformer, ampere/llamacpp, ampere/trtllm, ampere/vllm,
    apple/llamacpp, blackwell/trtllm, blackwell/vllm, cdna3/sglang, cdna3/vllm, cpu/llamacpp, hopper/llamacpp,
    hopper/sglang, hopper/trtllm, hopper/vllm, turing/llamacpp]
  constants:
    sustained_clock: {default: 1.091, cdna2: 0.9271, cdna3: 0.9225, cdna4: 0.9816, ada: 1.107, ampere: 1.072,
      blackwell: 1.119, hopper: 1.082}
    sustained_reads: {default: 1.0, ada: 1.086, cdna2: 0.85, cdna3: 0.8472, cdna4: 0.9, ampere: 1.01,
      blackwell: 0.9977, hopper: 0.9826}
    gpu_floor_factor: {default: 1.0, blackwell: 0.8508, cdna2: 1.8, cdna3: 1.856, cdna4: 1.4, ada: 0.908,
      ampere: 1.115, hopper: 1.208}
    floor_factor: {default: 1.215, fastertransformer: 1.479, llamacpp: 1.208, sglang: 1.217, trtllm: 1.245,
      vllm: 1.265}
    helper_share: {default: 0.3037, llamacpp: 0.2851, sglang: 0.3168, trtllm: 0.2948, vllm: 0.2924}
    lockstep_factor: {default: 1.152}
    matmul_share: {default: 1.0, fastertransformer: 0.9126, llamacpp: 0.6023, sglang: 1.005, trtllm: 1.007,
      vllm: 0.9969}
    read_share: {default: 1.006, llamacpp: 1.054, fastertransformer: 1.011, sglang: 1.006, trtllm: 1.016,
      vllm: 1.005}
    kv_read_share: {default: 1.007, builtin: 0.7048, llamacpp: 0.7059, fastertransformer: 1.01, sglang: 1.007,
      trtllm: 1.013, vllm: 1.0}
    expert_share: {default: 0.9234, sglang: 0.9045, trtllm: 0.9195, vllm: 0.9217}
    unpacked_expert_share: {default: 1.014, trtllm: 1.374, vllm: 1.01}
    expert_skew: {default: 1.502}
    collective_share: {default: 0.8408, fastertransformer: 0.8384, sglang: 0.8521, trtllm: 0.8168, vllm: 0.8109}
    layer_kernels: {default: 4.656, fastertransformer: 10.87, builtin: 18.63, llamacpp: 13.77, sglang: 4.61,
      trtllm: 4.651, vllm: 4.85}
    routing_kernels: {default: 2.086, sglang: 2.119, trtllm: 2.123, vllm: 2.167}
    activation_passes: {default: 1.021, builtin: 2.042, llamacpp: 2.077, fastertransformer: 1.06, sglang: 0.9767,
      trtllm: 1.031, vllm: 1.008}
    logit_passes: {default: 4.025}
    eager_layer_us: {default: 243.3, fastertransformer: 78.01, llamacpp: 97.3, sglang: 243.5, trtllm: 220.8,
      vllm: 244.1}
    eager_routing_us: {default: 147.9, llamacpp: 49.31, sglang: 148.1, trtllm: 141.8, vllm: 148.4}
    step_us: {default: 252.2, builtin: 100.9, fastertransformer: 286.8, llamacpp: 229.6, sglang: 240.2,
      trtllm: 208.2, vllm: 263.1}
    sequence_us: {default: 7.007, llamacpp: 136.3, builtin: 1.401, fastertransformer: 7.198, sglang: 7.157,
      trtllm: 8.514, vllm: 7.059}
    host_step_us: {default: 1252.0, builtin: 104.3, fastertransformer: 1307.0, llamacpp: 1251.0, sglang: 1245.0,
      trtllm: 1181.0, vllm: 1395.0}
    host_sequence_us: {default: 42.76, builtin: 1.069, fastertransformer: 44.04, llamacpp: 42.76, sglang: 42.66,
      trtllm: 30.31, vllm: 44.18}
    hand_over_us: {default: 71.25}
    pipeline_factor: {default: 1.1, trtllm: 1.022, fastertransformer: 1.0, builtin: 1.0}
    request_us: {default: 5257.0, sglang: 8042.0, trtllm: 26150.0, vllm: 5534.0}
    tokenise_us: {default: 0.9005}
    first_token_passes: {default: 1.652}
    first_token_prompts: {default: 0.8596, sglang: 0.9517, trtllm: 0.8953, vllm: 0.857}
    burst_share: {default: 0.06298, sglang: 0.3858, trtllm: 0.04736, vllm: 0.05787}
    runtime_gib: {default: 2.5, vllm: 1.888, builtin: 1.2, llamacpp: 0.7545, fastertransformer: 2.596,
      trtllm: 2.4}
    gguf_read_share: {default: 0.8269, ada: 0.8247, ampere: 0.8277, apple: 0.8653, cpu: 0.8269, hopper: 0.8249,
      turing: 0.7815}
    gguf_matmul_share: {default: 0.7384, ada: 0.772, ampere: 0.7927, apple: 0.703, cpu: 0.7384, hopper: 0.7782,
      turing: 0.65}
    gguf_unpack_flops: {default: 6.638}
    gguf_expert_idle_tokens: {default: 41.46}
    gguf_block_us: {default: 53.22, apple: 107.5, ada: 55.69, ampere: 49.88, cpu: 53.22, hopper: 53.87,
      turing: 55.38}
    gguf_routing_us: {default: 22.25, apple: 44.49}
    gguf_cpu_block_us: {default: 60.91}
    gguf_ram_share: {default: 0.8307}
    gguf_ram_falloff: {default: 0.2638}
    gguf_thread_gflops: {default: 44.52}
    gguf_link_share: {default: 0.5786}
