from pathlib import Path

import pytest

from autotune.jobs.threads.job import resolve_job
from autotune.jobs.threads.search import ENGINES
from autotune.jobs.threads.space import ThreadSpace, counts_around, first_counts
from autotune.jobs.threads.trials import pinned_cpus, thread_variables
from autotune.specs.hardware.topology import (
    Core,
    Topology,
    detect,
    format_cpus,
    linux_topology,
    macos_topology,
)

CPU = "sys/devices/system/cpu/cpu"


def linux(files, allowed):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    return linux_topology(Path(), allowed)


def two_sockets(allowed=range(80), **more):
    """2 x 20 cores, whose siblings are numbered 40 apart."""
    files = {
        f"{CPU}{n}/topology/thread_siblings_list": f"{n % 40},{n % 40 + 40}" for n in range(80)
    }
    files["sys/devices/system/node/node0/cpulist"] = "0-19,40-59"
    files["sys/devices/system/node/node1/cpulist"] = "20-39,60-79"
    return linux(files | more, allowed)


def test_two_sockets_give_counts_at_a_node_the_cores_and_the_hardware_threads():
    machine = two_sockets()

    assert machine.describe() == "40 cores, 80 hardware threads, 2 NUMA nodes"
    assert first_counts(machine) == [1, 2, 4, 8, 16, 20, 32, 40, 64, 80]


def test_affinity_hides_the_other_cpus():
    assert two_sockets(allowed=[2, 3, 42]).describe() == "2 cores, 3 hardware threads"


def test_intel_hybrid_chip_has_its_performance_cores_first():
    siblings = {n: f"{n - n % 2}-{n - n % 2 + 1}" if n < 12 else n for n in range(20)}
    files = {f"{CPU}{n}/topology/thread_siblings_list": text for n, text in siblings.items()}

    machine = linux(files | {"sys/devices/cpu_atom/cpus": "12-19"}, range(20))

    assert machine.describe() == "14 cores (6 performance, 8 efficiency), 20 hardware threads"
    assert {1, 4, 6, 12, 14, 20} <= set(first_counts(machine))
    assert pinned_cpus({"threads": 6, "bind": "cores"}, machine) == [[0, 2, 4, 6, 8, 10]]


def test_arm_little_cores_are_known_by_their_capacity():
    machine = linux({f"{CPU}{n}/cpu_capacity": 446 if n < 4 else 1024 for n in range(6)}, range(6))

    assert [core.cpus for core in machine.performance_cores] == [(4,), (5,)]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/job",
            "sys/fs/cgroup/pod/cpu.max": "250000 100000",
            "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
        },
        {
            "proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/docker/unmounted",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 250000,
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
        },
    ],
    ids=["v2, on a parent", "v1, in a container"],
)
def test_quota_bounds_the_counts_but_for_one(files):
    machine = two_sockets(**files)

    assert (machine.quota, machine.usable) == (2.5, 3)
    assert first_counts(machine) == [1, 2, 3, 6]


def test_apple_silicon_is_read_from_sysctl():
    listing = (
        "hw.physicalcpu: 12\nhw.logicalcpu: 12\nhw.perflevel0.physicalcpu: 8\nhw.model: Mac14,9"
    )

    machine = macos_topology(listing)

    assert machine.describe() == "12 cores (8 performance, 4 efficiency)"
    assert pinned_cpus({"threads": 8, "bind": "cores"}, machine) == [None]


def test_this_machine_agrees_with_joblib():
    import joblib

    assert 1 <= detect().usable <= joblib.cpu_count()


def test_refinement_prefers_round_counts_and_comes_to_an_end():
    assert counts_around(64, [32, 64, 128], most=128) == [48, 96]
    assert counts_around(64, [60, 64, 68], most=128) == []
    assert counts_around(4, [2, 4, 8], most=4) == [3]


def test_policies_are_tried_once_the_leader_has_no_untried_neighbour():
    job = resolve_job({"model": "stories260K"})
    space = ThreadSpace(job, ENGINES["torch"](job, Path()), two_sockets())
    leader = next(settings for settings in space.entrants if settings["threads"] == 4)

    neighbours = space.refine(leader, space.entrants)
    beside = [leader | {"threads": count} for count in (3, 5)]
    policies = space.refine(leader, space.entrants + beside)

    assert [settings["threads"] for settings in neighbours] == [3, 6]
    assert [(s["wait_policy"], s["bind"]) for s in policies] == [
        ("active", "default"),
        ("passive", "default"),
        ("default", "close"),
        ("default", "cores"),
        ("default", "spread"),
    ]
    assert space.default["threads"] is None


def test_bound_instances_get_cores_of_their_own():
    pins = pinned_cpus({"threads": 20, "instances": 2, "bind": "close"}, two_sockets())

    assert list(map(format_cpus, pins)) == ["0-19", "20-39"]


def test_more_threads_than_cores_lifts_the_cap_of_mkl():
    machine = Topology(cores=(Core((0, 1)),))

    assert thread_variables(2, ["MKL_NUM_THREADS"], len(machine.cores))["MKL_DYNAMIC"] == "FALSE"
