# Written by `autotune calibrate`. Pass this file with --profile.
format: 1
training:
  fitted_on: [ampere/colossalai, ampere/megatron, ampere/megatron-deepspeed, ampere/torch, blackwell/megatron,
    hopper/nanotron, hopper/torch, volta/deepspeed, volta/megatron, volta/megatron-deepspeed]
  constants:
    matmul_efficiency: {default: 0.79, volta: 0.6099, turing: 0.5925, ampere: 0.8119, ada: 0.711, hopper: 0.6674,
      blackwell: 0.4604, cdna3: 0.5135, cpu: 0.6913}
    matmul_kernel_factor: {megatron: 1.042, megatron-deepspeed: 0.9486, nanotron: 1.004, torch: 0.959}
    fp8_efficiency: {default: 0.6062, cdna3: 0.4041}
    matmul_tail_waves: {default: 0.626, cpu: 0.0626}
    matmul_ramp_depth: {default: 163.4, cpu: 8.17}
    attention_efficiency: {default: 0.5466, volta: 0.2484, turing: 0.2484, ampere: 0.618, hopper: 0.3561,
      blackwell: 0.4704, cdna3: 0.2484, cpu: 0.3975}
    attention_kernel_factor: {megatron: 0.8424, megatron-deepspeed: 1.0, nanotron: 0.9769, torch: 0.5183}
    attention_ramp_tokens: {default: 438.6}
    memory_efficiency: {blackwell: 0.7129, ampere: 0.8684, hopper: 0.7852, volta: 0.7994}
    traffic_factor: {default: 1.11, megatron: 1.083, megatron-deepspeed: 1.112, nanotron: 1.111, torch: 1.098}
    score_traffic_factor: {default: 0.8868}
    loss_traffic_factor: {default: 1.07, megatron: 1.062, megatron-deepspeed: 1.319, nanotron: 0.9119,
      torch: 1.064}
    summing_traffic_factor: {default: 1.158, megatron: 0.2813, colossalai: 1.159, deepspeed: 1.171, megatron-deepspeed: 1.163,
      nanotron: 1.218, torch: 1.294}
    update_traffic_factor: {default: 0.7017}
    launch_us: {default: 927.7, torch: 742.1, transformers: 1076.0, megatron: 1044.0, megatron-deepspeed: 883.4,
      nanotron: 991.6}
    collective_call_us: {default: 20.59, colossalai: 20.59, deepspeed: 20.59, megatron: 20.71, megatron-deepspeed: 22.08,
      nanotron: 20.7, torch: 20.59}
    launch_jitter: {default: 0.1333}
    link_efficiency: {default: 0.7647, ampere: 0.7278, cpu: 0.9559, blackwell: 0.743, hopper: 0.7508,
      volta: 0.7654}
    link_hop_us: {default: 2.083, cpu: 83.34}
    network_efficiency: {default: 0.7103}
    network_hop_us: {default: 5.189, cpu: 103.8}
    exposed_reduction: {default: 0.7601, torch: 0.1849, deepspeed: 0.6496, nanotron: 0.3292, patrickstar: 0.543,
      colossalai: 0.8027, megatron: 0.8247, megatron-deepspeed: 0.6225}
    exposed_send: {default: 0.7767, colossalai: 0.7767, deepspeed: 0.7767, megatron: 0.6904, megatron-deepspeed: 0.6909,
      nanotron: 0.7628, torch: 0.7767}
    exposed_exchange: {default: 0.5094}
    straggling: {default: 0.00532}
    thrashing: {default: 0.0846, colossalai: 0.0846, deepspeed: 0.1174, megatron: 0.0846, megatron-deepspeed: 0.0846,
      nanotron: 0.08584, torch: 0.04327}
    step_overhead_ms: {default: 12.82, colossalai: 12.83, deepspeed: 12.83, megatron: 14.52, megatron-deepspeed: 13.09,
      nanotron: 12.9, torch: 12.48}
    pcie_efficiency: {default: 0.4874}
    host_adam_thread_rate: {default: 0.1474}
    host_adam_node_rate: {default: 2.344, colossalai: 2.277, deepspeed: 2.183, megatron: 2.344, megatron-deepspeed: 2.344,
      nanotron: 2.344, torch: 2.344}
    context_gib: {default: 1.11, cpu: 0.05548}
    group_gib: {default: 0.6107, cpu: 0.001527}
    fragmentation: {default: 0.06919}
    rounding: {default: 0.0222}
    cached_passing: {default: 0.1006, colossalai: 0.1006, deepspeed: 0.1006, megatron: 0.1029, megatron-deepspeed: 0.1165,
      nanotron: 0.1006, torch: 0.07858}
    cached_share: {default: 0.07689, colossalai: 0.07689, deepspeed: 0.07689, megatron: 0.08527, megatron-deepspeed: 0.1446,
      nanotron: 0.07689, torch: 0.05806}
