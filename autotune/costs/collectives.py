"""What a collective costs over the links that its ranks really cross."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import hypot, log2, sqrt

from autotune.costs.constants import Rates
from autotune.specs.hardware.cluster import Cluster

_CUBE_GPUS = 8  # a DGX-1 has no switch, and a DGX-2, with 16, has one
# The links of each GPU that rings can use within a pair, a quad and the whole of its cube.
_CUBE_LINKS = {2: 1, 4: 4, 8: 6}
_LONGEST_CHAIN = 8  # hops within an NVLink domain: a switch that sums needs no longer ring
_LEAST_SWITCH_RANKS = 5  # from which NCCL lets the switch do an all-reduce's sums


@dataclass(frozen=True, kw_only=True)
class LinkRates:
    """What a communication library reaches of the nominal figures."""

    kernels: Rates  # the cost model's constants for this GPU
    networks: Mapping[str | None, Rates]  # and for each kind of network
    # What a whole job keeps of them.
    link_share: float = 1.0
    network_share: float = 1.0
    latency_factor: float = 1.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Group:
    """Ranks that communicate together, and the slowest link among them.

    A node here is an NVLink domain, so that a whole NVL72 rack counts as one.
    """

    ranks: int
    nodes: int
    bytes_per_second: float  # one way, for each rank of a ring
    in_node_bytes_per_second: float
    network_bytes_per_second: float  # of the share of a node's network that its members own
    hop_seconds: float  # on the slowest link
    link_hop_seconds: float
    least_seconds: float
    link_ramp_seconds: float
    switch_gain: float  # for an all-reduce within a node
    direct: bool  # each rank can read the memory of every other
    kernels: Rates
    network: Rates


def group_of(cluster: Cluster, ranks: int, stride: int, rates: LinkRates) -> Group:
    """`ranks` GPUs that lie `stride` apart, while all the groups like it are busy too."""
    gpu, kernels, network = cluster.gpu, rates.kernels, rates.networks[cluster.network]
    domain, span = min(cluster.gpus, cluster.gpus_per_domain), ranks * stride
    members = ranks
    if ranks > 1 and cluster.gpus > domain:
        if domain > cluster.gpus_per_node:
            # A scheduler gives a job an equal part of each rack, such as 64 of the 72 GPUs.
            domain = -(-cluster.gpus // -(-cluster.gpus // domain))
            members = max(1, min(ranks, domain // stride))
        elif domain % span:
            members = max(1, min(ranks - 1, domain // stride))
    nodes, microsecond = -(-ranks // members), 1e-6 * rates.latency_factor
    in_node = _in_node_bytes_per_second(cluster, members, stride, kernels) * rates.link_share
    # A ring leaves a node once, through the share of the node's network that its members own.
    outside = min(cluster.inter_node_gbps / 8, network.network_most_gb_per_second) * 1e9
    outside *= network.network_efficiency * rates.network_share * members / cluster.ranks_per_node
    speed = in_node if nodes == 1 else outside if members == 1 else min(in_node, outside)
    on_pcie = gpu.link == "pcie"
    sums = gpu.link == "nvlink" and members >= _LEAST_SWITCH_RANKS
    return Group(
        ranks=ranks,
        nodes=nodes,
        bytes_per_second=speed,
        in_node_bytes_per_second=in_node,
        network_bytes_per_second=outside,
        hop_seconds=(network.network_hop_us if nodes > 1 else kernels.link_hop_us) * microsecond,
        link_hop_seconds=kernels.link_hop_us * microsecond,
        least_seconds=kernels.collective_us * microsecond,
        link_ramp_seconds=kernels.link_ramp_us * microsecond,
        switch_gain=kernels.switch_gain if sums else 1.0,
        direct=nodes == 1 and (not on_pcie or (ranks == 2 and gpu.peer_to_peer)),
        kernels=kernels,
        network=network,
    )


def all_gather_seconds(payload_bytes: float, group: Group) -> float:
    """Also a reduce-scatter. The payload is the whole, gathered tensor."""
    if group.ranks == 1:
        return 0.0
    return _pipelined(_wire_seconds(payload_bytes, group), _ring_seconds(group), group)


def all_reduce_seconds(payload_bytes: float, group: Group, *, custom: bool = False) -> float:
    """`custom` is for an engine that has a kernel of its own, and picks the faster of the two."""
    # Each byte travels twice, to be summed and then shared.
    # Source: NVIDIA/nccl-tests, doc/PERFORMANCE.md, "AllReduce".
    if group.ranks == 1:
        return 0.0
    wire, hops = 2 * _wire_seconds(payload_bytes, group), 2 * _ring_seconds(group)
    if group.nodes == 1:
        if group.switch_gain > 1:
            hops = min(hops, 2 * _LONGEST_CHAIN * group.link_hop_seconds)
        seconds = _pipelined(wire / group.switch_gain, hops, group)
        if custom and group.direct:
            own = wire / group.kernels.custom_all_reduce_share
            return min(seconds, group.kernels.custom_all_reduce_us * 1e-6 + own)
        return seconds
    members = group.ranks / group.nodes
    if group.nodes == 2 and group.switch_gain > 1:
        # The switches sum within each node, and the one sum crosses the network once each way.
        inside = 2 * (1 - 1 / members) / (group.in_node_bytes_per_second * group.switch_gain)
        wire = payload_bytes * max(inside, 1 / group.network_bytes_per_second)
    # A tree has fewer hops than a ring, and moves as many bytes as the longest ring.
    chain = min(members - 1, _LONGEST_CHAIN) * group.link_hop_seconds
    return _pipelined(wire, min(hops, 2 * (chain + log2(group.nodes) * group.hop_seconds)), group)


def all_to_all_seconds(payload_bytes: float, group: Group) -> float:
    """The payload is what each rank holds. No ring pools the node's network here."""
    if group.ranks == 1:
        return 0.0
    members = group.ranks / group.nodes
    inside = payload_bytes * (members - 1) / group.ranks / group.in_node_bytes_per_second
    inside /= group.kernels.all_to_all_share
    if group.nodes == 1:
        return _pipelined(inside, 2 * group.hop_seconds, group)
    network = group.network
    speed = group.network_bytes_per_second / members * network.network_all_to_all_share
    peers = (group.ranks - members) * network.network_peer_us * 1e-6
    wire = max(inside, payload_bytes * (1 - 1 / group.nodes) / speed)
    return _pipelined(wire, 2 * group.hop_seconds, group) + peers


