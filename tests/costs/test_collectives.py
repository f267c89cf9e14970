import pytest

from autotune.costs.collectives import (
    all_gather_seconds,
    all_reduce_seconds,
    all_to_all_seconds,
    dispatch_seconds,
    group_of,
    send_seconds,
)
from autotune.costs.model import Derating, KernelCosts
from autotune.specs.hardware.resolve import resolve_cluster

GB = 10**9


def group(ranks, stride=1, derating=None, **cluster):
    values = {"gpu": "a100", "gpus": 48, "inter_node_gbps": 800} | cluster
    cluster = resolve_cluster(values, detect=False)
    return group_of(cluster, ranks, stride, KernelCosts(cluster.gpu, derating=derating).links)


@pytest.mark.parametrize(
    ("ranks", "stride", "share"), [(16, 1, 1), (6, 8, 1 / 8), (12, 4, 1 / 4), (3, 1, 1 / 4)]
)
def test_a_ring_gets_its_members_share_of_the_nodes_network(ranks, stride, share):
    assert 0.9 < group(ranks, stride).bytes_per_second / (share * 100 * GB) <= 1


def test_large_messages_take_the_time_of_their_bytes():
    across = group(6, 8)
    second = across.bytes_per_second

    assert all_gather_seconds(1.2 * second, across) == pytest.approx(1, rel=0.03)
    assert all_reduce_seconds(1.2 * second, across) == pytest.approx(2, rel=0.03)
    assert send_seconds(second, across) == pytest.approx(1, rel=0.03)


@pytest.mark.parametrize(("mib", "bus_gb_per_second"), [(64, 347), (512, 450), (4096, 473)])
def test_all_reduce_follows_the_published_curve_of_8_h200s(mib, bus_gb_per_second):
    # Source: stas00/ml-engineering, network/README.md.
    seconds = all_reduce_seconds(mib * 2**20, group(8, gpu="h200"))

    assert mib * 2**20 * 1.75 / seconds / GB == pytest.approx(bus_gb_per_second, rel=0.1)


def test_only_the_stages_at_a_nodes_edge_share_its_network():
    assert send_seconds(50 * GB, group(24, 2)) == pytest.approx(1, rel=0.1)


def test_two_gpus_of_a_mesh_have_only_the_link_between_them():
    two, eight = (group(ranks, gpu="mi300x").bytes_per_second for ranks in (2, 8))

    assert two == pytest.approx(eight / 7)


@pytest.mark.parametrize(("gpus", "ranks", "racks"), [(72, 72, 1), (256, 64, 1), (256, 256, 4)])
def test_a_rack_of_gb200s_talks_over_nvlink(gpus, ranks, racks):
    assert group(ranks, gpu="gb200", gpus=gpus).nodes == racks


def test_the_same_gpus_without_the_rack_wait_for_their_network():
    rack, nodes = (group(32, gpu="gb200", gpus=64, nvlink_domain=size) for size in (72, 4))

    assert all_to_all_seconds(GB, nodes) > 10 * all_to_all_seconds(GB, rack)


def test_an_engines_own_all_reduce_gains_on_small_messages_alone():
    node = group(8, gpu="h100")

    assert all_reduce_seconds(2**14, node, custom=True) < all_reduce_seconds(2**14, node) / 2
    assert all_reduce_seconds(GB, node, custom=True) == all_reduce_seconds(GB, node)


def test_deepep_sends_a_token_to_a_node_once_for_all_of_its_experts():
    two_nodes = group(16, gpu="h100")

    seconds = dispatch_seconds(8192, 7168, 8, two_nodes)

    assert seconds < all_to_all_seconds(8192 * 7168 * 8, two_nodes) / 3


def test_a_network_that_passes_through_the_host_cannot_fill_a_fast_link():
    assert group(16, network="tcp").bytes_per_second < 5 * GB


def test_a_geforce_pays_for_its_lack_of_peer_to_peer():
    assert group(2, gpu="rtx-4090").bytes_per_second < group(2, gpu="l40s").bytes_per_second


def test_a_jobs_derating_slows_only_the_link_that_it_names():
    slow = Derating(network=0.5)

    assert group(16, derating=slow).bytes_per_second == group(16).bytes_per_second / 2
    assert group(8, derating=slow).bytes_per_second == group(8).bytes_per_second
