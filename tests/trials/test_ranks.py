import sys
from contextlib import closing
from dataclasses import replace

import pytest

from autotune.errors import InvalidInput
from autotune.trials.classify import failure
from autotune.trials.command import Ending, Resources
from autotune.trials.context import Slot
from autotune.trials.launcher import launcher_for
from autotune.trials.outcome import Status
from tests.trials.support import alive, toy

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ranks need Linux")
TWO = Resources(ranks=2)


@pytest.fixture(scope="module")
def launcher():
    with closing(launcher_for()) as launcher:
        yield launcher


def introductions(launcher, context, resources=TWO, **spec):
    events = []
    finished = launcher.run_workload(toy("introduce", **spec), context, resources, events.append)
    assert finished.ok, finished.output
    return sorted(events, key=lambda event: event["rank"])


def test_ranks_form_a_group_and_their_long_events_arrive_whole(launcher, context):
    events = introductions(launcher, context, Resources(ranks=3, threads=2), padding=200_000)

    assert [(e["rank"], e["total"], e["threads"]) for e in events] == [(r, 6, 2) for r in range(3)]
    assert {len(event["padding"]) for event in events} == {200_000}


def test_ranks_listen_on_loopback_only(launcher, context):
    assert [event["listening"] for event in introductions(launcher, context)] == [["127.0.0.1"]] * 2


def test_real_oom_of_one_rank_outranks_its_peers_errors(launcher, context):
    def outcome(mib):
        return failure(launcher.run_workload(toy("allocate", 0.25, mib=mib), context, TWO))

    assert outcome(200) is None
    assert outcome(300).status is Status.OOM
    assert "can't allocate memory" in outcome(300).reason


def test_threads_of_process_groups_take_little_of_the_limit_and_lack_of_room_is_an_oom(
    launcher, context
):
    def outcome(groups):
        return failure(launcher.run_workload(toy("make_groups", 0.03, groups=groups), context, TWO))

    assert outcome(4) is None
    assert outcome(100).status is Status.OOM


def test_failure_is_named_by_its_first_real_error(launcher, context):
    outcome = failure(launcher.run_workload(toy("fail"), context, TWO))

    assert (outcome.status, outcome.reason) == (Status.FAILED, "ValueError: heads do not divide")


def test_killed_rank_is_named_and_not_taken_for_an_oom(launcher, context):
    outcome = failure(launcher.run_workload(toy("die"), context, TWO))

    assert outcome.status is Status.FAILED
    assert outcome.reason.startswith("a rank was killed by SIGKILL")


def test_stop_and_time_out_end_the_ranks_and_keep_the_parent_warm(launcher, context):
    parent = introductions(launcher, context)[0]["parent"]
    pids = []

    def stop(event):
        pids.extend(event["pids"])
        return True

    stopped = launcher.run_workload(toy("hang"), context, TWO, stop)
    hung = launcher.run_workload(toy("hang"), replace(context, timeout_seconds=0.3), TWO)

    assert (stopped.ending, failure(hung).status) == (Ending.STOPPED, Status.HUNG)
    assert [alive(pid) for pid in pids] == [False, False]
    assert introductions(launcher, context)[0]["parent"] == parent


def test_cuda_ranks_start_afresh_and_name_the_gpus_that_they_lack(launcher, context):
    without_gpus = replace(context, slot=Slot(gpus=()))

    finished = launcher.run_workload(toy("introduce"), without_gpus, Resources(device="cuda"))

    assert "GPUs are needed on this node" in failure(finished).reason


def test_slots_share_no_gpu_and_no_physical_core(launcher):
    cores = [(core, core + 8) for core in range(8)]

    slots = launcher.slots(4, Resources(ranks=2, device="cuda"), gpus="01234", cores=cores)

    assert slots == [
        Slot(gpus=("0", "1"), cpus=(0, 8, 1, 9, 2, 10, 3, 11)),
        Slot(gpus=("2", "3"), cpus=(4, 12, 5, 13, 6, 14, 7, 15)),
    ]


@pytest.mark.parametrize("resources", [Resources(ranks=2, threads=2), Resources(exclusive=True)])
def test_trials_that_would_disturb_each_other_get_one_slot(launcher, resources):
    assert launcher.slots(4, resources, cores=[(core,) for core in range(6)]) == [Slot()]


def test_slurm_options_without_slurm_are_refused():
    with pytest.raises(InvalidInput, match="Add --launcher slurm"):
        launcher_for(partition="gpu")
