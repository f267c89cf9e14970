# Written by `autotune calibrate`. Pass this file with --profile.
format: 2
training:
  fitted_on: [ada/deepspeed, ada/other, ada/torch, ampere/colossalai, ampere/deepspeed, ampere/megatron,
    ampere/megatron-deepspeed, ampere/torch, blackwell/megatron, blackwell/other, blackwell/torch, cdna3/torch,
    hopper/megatron, hopper/nanotron, hopper/torch, volta/deepspeed, volta/megatron, volta/megatron-deepspeed]
  constants:
    sustained_clock: {default: 0.9382}
    traffic_factor: {default: 1.363, megatron: 1.071, megatron-deepspeed: 1.071}
    score_traffic_factor: {default: 0.903}
    loss_traffic_factor: {default: 0.8505}
    cast_traffic_factor: {default: 0.9967}
    summing_traffic_factor: {default: 0.9887, megatron: 0.2472, other: 0.2472}
    update_traffic_factor: {default: 0.7199}
    launch_us: {default: 469.3}
    routing_launches: {default: 2.618}
    sharding_hook_us: {default: 182.1}
    collective_call_us: {default: 19.35}
    launch_jitter: {default: 0.1385}
    link_share: {default: 0.9319}
    network_share: {default: 0.7387}
    exposed_reduction: {default: 0.4476, deepspeed: 1.0, megatron-deepspeed: 1.0, patrickstar: 1.0}
    exposed_send: {default: 0.8006}
    exposed_exchange: {default: 0.4409}
    routing_spread: {default: 0.4457}
    straggling: {default: 0.003822}
    thrashing: {default: 0.05649, megatron: 0.02118, torch: 0.02118}
    step_overhead_ms: {default: 17.3}
    host_link_share: {default: 1.025}
    host_adam_thread_rate: {default: 0.149}
    host_adam_node_rate: {default: 2.421, deepspeed: 1.453, megatron-deepspeed: 1.453}
    context_gib: {default: 0.6567, cpu: 0.04105}
    group_gib: {default: 0.634, cpu: 0.001057}
    fragmentation: {default: 0.07563, megatron: 0.04727, transformers: 0.1229}
    rounding: {default: 0.008921}
    cached_passing: {default: 0.1041}
    cached_share: {default: 0.02744, deepspeed: 0.1646, megatron-deepspeed: 0.1646}
