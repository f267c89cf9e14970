# Written by `autotune calibrate`. Pass this file with --profile.
format: 2
training:
  fitted_on: [ada/deepspeed, ada/other, ada/torch, ampere/colossalai, ampere/deepspeed, ampere/megatron,
    ampere/megatron-deepspeed, ampere/torch, blackwell/megatron, blackwell/other, blackwell/torch, cdna3/torch,
    hopper/megatron, hopper/nanotron, hopper/torch, volta/deepspeed, volta/megatron, volta/megatron-deepspeed]
  constants:
    sustained_clock: {default: 0.9414}
    traffic_factor: {default: 1.368, megatron: 1.075, megatron-deepspeed: 1.075, other: 1.075}
    score_traffic_factor: {default: 0.9049}
    loss_traffic_factor: {default: 1.04}
    cast_traffic_factor: {default: 1.061}
    summing_traffic_factor: {default: 1.026, megatron: 0.2565, other: 0.2565}
    update_traffic_factor: {default: 0.9412}
    launch_us: {default: 461.4}
    routing_launches: {default: 2.629}
    sharding_hook_us: {default: 184.3}
    collective_call_us: {default: 19.56}
    launch_jitter: {default: 0.1586}
    link_share: {default: 0.9279}
    network_share: {default: 0.7909}
    exposed_reduction: {default: 0.3738, deepspeed: 0.623, megatron-deepspeed: 0.623, patrickstar: 0.623}
    exposed_send: {default: 0.8176}
    exposed_exchange: {default: 0.4008}
    routing_spread: {default: 0.4424}
    straggling: {default: 0.003829}
    thrashing: {default: 0.06546, megatron: 0.02455, torch: 0.02455}
    step_overhead_ms: {default: 17.14}
    host_link_share: {default: 1.029}
    host_adam_thread_rate: {default: 0.1476}
    host_adam_node_rate: {default: 2.385, deepspeed: 1.431, megatron-deepspeed: 1.431}
    context_gib: {default: 0.6879, cpu: 0.04299}
    group_gib: {default: 0.7196, cpu: 0.001199}
    fragmentation: {default: 0.07843, megatron: 0.04902, transformers: 0.1078}
    rounding: {default: 0.01155}
    cached_passing: {default: 0.113}
    cached_share: {default: 0.03028, deepspeed: 0.1817, megatron-deepspeed: 0.1817}