def dispatch_seconds(
    tokens: float,
    token_bytes: float,
    experts_per_token: float,
    group: Group,
    *,
    low_latency: bool = False,
) -> float:
    """DeepEP's dispatch of each rank's `tokens` to their experts, or its combine of the results.

    For throughput, a token crosses the network once for each node that wants it, and NVLink once
    for each rank. For low latency, it is sent to each of its experts directly.
    """
    if group.ranks == 1:
        return 0.0
    kernels, ranks, nodes = group.kernels, group.ranks, group.nodes
    link = group.in_node_bytes_per_second
    if low_latency:
        inside = experts_per_token * (1 / nodes - 1 / ranks)
        inside /= link * kernels.dispatch_low_latency_share
        copies = experts_per_token
        least = kernels.dispatch_low_latency_us * 1e-6 + (nodes > 1) * group.hop_seconds
    else:
        wanting = ranks * (1 - (1 - 1 / ranks) ** experts_per_token)
        inside = wanting * max(1e-9 / kernels.dispatch_gb_per_second, (1 - nodes / ranks) / link)
        copies = nodes * (1 - (1 - 1 / nodes) ** experts_per_token)
        least = (kernels.dispatch_us + kernels.dispatch_hop_us * log2(nodes)) * 1e-6
    outside = copies * (1 - 1 / nodes) * ranks / nodes / group.network_bytes_per_second
    return least + tokens * token_bytes * hypot(inside, outside)


def send_seconds(payload_bytes: float, group: Group) -> float:
    """From each rank of the group to its neighbour. The slowest pair counts."""
    if group.ranks == 1:
        return 0.0
    return _pipelined(payload_bytes / group.bytes_per_second, group.hop_seconds, group)


def _wire_seconds(payload_bytes: float, group: Group) -> float:
    return payload_bytes * (group.ranks - 1) / group.ranks / group.bytes_per_second


def _ring_seconds(group: Group) -> float:
    inside = (group.ranks - group.nodes) * group.link_hop_seconds
    return inside + (group.nodes - 1) * group.hop_seconds


def _pipelined(wire_seconds: float, hops_seconds: float, group: Group) -> float:
    # A message goes in chunks, and the best chunk size leaves a cost that grows with the root of
    # the time on the wire. So mid-sized messages get far less than the peak.
    ramp = group.link_ramp_seconds
    if group.nodes > 1:
        ramp += group.network.network_ramp * hops_seconds
    return group.least_seconds + hops_seconds + wire_seconds + sqrt(wire_seconds * ramp)


def _in_node_bytes_per_second(cluster: Cluster, ranks: int, stride: int, kernels: Rates) -> float:
    gpu = cluster.gpu
    speed = gpu.link_gb_per_second * 1e9
    if gpu.link == "pcie":
        if gpu.bridged and gpu.bridge_gb_per_second and stride == 1:
            if ranks <= 2:
                return (
                    gpu.bridge_gb_per_second
                    * 1e9
                    * kernels.link_efficiency
                    * (1 - kernels.link_pair_loss)
                )
            # A ring crosses PCIe only between the pairs, so each card uses its link one way.
            speed *= kernels.host_link_efficiency / kernels.pcie_pair_efficiency
            ranks = -(-ranks // 2)
        if ranks > 2:  # pairs of cards share a switch or a host bridge
            speed *= kernels.pcie_four_share if ranks <= 4 else kernels.pcie_eight_share
        through_host = 1.0 if gpu.peer_to_peer else kernels.through_host_share
        return speed * kernels.pcie_pair_efficiency * through_host
    speed *= kernels.link_efficiency
    switchless = gpu.generation == "volta" and cluster.gpus_per_node <= _CUBE_GPUS
    if switchless and cluster.gpus_per_node == _CUBE_GPUS:
        return speed * _CUBE_LINKS.get(ranks, 2) / _CUBE_LINKS[_CUBE_GPUS]
    if gpu.link == "mesh" or switchless:
        # Only the links to the group's own members carry anything.
        return speed * min(1, max(1, ranks - 1) / max(1, cluster.gpus_per_node - 1))
    return speed * (1 - kernels.link_pair_loss * 2 / max(2, ranks))
