# Written by `autotune calibrate`. Pass this file with --profile.
format: 2
training:
  fitted_on: []
  constants:
    sustained_clock: {default: 0.9407}
    traffic_factor: {default: 2.654, megatron: 2.086, megatron-deepspeed: 2.086, other: 2.086}
    loss_traffic_factor: {default: 1.036}
    summing_traffic_factor: {default: 1.026, megatron: 0.2565, other: 0.2565}
    update_traffic_factor: {default: 0.9413}
    link_share: {default: 0.9278}
    exposed_reduction: {default: 0.3753, deepspeed: 0.6255, megatron-deepspeed: 0.6255, patrickstar: 0.6255}
    step_overhead_ms: {default: 17.35}
    site_time_factor: {default: 1.032}
    site_activation_factor: {default: 1.0}
    site_state_factor: {default: 1.0}
    time_range_factor: {torch: 0.587}
    memory_range_factor: {torch: 0.5858}
    matmul_speed: {default: 0.9745}
    attention_speed: {default: 0.9877}
    memory_speed: {default: 0.9805}
    link_speed: {default: 0.9981}
    link_latency_factor: {default: 1.0}
  software:
    torch: {fused_loss: linear_cross_entropy}
