# The constants that a profile of format 1 could hold, with the values that its release shipped.
# `becomes` names the constant that now has the same effect, where the name has changed.
# One that `adds` time or memory is carried over as a difference, and any other as a ratio.
# This is a record of that release: change `becomes` when a constant is renamed, and nothing else.

training:
  matmul_efficiency:
    becomes: matmul_speed
    by: generation
    most: 0.95
    value: {default: 0.79, volta: 0.6099, turing: 0.5925, ampere: 0.8119, ada: 0.711, hopper: 0.6674,
      blackwell: 0.4604, cdna3: 0.5135, cpu: 0.6913}
  matmul_kernel_factor:
    becomes: software_matmul_speed
    by: kernels
    value: {default: 1.0, transformers: 0.92, megatron: 1.042, megatron-deepspeed: 0.9486,
      nanotron: 1.004, torch: 0.959}
  fp8_efficiency:
    becomes: fp8_speed
    by: generation
    most: 0.8
    value: {default: 0.6062, cdna3: 0.4041}
  matmul_tail_waves:
    adds: true
    becomes: matmul_tail_factor
    value: {default: 0.626, cpu: 0.0626}
  matmul_ramp_depth:
    adds: true
    becomes: matmul_ramp_factor
    by: generation
    value: {default: 163.4, cpu: 8.17}
  attention_efficiency:
    becomes: attention_speed
    by: generation
    most: 0.8
    value: {default: 0.5466, volta: 0.2484, turing: 0.2484, ampere: 0.618, hopper: 0.3561,
      blackwell: 0.4704, cdna3: 0.2484, cpu: 0.3975}
  attention_kernel_factor:
    becomes: software_attention_speed
    by: kernels
    value: {default: 1.0, megatron: 0.8424, megatron-deepspeed: 1.0, nanotron: 0.9769, torch: 0.5183}
  attention_ramp_tokens:
    becomes: attention_ramp_factor
    value: {default: 438.6}
  memory_efficiency:
    becomes: memory_speed
    by: generation
    most: 0.95
    value: {default: 0.8, blackwell: 0.7129, cdna3: 0.68, ampere: 0.8684, hopper: 0.7852,
      volta: 0.7994}
  traffic_factor:
    by: kernels
    value: {default: 1.11, megatron: 1.083, megatron-deepspeed: 1.112, nanotron: 1.111, torch: 1.098}
  score_traffic_factor:
    value: {default: 0.8868}
  loss_traffic_factor:
    by: kernels
    value: {default: 1.07, megatron: 1.062, megatron-deepspeed: 1.319, nanotron: 0.9119, torch: 1.064}
  summing_traffic_factor:
    by: software
    value: {default: 1.158, megatron: 0.2813, colossalai: 1.159, deepspeed: 1.171, megatron-deepspeed: 1.163,
      nanotron: 1.218, torch: 1.294}
  update_traffic_factor:
    value: {default: 0.7017}
  launch_us:
    adds: true
    by: kernels
    value: {default: 927.7, torch: 742.1, transformers: 1076.0, megatron: 1044.0, megatron-deepspeed: 883.4,
      nanotron: 991.6}
  collective_call_us:
    adds: true
    by: software
    value: {default: 20.59, colossalai: 20.59, deepspeed: 20.59, megatron: 20.71, megatron-deepspeed: 22.08,
      nanotron: 20.7, torch: 20.59}
  launch_jitter:
    value: {default: 0.1333}
  link_efficiency:
    becomes: link_speed
    by: generation
    most: 1.1
    value: {default: 0.7647, ampere: 0.7278, cpu: 0.9559, blackwell: 0.743, hopper: 0.7508,
      volta: 0.7654}
  link_hop_us:
    becomes: link_latency_factor
    by: generation
    value: {default: 2.083, cpu: 83.34}
  network_efficiency:
    becomes: network_speed
    most: 0.95
    value: {default: 0.7103}
  network_hop_us:
    becomes: network_latency_factor
    by: generation
    value: {default: 5.189, cpu: 103.8}
  exposed_reduction:
    by: software
    most: 1.0
    value: {default: 0.7601, torch: 0.1849, deepspeed: 0.6496, nanotron: 0.3292, patrickstar: 0.543,
      colossalai: 0.8027, megatron: 0.8247, megatron-deepspeed: 0.6225}
  exposed_send:
    by: software
    value: {default: 0.7767, colossalai: 0.7767, deepspeed: 0.7767, megatron: 0.6904, megatron-deepspeed: 0.6909,
      nanotron: 0.7628, torch: 0.7767}
  exposed_exchange:
    most: 1.0
    value: {default: 0.5094}
  straggling:
    adds: true
    value: {default: 0.00532}
  thrashing:
    adds: true
    by: software
    value: {default: 0.0846, colossalai: 0.0846, deepspeed: 0.1174, megatron: 0.0846, megatron-deepspeed: 0.0846,
      nanotron: 0.08584, torch: 0.04327}
  step_overhead_ms:
    adds: true
    by: software
    value: {default: 12.82, colossalai: 12.83, deepspeed: 12.83, megatron: 14.52, megatron-deepspeed: 13.09,
      nanotron: 12.9, torch: 12.48}
  pcie_efficiency:
    becomes: host_link_speed
    by: generation
    most: 0.95
    value: {default: 0.4874}
  host_adam_thread_rate:
    by: generation
    value: {default: 0.1474}
  host_adam_node_rate:
    by: software
    value: {default: 2.344, colossalai: 2.277, deepspeed: 2.183, megatron: 2.344, megatron-deepspeed: 2.344,
      nanotron: 2.344, torch: 2.344}
  context_gib:
    adds: true
    by: generation
    value: {default: 1.11, cpu: 0.05548}
  group_gib:
    adds: true
    by: generation
    value: {default: 0.6107, cpu: 0.001527}
  fragmentation:
    adds: true
    value: {default: 0.06919}
  rounding:
    adds: true
    value: {default: 0.0222}
  cached_passing:
    adds: true
    by: software
    value: {default: 0.1006, colossalai: 0.1006, deepspeed: 0.1006, megatron: 0.1029, megatron-deepspeed: 0.1165,
      nanotron: 0.1006, torch: 0.07858}
  cached_share:
    adds: true
    by: software
    value: {default: 0.07689, colossalai: 0.07689, deepspeed: 0.07689, megatron: 0.08527,
      megatron-deepspeed: 0.1446, nanotron: 0.07689, torch: 0.05806}
  process_gib:
    adds: true
    by: generation
    value: {default: 3.0, cpu: 0.35}
  host_slack:
    value: {default: 1.15}
  gpu_fill:
    value: {default: 0.8}
