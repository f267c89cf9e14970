# Written by `autotune calibrate`. Pass this file with --profile.
format: 2
training:
  fitted_on: [ada/deepspeed, ada/other, ada/torch, ampere/colossalai, ampere/deepspeed, ampere/megatron,
    ampere/megatron-deepspeed, ampere/torch, blackwell/megatron, blackwell/other, blackwell/torch, cdna3/torch,
    hopper/megatron, hopper/nanotron, hopper/torch, volta/deepspeed, volta/megatron, volta/megatron-deepspeed]
  constants:
    sustained_clock: {default: 0.9417}
    traffic_factor: {default: 1.361, megatron: 1.07, megatron-deepspeed: 1.07}
    score_traffic_factor: {default: 0.905}
    loss_traffic_factor: {default: 1.024}
    cast_traffic_factor: {default: 1.052}
    summing_traffic_factor: {default: 1.019, megatron: 0.2547, other: 0.2547}
    update_traffic_factor: {default: 0.9412}
    launch_us: {default: 461.0}
    routing_launches: {default: 2.629}
    sharding_hook_us: {default: 184.3}
    collective_call_us: {default: 19.56}
    launch_jitter: {default: 0.1587}
    link_share: {default: 0.9282}
    network_share: {default: 0.7924}
    exposed_reduction: {default: 0.3722, deepspeed: 0.6204, megatron-deepspeed: 0.6204, patrickstar: 0.6204}
    exposed_send: {default: 0.8156}
    exposed_exchange: {default: 0.4007}
    routing_spread: {default: 0.4424}
    straggling: {default: 0.003817}
    thrashing: {default: 0.06362, megatron: 0.02386, torch: 0.02386}
    step_overhead_ms: {default: 17.13}
    host_link_share: {default: 1.03}
    host_adam_thread_rate: {default: 0.1476}
    host_adam_node_rate: {default: 2.384, deepspeed: 1.43, megatron-deepspeed: 1.43}
    context_gib: {default: 0.673, cpu: 0.04206}
    group_gib: {default: 0.6449, cpu: 0.001075}
    fragmentation: {default: 0.07656, megatron: 0.04785, transformers: 0.1244}
    rounding: {default: 0.01009}
    cached_passing: {default: 0.1137}
    cached_share: {default: 0.03163, deepspeed: 0.1898, megatron-deepspeed: 0.1898}
