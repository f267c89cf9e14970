# Factors on the cost model's constants, which training and serving each have a copy of. All are 1
# as shipped. `autotune calibrate` moves those with a `site_spread` to fit a user's own runs, and a
# profile of format 1 is carried over into them. `scales` names the constants of constants.yaml.

matmul_speed:
  <<: &factor {value: 1.0, by: generation, source: A site's own departure from the kernel tables.}
  scales: [matmul_efficiency]
  site_spread: 0.15
fp8_speed:
  <<: *factor
  scales: [fp8_efficiency, fp8_block_efficiency, fp4_efficiency]
  site_spread: 0.2
attention_speed:
  <<: *factor
  scales: [attention_efficiency]
  site_spread: 0.25
memory_speed:
  <<: *factor
  scales: [memory_efficiency, weight_read_efficiency, expert_read_efficiency, expert_packed_read_efficiency]
  site_spread: 0.15
link_speed:
  <<: *factor
  scales: [link_efficiency, pcie_pair_efficiency]
  site_spread: 0.4
network_speed:
  <<: *factor
  scales: [network_efficiency]
  site_spread: 1.2  # BigScience measured a tenth of its network's nominal speed
host_link_speed:
  <<: *factor
  scales: [host_link_efficiency]
  site_spread: 0.5
link_latency_factor: {<<: *factor, scales: [collective_us, link_hop_us, link_ramp_us], site_spread: 0.5}
network_latency_factor: {<<: *factor, scales: [network_hop_us, network_peer_us], site_spread: 0.7}
kernel_latency_factor: {<<: *factor, scales: [kernel_us, matmul_us, attention_us, decode_us, latent_us, expert_us]}
unpacking_speed: {<<: *factor, scales: [unpacking_efficiency, expert_unpacking_efficiency]}
matmul_tail_factor: {<<: *factor, scales: [matmul_tail_waves]}
matmul_ramp_factor: {<<: *factor, scales: [matmul_ramp_depth]}
attention_ramp_factor: {<<: *factor, scales: [attention_ramp_keys]}

software_matmul_speed:
  <<: *factor
  by: kernels
  scales: [matmul_efficiency, fp8_efficiency, fp8_block_efficiency, fp4_efficiency]
software_attention_speed: {<<: *factor, by: kernels, scales: [attention_efficiency]}
cache_read_speed: {<<: *factor, by: software, scales: [cache_read_efficiency, latent_read_efficiency]}
custom_all_reduce_factor: {<<: *factor, by: software, scales: [custom_all_reduce_us]}
