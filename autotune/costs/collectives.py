"""What a collective costs over the links that its ranks really cross."""

from dataclasses import dataclass
from math import log2, sqrt

from autotune.hardware.cluster import Cluster


@dataclass(frozen=True, kw_only=True)
class LinkRates:
    """What a communication library reaches of the nominal figures."""

    link_efficiency: float = 0.8  # between the GPUs of a node
    link_latency_seconds: float = 1.5e-6  # for each hop of a ring
    network_efficiency: float = 0.8
    network_latency_seconds: float = 6e-6


@dataclass(frozen=True, kw_only=True)
class Group:
    """Ranks that communicate together, and the slowest link among them."""

    ranks: int
    nodes: int
    bytes_per_second: float  # one way, for each rank
    in_node_bytes_per_second: float
    hop_seconds: float


def group_of(cluster: Cluster, ranks: int, stride: int, rates: LinkRates) -> Group:
    """`ranks` GPUs that lie `stride` apart, while all the groups like it are busy too."""
    per_node = min(cluster.gpus, cluster.gpus_per_domain)
    span = ranks * stride
    aligned = cluster.gpus == per_node or per_node % span == 0
    aligned |= cluster.gpus_per_node < per_node >= span
    if ranks == 1 or aligned:
        speed = _in_node_bytes_per_second(cluster, ranks, rates)
        return Group(
            ranks=ranks,
            nodes=1,
            bytes_per_second=speed,
            in_node_bytes_per_second=speed,
            hop_seconds=rates.link_latency_seconds,
        )
    # A ring leaves a node once, through the share of the node's network that its members own.
    members = max(1, min(ranks - 1, per_node // stride))
    speed = _network_bytes_per_second(cluster, rates) * members / cluster.ranks_per_node
    in_node = _in_node_bytes_per_second(cluster, members, rates)
    return Group(
        ranks=ranks,
        nodes=-(-ranks // members),
        bytes_per_second=min(speed, in_node) if members > 1 else speed,
        in_node_bytes_per_second=in_node,
        hop_seconds=rates.network_latency_seconds,
    )


def all_gather_seconds(payload_bytes: float, group: Group) -> float:
    """Also a reduce-scatter. The payload is the whole, gathered tensor."""
    if group.ranks == 1:
        return 0.0
    return _pipelined(_wire_seconds(payload_bytes, group), (group.ranks - 1) * group.hop_seconds)


def all_reduce_seconds(payload_bytes: float, group: Group, *, custom: bool = False) -> float:
    # Each byte travels twice, to be summed and then shared. Between nodes NCCL sums up a tree.
    # Source: NVIDIA/nccl-tests, doc/PERFORMANCE.md, "AllReduce".
    if group.ranks == 1:
        return 0.0
    members, wire = group.ranks / group.nodes, _wire_seconds(payload_bytes, group)
    if group.nodes > 1:
        # Summing within each node first leaves less to cross the network than one ring does.
        inside = payload_bytes * (1 - 1 / members) / group.in_node_bytes_per_second
        wire = min(wire, inside + payload_bytes * (1 - 1 / group.nodes) / group.bytes_per_second)
    hops = 2 * (members - 1 + log2(group.nodes))
    return _pipelined(2 * wire, hops * group.hop_seconds)


def all_to_all_seconds(payload_bytes: float, group: Group) -> float:
    """The payload is what each rank holds. No ring pools the node's network here."""
    if group.ranks == 1:
        return 0.0
    wire = _wire_seconds(payload_bytes, group)
    if group.nodes > 1:
        members = group.ranks / group.nodes
        wire = payload_bytes * (1 - 1 / group.nodes) * members / group.bytes_per_second
    return _pipelined(wire, 2 * group.hop_seconds)


def dispatch_seconds(
    tokens: float,
    token_bytes: float,
    experts_per_token: float,
    group: Group,
    *,
    low_latency: bool = False,
) -> float:
    """DeepEP's dispatch of each rank's `tokens` to their experts, or its combine of the results."""
    return all_to_all_seconds(tokens * token_bytes * experts_per_token, group)


def send_seconds(payload_bytes: float, group: Group) -> float:
    """From each rank of the group to its neighbour. The slowest pair counts."""
    if group.ranks == 1:
        return 0.0
    return _pipelined(payload_bytes / group.bytes_per_second, 2 * group.hop_seconds)


def _wire_seconds(payload_bytes: float, group: Group) -> float:
    return payload_bytes * (group.ranks - 1) / group.ranks / group.bytes_per_second


def _pipelined(wire_seconds: float, latency_seconds: float) -> float:
    # A message goes in chunks, and the best chunk size leaves a cost that grows with the root of
    # both terms. So mid-sized messages get far less than the peak, as in the all-reduce curves
    # of stas00/ml-engineering, network/README.md.
    return wire_seconds + latency_seconds + sqrt(wire_seconds * latency_seconds)


def _in_node_bytes_per_second(cluster: Cluster, ranks: int, rates: LinkRates) -> float:
    gpu = cluster.gpu
    speed = gpu.link_gb_per_second * 1e9 * rates.link_efficiency
    if gpu.link == "mesh":  # only the links to the group's own members carry anything
        return speed * max(1, ranks - 1) / max(1, cluster.gpus_per_node - 1)
    if gpu.link == "pcie" and ranks > 2:  # pairs of cards share a switch or a host bridge
        return speed / 2
    return speed


def _network_bytes_per_second(cluster: Cluster, rates: LinkRates) -> float:
    return cluster.inter_node_gbps * 1e9 / 8 * rates.network_efficiency
