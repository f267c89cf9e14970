# Written by `autotune calibrate`. Pass this file with --profile.
format: 2
training:
  fitted_on: [ada/deepspeed, ada/other, ada/torch, ampere/colossalai, ampere/deepspeed, ampere/megatron,
    ampere/megatron-deepspeed, ampere/torch, blackwell/megatron, blackwell/other, blackwell/torch, cdna3/torch,
    hopper/megatron, hopper/nanotron, hopper/torch, volta/deepspeed, volta/megatron, volta/megatron-deepspeed]
  constants:
    sustained_clock: {default: 0.9105}
    traffic_factor: {default: 1.161, megatron: 0.9123, megatron-deepspeed: 0.9123}
    score_traffic_factor: {default: 0.9578}
    loss_traffic_factor: {default: 0.8309}
    cast_traffic_factor: {default: 0.9818}
    summing_traffic_factor: {default: 0.9347, megatron: 0.2337, other: 0.2337}
    update_traffic_factor: {default: 0.6836}
    launch_us: {default: 475.8}
    routing_launches: {default: 2.617}
    sharding_hook_us: {default: 182.8}
    collective_call_us: {default: 19.48}
    launch_jitter: {default: 0.1385}
    link_share: {default: 0.8453}
    network_share: {default: 0.7378}
    exposed_reduction: {default: 0.2669, deepspeed: 0.6674, megatron-deepspeed: 0.6674, patrickstar: 0.6674}
    exposed_send: {default: 0.7714}
    exposed_exchange: {default: 0.4394}
    routing_spread: {default: 0.4442}
    straggling: {default: 0.00359}
    thrashing: {default: 0.05704, megatron: 0.02139, torch: 0.02139}
    step_overhead_ms: {default: 18.17}
    host_link_share: {default: 1.022}
    host_adam_thread_rate: {default: 0.1484}
    host_adam_node_rate: {default: 2.382, deepspeed: 1.429, megatron-deepspeed: 1.429}
    context_gib: {default: 0.6903, cpu: 0.04314}
    group_gib: {default: 0.6897, cpu: 0.00115}
    fragmentation: {default: 0.06545, megatron: 0.04091, transformers: 0.09818}
    rounding: {default: 0.01026}
    cached_passing: {default: 0.07318}
    cached_share: {default: 0.02887, deepspeed: 0.1732, megatron-deepspeed: 0.1732}
