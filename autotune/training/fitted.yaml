# Written by `autotune calibrate`. Pass this file with --profile.
format: 1
training:
  fitted_on: [ampere/colossalai, ampere/megatron, ampere/megatron-deepspeed, ampere/torch, blackwell/megatron,
    hopper/nanotron, hopper/torch, volta/deepspeed, volta/megatron, volta/megatron-deepspeed]
  constants:
    matmul_efficiency: {default: 0.7765, volta: 0.6615, turing: 0.5824, ampere: 0.846, ada: 0.6989, hopper: 0.6948,
      blackwell: 0.514, cdna3: 0.5047, cpu: 0.6794}
    matmul_kernel_factor: {colossalai: 0.9559, deepspeed: 0.9496, megatron: 1.013, megatron-deepspeed: 0.8438,
      nanotron: 0.9953, torch: 0.909}
    fp8_efficiency: {default: 0.6323, cdna3: 0.4215}
    matmul_tail_waves: {default: 0.4821, cpu: 0.04821}
    matmul_ramp_depth: {default: 164.6, cpu: 8.23}
    attention_efficiency: {default: 0.5459, volta: 0.2481, turing: 0.2481, ampere: 0.6077, hopper: 0.3588,
      blackwell: 0.4668, cdna3: 0.2481, cpu: 0.397}
    attention_kernel_factor: {colossalai: 1.0, deepspeed: 1.0, megatron: 0.7792, megatron-deepspeed: 1.0,
      nanotron: 0.8991, torch: 0.5173}
    attention_ramp_tokens: {default: 652.7}
    memory_efficiency: {blackwell: 0.6681, ampere: 0.9165, hopper: 0.7855, volta: 0.7994}
    traffic_factor: {default: 0.9747, colossalai: 1.001, deepspeed: 0.9862, megatron: 0.9128, megatron-deepspeed: 0.8635,
      nanotron: 1.015, torch: 0.9393}
    score_traffic_factor: {default: 0.6751}
    loss_traffic_factor: {default: 1.129, colossalai: 1.131, deepspeed: 1.13, megatron: 1.145, megatron-deepspeed: 1.268,
      nanotron: 0.9628, torch: 1.242}
    summing_traffic_factor: {default: 1.321, colossalai: 1.322, deepspeed: 1.338, megatron: 1.326, megatron-deepspeed: 1.383,
      nanotron: 1.446, torch: 1.497}
    update_traffic_factor: {default: 0.6891}
    launch_us: {default: 902.3, torch: 721.9, colossalai: 902.3, deepspeed: 902.3, megatron: 1049.0, megatron-deepspeed: 803.0,
      nanotron: 982.2}
    collective_call_us: {default: 20.55, colossalai: 20.55, deepspeed: 20.55, megatron: 20.67, megatron-deepspeed: 21.89,
      nanotron: 20.69, torch: 20.55}
    launch_jitter: {default: 0.1362}
    link_efficiency: {default: 0.7517, ampere: 0.7106, cpu: 0.9396, blackwell: 0.7131, hopper: 0.7463,
      volta: 0.7469}
    link_hop_us: {default: 2.146, cpu: 85.86}
    network_efficiency: {default: 0.7022}
    network_hop_us: {default: 5.141, cpu: 102.8}
    exposed_reduction: {default: 0.7471, torch: 0.1801, deepspeed: 0.6423, nanotron: 0.3241, patrickstar: 0.5336,
      colossalai: 0.8084, megatron: 0.8653, megatron-deepspeed: 0.531}
    exposed_send: {default: 0.738, colossalai: 0.738, deepspeed: 0.738, megatron: 0.6172, megatron-deepspeed: 0.6742,
      nanotron: 0.7127, torch: 0.738}
    exposed_exchange: {default: 0.5064}
    straggling: {default: 0.005444}
    thrashing: {default: 0.09544, colossalai: 0.09544, deepspeed: 0.1704, megatron: 0.095, megatron-deepspeed: 0.09544,
      nanotron: 0.09758, torch: 0.04795}
    step_overhead_ms: {default: 14.57, colossalai: 14.58, deepspeed: 14.58, megatron: 19.91, megatron-deepspeed: 11.79,
      nanotron: 14.73, torch: 15.75}
    pcie_efficiency: {default: 0.4796}
    host_adam_thread_rate: {default: 0.1471}
    host_adam_node_rate: {default: 2.302, colossalai: 2.179, deepspeed: 2.138, megatron: 2.302, megatron-deepspeed: 2.302,
      nanotron: 2.302, torch: 2.302}
    context_gib: {default: 1.125, cpu: 0.05626}
    group_gib: {default: 0.6278, cpu: 0.001569}
    fragmentation: {default: 0.06971}
    rounding: {default: 0.02296}
    cached_passing: {default: 0.0983, colossalai: 0.0983, deepspeed: 0.0983, megatron: 0.1004, megatron-deepspeed: 0.1124,
      nanotron: 0.0983, torch: 0.07703}
    cached_share: {default: 0.07684, colossalai: 0.07684, deepspeed: 0.07684, megatron: 0.08528, megatron-deepspeed: 0.1449,
      nanotron: 0.07684, torch: 0.0578}
