# Written by `autotune calibrate`. Pass this file with --profile.
format: 1
training:
  fitted_on: [ampere/colossalai, ampere/megatron, ampere/megatron-deepspeed, ampere/torch, blackwell/megatron,
    hopper/nanotron, hopper/torch, volta/deepspeed, volta/megatron, volta/megatron-deepspeed]
  constants:
    matmul_efficiency: {default: 0.7898, volta: 0.606, turing: 0.5923, ampere: 0.8098, ada: 0.7108, hopper: 0.6626,
      blackwell: 0.459, cdna3: 0.5133, cpu: 0.691}
    matmul_kernel_factor: {megatron: 1.042, megatron-deepspeed: 0.9495, nanotron: 1.003, torch: 0.9561}
    fp8_efficiency: {default: 0.5942, cdna3: 0.3962}
    matmul_tail_waves: {default: 0.6389, cpu: 0.06389}
    matmul_ramp_depth: {default: 166.5, cpu: 8.323}
    attention_efficiency: {default: 0.5465, volta: 0.2484, turing: 0.2484, ampere: 0.6179, hopper: 0.3558,
      blackwell: 0.4702, cdna3: 0.2484, cpu: 0.3975}
    attention_kernel_factor: {megatron: 0.8404, megatron-deepspeed: 1.0, nanotron: 0.9676, torch: 0.5179}
    attention_ramp_tokens: {default: 459.7}
    memory_efficiency: {blackwell: 0.7133, ampere: 0.8531, hopper: 0.7773, volta: 0.7983}
    traffic_factor: {default: 0.9723, megatron: 0.8338, megatron-deepspeed: 1.003, nanotron: 0.9835, torch: 0.9391}
    score_traffic_factor: {default: 0.8826}
    loss_traffic_factor: {default: 1.084, megatron: 1.077, megatron-deepspeed: 1.33, nanotron: 0.9217,
      torch: 1.095}
    summing_traffic_factor: {default: 1.147, megatron: 0.2774, colossalai: 1.147, deepspeed: 1.159, megatron-deepspeed: 1.135,
      nanotron: 1.211, torch: 1.287}
    update_traffic_factor: {default: 0.7018}
    launch_us: {default: 926.5, torch: 741.2, transformers: 1075.0, megatron: 1043.0, megatron-deepspeed: 881.9,
      nanotron: 990.1}
    collective_call_us: {default: 20.64, colossalai: 20.64, deepspeed: 20.64, megatron: 20.75, megatron-deepspeed: 22.27,
      nanotron: 20.75, torch: 20.64}
    launch_jitter: {default: 0.1342}
    link_efficiency: {default: 0.7598, ampere: 0.7132, cpu: 0.9497, blackwell: 0.7386, hopper: 0.7483,
      volta: 0.7603}
    link_hop_us: {default: 2.146, cpu: 85.82}
    network_efficiency: {default: 0.7101}
    network_hop_us: {default: 5.199, cpu: 104.0}
    exposed_reduction: {default: 0.7609, torch: 0.1847, deepspeed: 0.6508, nanotron: 0.3296, patrickstar: 0.5435,
      colossalai: 0.8037, megatron: 0.8281, megatron-deepspeed: 0.6236}
    exposed_send: {default: 0.7719, colossalai: 0.7719, deepspeed: 0.7719, megatron: 0.6839, megatron-deepspeed: 0.6851,
      nanotron: 0.7578, torch: 0.7719}
    exposed_exchange: {default: 0.5092}
    straggling: {default: 0.005292}
    thrashing: {default: 0.0855, colossalai: 0.0855, deepspeed: 0.1199, megatron: 0.0855, megatron-deepspeed: 0.0855,
      nanotron: 0.08679, torch: 0.04421}
    step_overhead_ms: {default: 12.89, colossalai: 12.9, deepspeed: 12.9, megatron: 14.61, megatron-deepspeed: 12.95,
      nanotron: 12.98, torch: 12.78}
    pcie_efficiency: {default: 0.4874}
    host_adam_thread_rate: {default: 0.1474}
    host_adam_node_rate: {default: 2.345, colossalai: 2.279, deepspeed: 2.183, megatron: 2.345, megatron-deepspeed: 2.345,
      nanotron: 2.345, torch: 2.345}
    context_gib: {default: 1.11, cpu: 0.05548}
    group_gib: {default: 0.6107, cpu: 0.001527}
    fragmentation: {default: 0.06919}
    rounding: {default: 0.0222}
    cached_passing: {default: 0.1006, colossalai: 0.1006, deepspeed: 0.1006, megatron: 0.1029, megatron-deepspeed: 0.1165,
      nanotron: 0.1006, torch: 0.07858}
    cached_share: {default: 0.07689, colossalai: 0.07689, deepspeed: 0.07689, megatron: 0.08527, megatron-deepspeed: 0.1446,
      nanotron: 0.07689, torch: 0.05806}
