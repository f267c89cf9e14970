import pytest

from autotune.costs.collectives import (
    LinkRates,
    all_gather_seconds,
    all_reduce_seconds,
    group_of,
    send_seconds,
)
from autotune.hardware.resolve import resolve_cluster

GB = 10**9
RATES = LinkRates(link_efficiency=1, network_efficiency=1, network_latency_seconds=0)


def group(ranks, stride, rates=RATES, **cluster):
    values = {"gpu": "a100", "gpus": 48, "inter_node_gbps": 800} | cluster
    return group_of(resolve_cluster(values, detect=False), ranks, stride, rates)


@pytest.mark.parametrize(
    ("ranks", "stride", "gb_per_second"),
    [(8, 1, 300), (4, 2, 300), (16, 1, 100), (6, 8, 12.5), (12, 4, 25), (3, 1, 25)],
)
def test_a_ring_gets_its_share_of_the_slowest_link_that_it_crosses(ranks, stride, gb_per_second):
    assert group(ranks, stride).bytes_per_second == gb_per_second * GB


def test_large_messages_take_the_time_of_their_bytes():
    across = group(6, 8)

    assert all_gather_seconds(15 * GB, across) == pytest.approx(1)
    assert all_reduce_seconds(15 * GB, across) == pytest.approx(2)
    assert send_seconds(12.5 * GB, across) == pytest.approx(1)


@pytest.mark.parametrize(("mib", "bus_gb_per_second"), [(8, 156), (64, 347), (512, 450)])
def test_all_reduce_follows_the_published_curve_of_8_h200s(mib, bus_gb_per_second):
    # Source: stas00/ml-engineering, network/README.md.
    node = group(8, 1, LinkRates(link_efficiency=1.08, link_latency_seconds=2e-6), gpu="h200")

    seconds = all_reduce_seconds(mib * 2**20, node)

    assert mib * 2**20 * 1.75 / seconds / GB == pytest.approx(bus_gb_per_second, rel=0.1)


def test_only_the_stages_at_a_nodes_edge_share_its_network():
    assert send_seconds(50 * GB, group(24, 2)) == pytest.approx(1)


def test_two_gpus_of_a_mesh_have_only_the_link_between_them():
    assert group(2, 1, gpu="mi300x").bytes_per_second == 64 * GB
