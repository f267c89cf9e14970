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
    loss_traffic_factor: {default: 1.035}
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
    exposed_reduction: {default: 0.3737, deepspeed: 0.6228, megatron-deepspeed: 0.6228, patrickstar: 0.6228}
    exposed_send: {default: 0.8176}
    exposed_exchange: {default: 0.4008}
    routing_spread: {default: 0.4424}
    straggling: {default: 0.003829}
    thrashing: {default: 0.06549, megatron: 0.02456, torch: 0.02456}
    step_overhead_ms: {default: 17.13}
    host_link_share: {default: 1.029}
    host_adam_thread_rate: {default: 0.1476}
    host_adam_node_rate: {default: 2.385, deepspeed: 1.431, megatron-deepspeed: 1.431}
    context_gib: {default: 0.6828, cpu: 0.04267}
    group_gib: {default: 0.7035, cpu: 0.001173}
    fragmentation: {default: 0.07633, megatron: 0.04771, transformers: 0.105}
    rounding: {default: 0.01032}
    cached_passing: {default: 0.1136}
    cached_share: {default: 0.03085, deepspeed: 0.1851, megatron-deepspeed: 0.1851}
