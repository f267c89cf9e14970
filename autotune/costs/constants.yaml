# The priors of the cost model. fitted.yaml holds their fit to the table of kernels that `table`
# names, and docs/formulas.md outlines the formulas.
#
# A value is given for a family of GPUs, or with `by: engine` for an engine's kernels on a family
# too, or with `by: network` for a kind of network. `spread` is how far a fit may move a constant
# for all of them, and `scope_spread` for one against the rest, both as deviations of its log.
#
# An efficiency of arithmetic is a share of the best 16-bit matmul that the GPU is known to reach,
# times the data sheet's gain for a narrower type. An efficiency of memory or of a link is a share
# of the data sheet's rate. `unthrottled` is any GPU whose best matmul is close to its rated peak,
# such as a GeForce or an H20: its power limit does not hold it back, so most shapes come near it.

matmul_efficiency:
  value: {default: 0.9, unthrottled: 0.96, cpu: 0.7}
  <<: &matmul {table: matmul, spread: 0.3, scope_spread: 0.15}
  most: 1.15
  source: Large 16-bit products.
matmul_tail_waves:
  value: {default: 0.3, cpu: 0.05}
  <<: &matmul-shape {table: matmul, spread: 1.0, scope_spread: 0.5}
  source: The idle part of the last wave of tiles (NVIDIA's matrix multiplication guide).
matmul_ramp_depth:
  value: {default: 150, cpu: 10}
  <<: *matmul-shape
  source: A tile's prologue and epilogue, in steps along the summed dimension.
matmul_depth_ns:
  value: {default: 0.5, cpu: 0.01}
  <<: *matmul-shape
  source: Each step along the summed dimension waits for the last, however few the tiles are.
matmul_us:
  value: {default: 3.5, cpu: 8}
  <<: *matmul-shape
  source: The least that a product takes.
matmul_traffic:
  value: 1.0
  <<: *matmul-shape
  source: Bytes of inputs and outputs that are moved, over their size.
weight_read_efficiency:
  value: {default: 0.85, cpu: 0.8}
  <<: *matmul
  most: 1.0
  source: Products of a few tokens by large weights.
grouped_efficiency:
  value: 0.85
  table: matmul
  spread: 0.2
  most: 1.0
  source: What a grouped product of experts keeps of a plain one's rate, with Transformer Engine.
fp8_efficiency:
  value: {default: 0.8, unthrottled: 0.88}
  <<: &matmul-engine {table: matmul, by: engine, spread: 0.3, scope_spread: 0.15}
  most: 1.15
  source: Large products with one scale for a tensor or a row, in fp8 or int8.
fp8_block_efficiency:
  value: {default: 0.75, unthrottled: 0.8}
  <<: *matmul-engine
  most: 1.15
  source: The same with a scale for each block.
fp4_efficiency:
  value: {default: 0.7, unthrottled: 0.6}  # a GeForce's fp4 rate is not halved, and is throttled
  <<: *matmul-engine
  most: 1.15
  source: The same in NVFP4.
quantise_us:
  value: 4
  <<: &matmul-extra {table: matmul, by: engine, spread: 1.0, scope_spread: 0.5}
  source: The least that quantising the input adds, with one scale.
quantise_block_us:
  value: 3
  <<: *matmul-extra
  source: The same with a scale for each block.
quantise_fp4_us:
  value: 3
  <<: *matmul-extra
  source: The same for NVFP4.
quantise_traffic:
  value: 1.0
  <<: *matmul-extra
  source: Bytes that quantising moves, over one read and one write of the input.
quantise_fp4_traffic:
  value: 1.0
  <<: *matmul-extra
  source: The same for NVFP4, whose scales are laid out in a pass of their own.
fp8_depth_ns:
  value: 0.5
  <<: *matmul-extra
  source: As matmul_depth_ns. Narrow kernels seldom split the summed dimension.
fp8_block_depth_ns:
  value: 0.5
  <<: *matmul-extra
  source: The same with a scale for each block.
fp4_depth_ns:
  value: 0.5
  <<: *matmul-extra
  source: The same in NVFP4.
unpacking_efficiency:
  value: 0.9
  table: matmul
  spread: 0.02
  most: 1.0
  source: What is left of both rates when the weights are unpacked to 16 bits on the fly.
unpacking_us:
  value: {default: 5, cpu: 1}
  table: matmul
  spread: 0.1
  source: The least that unpacking adds. Only one old kernel was timed, so the prior is kept close.

expert_efficiency:
  value: 0.85
  <<: &experts {table: experts, by: engine, spread: 0.4, scope_spread: 0.2}
  most: 1.2
  source: A fused expert kernel's arithmetic beside that of a dense product of the same type.
expert_narrow_efficiency:
  value: 0.8
  <<: *experts
  most: 1.5
  source: The same where both sides are narrower than 16 bits.
expert_unpacking_efficiency:
  value: 0.7
  <<: *experts
  most: 1.2
  source: The same where only the weights are.
expert_read_efficiency:
  value: 0.85
  <<: &experts-family {table: experts, spread: 0.4, scope_spread: 0.2}
  most: 1.0
  source: Reading the weights of the experts that have a token.
expert_packed_read_efficiency:
  value: 0.7
  <<: *experts
  most: 1.0
  source: The same for 4-bit weights.
expert_padding_rows:
  value: 32
  <<: &experts-shape {table: experts, spread: 1.0, scope_spread: 0.4}
  source: Each expert's tokens are padded to whole tiles.
expert_traffic:
  value: 1.0
  <<: *experts-shape
  by: engine
  source: Bytes moved to gather, activate and sum, over one write and one read of each tensor.
expert_sorting_traffic:
  value: 0.3
  <<: *experts-shape
  by: engine
  source: The same for buffers that hold every token's choices, whichever rank they go to.
expert_us:
  value: 20
  <<: *experts-shape
  by: engine
  source: The least that sorting, two products, the activation and the sum take.
expert_quantise_us:
  value: 5
  <<: *experts-shape
  source: What quantising both inputs adds to that.

attention_efficiency:
  value: {default: 0.75, volta: 0.35, turing: 0.38, cdna2: 0.6, unthrottled: 0.92, cpu: 0.4}
  <<: &attention {table: attention, by: engine, spread: 0.15, scope_spread: 0.15}
  most: 1.15
  source: >-
    The forward pass of the GPU's best kernel on long sequences, with heads of 128. Volta and Turing
    have no FlashAttention, and theirs is an estimate.
attention_fp8_gain:
  value: 1.1
  <<: *attention
  source: How much faster it runs on fp8 keys and values.
fa2_share:
  value: {default: 1.0, hopper: 0.55, blackwell: 0.3, cdna3: 0.6, cdna4: 0.6, unthrottled: 0.8}
  table: attention
  scope_spread: 0.2
  most: 1.0
  source: >-
    What FlashAttention 2, which is also torch's own kernel, reaches of that. It does not use the
    matmul instructions of Hopper and Blackwell (arXiv 2407.08608). The values for AMD and for the
    H20 are estimates.
attention_backward_ratio:
  value: {default: 2.9, cpu: 2.5}
  table: attention
  spread: 0.15
  scope_spread: 0.08
  source: The backward pass over the forward one. It has five matmuls, where that has two.
softmax_width:
  value: {default: 100, cpu: 1}
  table: attention
  spread: 1.0
  source: On an H100, a score's exponential costs as much as this many more columns in its matmuls.
attention_ramp_keys:
  value: {default: 200, cpu: 1}
  <<: &attention-shape {table: attention, spread: 1.0, scope_spread: 0.5}
  by: engine
  source: A tile's prologue, its epilogue and its masked blocks, in keys.
attention_tile_rows:
  value: {default: 64, cpu: 1}
  <<: *attention-shape
  by: engine
  source: A short sequence is padded to a tile of queries.
attention_tail_waves:
  value: {default: 0.7, cpu: 0.01}
  <<: *attention-shape
  source: The idle part of the last wave of tiles.
attention_traffic:
  value: 1.0
  <<: *attention-shape
  by: engine
  source: Bytes moved over those of the queries and the output.
attention_kv_traffic:
  value: 1.0
  <<: *attention-shape
  by: engine
  source: The same for the keys and values, which an engine also writes to its cache.
attention_us:
  value: 12
  <<: *attention-shape
  by: engine
  source: The least that a forward pass takes.

cache_read_efficiency:
  value: {default: 0.88, cpu: 0.6}
  <<: &decode {table: decode, by: engine, spread: 0.2, scope_spread: 0.12}
  most: 1.0
  source: Decoding's reads of a paged cache.
decode_efficiency:
  value: {default: 0.5, unthrottled: 0.9}
  <<: &decode-shape {table: decode, by: engine, spread: 1.0, scope_spread: 0.4}
  most: 1.15
  source: Its arithmetic, with the heads that share a key padded to a tile.
decode_fp8_gain:
  value: 1.0
  <<: *decode-shape
  source: How much faster that runs on an fp8 cache.
decode_tile_heads:
  value: {default: 16, cpu: 1}
  <<: *decode-shape
  source: The rows of that tile.
decode_ramp_keys:
  value: 60
  <<: *decode-shape
  source: The prologue and epilogue of each sequence and KV head, in keys.
decode_split_us:
  value: 2
  <<: *decode-shape
  source: Splitting a sequence of 1,024 keys over multiprocessors and merging the parts.
decode_us:
  value: 9
  <<: *decode-shape
  source: The least that decoding takes.
latent_read_efficiency:
  value: 0.8
  <<: &latent {table: latent, by: engine, spread: 0.6, scope_spread: 0.4}
  most: 1.0
  source: As cache_read_efficiency, for the latent of multi-head latent attention.
latent_efficiency:
  value: {default: 0.6, unthrottled: 0.9}
  <<: *latent
  most: 1.15
  source: As decode_efficiency.
latent_fp8_gain:
  value: 1.0
  <<: *latent
  source: As decode_fp8_gain.
latent_fp8_read_share:
  value: 0.9
  <<: *latent
  most: 1.2
  source: What is left of the rate of reads on an fp8 cache, which some kernels first widen.
latent_tile_heads:
  value: {default: 32, cpu: 1}
  <<: &latent-family {table: latent, spread: 0.6, scope_spread: 0.5}
  source: As decode_tile_heads.
latent_ramp_keys:
  value: 100
  <<: *latent-family
  source: As decode_ramp_keys.
latent_split_us:
  value: 3
  <<: *latent
  source: As decode_split_us.
latent_us:
  value: 11
  <<: *latent
  source: As decode_us.

memory_efficiency:
  value: {default: 0.85, cpu: 0.8}
  table: elementwise
  spread: 0.1
  scope_spread: 0.06
  most: 0.93
  source: Copies, sums and tuned norms. What slower kernels lose is their software's to count.
kernel_us:
  value: {default: 2.5, cpu: 8}
  table: elementwise
  spread: 0.1
  source: The least that an element-wise kernel takes, with the gap before the next.
host_link_efficiency:
  value: {default: 0.83, cpu: 0.5}
  table: transfers
  spread: 0.1
  most: 0.95
  source: >-
    Pinned copies between the host and one GPU. Grace's link reaches 0.8 too
    (stas00/ml-engineering).

link_efficiency:
  value: {default: 0.8, cpu: 1.0}
  <<: &links {table: collectives, spread: 0.2, scope_spread: 0.1}
  most: 1.1
  source: A ring's bus bandwidth on NVLink or Infinity Fabric.
link_pair_loss:
  value: {default: 0.12, cpu: 0.001}
  table: collectives
  spread: 0.6
  most: 0.4
  source: The share of it that two ranks lose, as they use fewer channels. Four lose half as much.
switch_gain:
  value: {default: 1.0, hopper: 1.28, blackwell: 1.1}
  table: collectives
  scope_spread: 0.1
  source: What an all-reduce of more than four ranks gains where the NVSwitch does the sums.
all_to_all_share:
  value: 0.9
  table: collectives
  spread: 0.2
  most: 1.0
  source: What an all-to-all reaches of a ring's bandwidth.
collective_us:
  value: {default: 6, cpu: 1}
  <<: &links-shape {table: collectives, spread: 0.7, scope_spread: 0.3}
  source: The least that an NCCL kernel takes.
link_hop_us:
  value: {default: 1.0, cpu: 60}
  <<: *links-shape
  source: Each hop of a ring within a node.
link_ramp_us:
  value: {default: 6, cpu: 60}
  <<: *links-shape
  source: Filling and draining the pipeline of chunks, which keeps mid-sized messages off the peak.
custom_all_reduce_us:
  value: {default: 4, cpu: 120}
  <<: *links-shape
  source: The least that an engine's own all-reduce takes. It reads its peers' memory directly.
custom_all_reduce_share:
  value: 0.6
  table: collectives
  spread: 0.5
  most: 1.0
  source: What it reaches of a ring's bandwidth.
pcie_pair_efficiency:
  value: {default: 0.6, cpu: 1.0}
  table: collectives
  spread: 0.2
  most: 1.0
  source: A ring's bus bandwidth between two GPUs on PCIe.
pcie_four_share:
  value: {default: 0.75, cpu: 0.5}
  <<: &host {table: collectives, spread: 0.02, site_spread: 1.5}
  most: 1.2
  source: >-
    What three or four GPUs keep of it. Two sound hosts keep 0.7 and 1.1, and a third keeps 0.25.
    This belongs to the host and not to the GPU, so only a fit to your own machine moves it far.
pcie_eight_share:
  value: {default: 0.7, cpu: 0.5}
  <<: *host
  most: 1.2
  source: The same for more than four. The same hosts keep 0.65, 1.1 and 0.08.
through_host_share:
  value: 0.7
  source: What is left without peer-to-peer access, when the host's memory is a stop. An estimate.
network_efficiency:
  value: 0.9
  <<: &network {table: collectives, by: network, spread: 0.1, scope_spread: 0.25}
  most: 0.98
  source: A ring's bus bandwidth over the node's network, for huge messages.
network_most_gb_per_second:
  value: {default: 1000000, tcp: 4}
  by: network
  source: >-
    What a node sends at most when its host copies every byte. NCCL reaches about 3 GB/s on
    Polaris over TCP (argonne-lcf/alcf-nccl-tests) and on AWS's g6e (aws/aws-ofi-nccl issue 547).
network_all_to_all_share:
  value: 0.9
  <<: *network
  most: 1.0
  source: What an all-to-all reaches of that.
network_hop_us:
  value: {default: 7, cpu: 100}
  <<: &network-shape {table: collectives, by: network, spread: 0.4, scope_spread: 0.6}
  source: Each hop from one node to another.
network_peer_us:
  value: 3
  <<: *network-shape
  source: Each peer on another node that an all-to-all sends to.
network_ramp:
  value: 1.0
  <<: *network-shape
  source: The time to fill and drain the pipeline of chunks, over that of the hops.

dispatch_gb_per_second:
  value: 330
  <<: &dispatch {table: dispatch, spread: 0.5}
  source: What DeepEP's 20 multiprocessors copy at most, in its mode for throughput.
dispatch_us:
  value: 40
  <<: *dispatch
  source: The least that this mode takes, with its notification.
dispatch_hop_us:
  value: 30
  <<: *dispatch
  source: What each doubling of the nodes adds.
dispatch_low_latency_us:
  value: 15
  <<: *dispatch
  source: The least that its mode for low latency takes.
dispatch_low_latency_share:
  value: 0.7
  <<: *dispatch
  most: 1.0
  source: What that mode reaches of a ring's bandwidth on NVLink.

# These describe how kernels are timed, and price nothing in a job (calibration/kernels_bursts.py).
burst_clock_gain:
  value: {default: 0.1, unthrottled: 0.001, cpu: 0.001}
  table: matmul
  spread: 0.7
  scope_spread: 0.7
  source: How much faster the clock is before the power limit lowers it.
burst_cache_gain:
  value: {default: 1.5, ada: 4, blackwell-graphics: 3, cpu: 1}
  table: matmul
  spread: 0.3
  scope_spread: 0.4
  source: The bandwidth of the L2 cache over that of the memory.
burst_matmul_mib:
  value: {default: 2, ampere: 5, hopper: 5, ada: 16, blackwell: 16, blackwell-graphics: 20}
  table: matmul
  spread: 0.5
  scope_spread: 0.5
  source: A matmul of this size is half in the cache. The benchmark turns through several copies.
burst_cache_mib:
  value: {default: 4, ampere: 20, hopper: 25, ada: 90, blackwell: 60, blackwell-graphics: 110}
  table: attention
  scope_spread: 0.3
  source: The same for attention. It is the L2 cache's size, or half of it where the cache is split.