serving:
  memory_efficiency:
    becomes: memory_speed
    by: generation
    most: 0.95
    value: {default: 0.852, blackwell: 0.7835, cdna3: 0.7051, cpu: 0.7835, ada: 0.8519, ampere: 0.8527,
      hopper: 0.8339}
  matmul_efficiency:
    becomes: matmul_speed
    by: generation
    most: 0.9
    value: {default: 0.7368, volta: 0.677, turing: 0.5476, ada: 0.677, blackwell: 0.677, cdna3: 0.4779,
      cpu: 0.5974, ampere: 0.6834, hopper: 0.7909}
  fp8_matmul_efficiency:
    becomes: fp8_speed
    by: generation
    most: 0.8
    value: {default: 0.646, ada: 0.6122, cdna3: 0.4111, ampere: 0.646, hopper: 0.6269}
  unpacking_efficiency:
    becomes: unpacking_speed
    by: generation
    most: 1.0
    value: {default: 0.85}
  attention_efficiency:
    becomes: attention_speed
    by: generation
    most: 0.75
    value: {default: 0.5656, volta: 0.2719, turing: 0.2719, blackwell: 0.4568, cdna3: 0.3045,
      ada: 0.5702, ampere: 0.5651, hopper: 0.6107}
  kernel_us:
    becomes: kernel_latency_factor
    by: generation
    value: {default: 5.145, ampere: 7.987, turing: 8.004, volta: 8.004, cdna3: 6.861, cpu: 9.147,
      ada: 5.173, hopper: 4.74}
  link_efficiency:
    becomes: link_speed
    by: generation
    most: 1.1
    value: {default: 0.7869, cpu: 0.9836, ada: 0.7869, ampere: 0.6876, hopper: 0.8858}
  library_hop_us:
    becomes: link_latency_factor
    by: generation
    value: {default: 1.7, cpu: 60.0}
  network_efficiency:
    becomes: network_speed
    by: generation
    most: 0.95
    value: {default: 0.9212}
  network_hop_us:
    becomes: network_latency_factor
    by: generation
    value: {default: 4.782, cpu: 95.65}
  layer_kernels:
    by: software
    value: {default: 12.41, fastertransformer: 17.37, builtin: 24.82, sglang: 12.4, trtllm: 12.39,
      vllm: 12.65}
  matmul_factor:
    becomes: software_matmul_speed
    by: software
    most: 1.0
    value: {default: 1.0, fastertransformer: 0.9096, llamacpp: 0.6, sglang: 0.9691, trtllm: 0.9953,
      vllm: 1.0}
  kv_efficiency:
    becomes: cache_read_speed
    by: software
    most: 0.95
    value: {default: 0.828, llamacpp: 0.5986, builtin: 0.5986, fastertransformer: 0.8265,
      sglang: 0.8131, trtllm: 0.8613, vllm: 0.8111}
  activation_passes:
    by: software
    value: {default: 0.8813, llamacpp: 1.959, builtin: 1.959, fastertransformer: 0.9671, sglang: 0.9574,
      trtllm: 0.8958, vllm: 0.7178}
  logit_passes:
    by: software
    value: {default: 3.641}
  all_reduce_hop_us:
    becomes: custom_all_reduce_factor
    by: software
    value: {default: 0.5582, fastertransformer: 1.241, builtin: 1.047, llamacpp: 2.093, sglang: 0.5106,
      trtllm: 0.4388, vllm: 0.5986}
  eager_layer_us:
    adds: true
    by: software
    value: {default: 252.2, fastertransformer: 67.08, llamacpp: 84.07, sglang: 136.9, trtllm: 366.1,
      vllm: 269.8}
  step_us:
    adds: true
    by: software
    value: {default: 328.8, builtin: 131.5, fastertransformer: 247.9, sglang: 316.1, trtllm: 192.7,
      vllm: 1658.0}
  sequence_us:
    adds: true
    by: software
    value: {default: 7.341, llamacpp: 146.8, builtin: 1.468, fastertransformer: 9.788, sglang: 15.45,
      trtllm: 3.009, vllm: 8.335}
  host_step_us:
    adds: true
    by: software
    value: {default: 1051.0, builtin: 75.08, fastertransformer: 1048.0, sglang: 1016.0, trtllm: 815.3,
      vllm: 1056.0}
  host_sequence_us:
    adds: true
    by: software
    value: {default: 34.3, builtin: 0.8576, fastertransformer: 35.08, sglang: 23.49, trtllm: 47.81,
      vllm: 31.59}
  hand_over_us:
    adds: true
    by: software
    value: {default: 82.89}
  scattered_share:
    by: software
    value: {default: 0.25}
  first_token_passes:
    by: software
    value: {default: 2.054}
  burst_share:
    by: software
    value: {default: 0.146}
  runtime_gib:
    adds: true
    by: software
    value: {default: 2.524, llamacpp: 0.8075, builtin: 1.211}
