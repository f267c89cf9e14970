import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from autotune.jobs.timing.cpu_slots import CpuSlots
from autotune.specs.hardware.topology import Core, Topology
from autotune.trials.context import TrialContext
from autotune.trials.outcome import Outcome, Status

CONTEXT = TrialContext(folder=Path("trial"))


def machine(cores):
    return Topology(cores=tuple(Core((n, n + cores)) for n in range(cores)))


def ran(cpu_share):
    return Outcome(status=Status.OK, value=1, figures={"wall_seconds": 1, "cpu_seconds": cpu_share})


def test_slots_are_disjoint_whole_cores_wide_enough_for_the_widest_trial():
    slots = CpuSlots(machine(8), jobs=4, width=3)

    assert [sorted(slot.cpus) for slot in slots.slots] == [
        [0, 1, 2, 3, 8, 9, 10, 11],
        [4, 5, 6, 7, 12, 13, 14, 15],
    ]


def test_busy_trials_never_share_a_cpu():
    slots, in_use, clashes = CpuSlots(machine(2), jobs=4, width=1), [], []

    def busy(settings, context):
        cpus = set(context.slot.cpus or range(4))
        clashes.extend(other for other in in_use if other & cpus)
        in_use.append(cpus)
        threading.Event().wait(0.005)
        in_use.remove(cpus)
        return ran(1)

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(
            pool.map(lambda n: slots.run(busy, {}, CONTEXT, alone=n % 5 == 0), range(20))
        )

    assert not clashes
    assert all(outcome.status is Status.OK for outcome in outcomes)
    assert "2 at a time, not 4" in slots.warnings()[0]


def test_trials_that_only_wait_all_run_at_once():
    slots, together = CpuSlots(machine(1), jobs=4, width=1), threading.Barrier(4, timeout=30)
    slots.run(lambda settings, context: ran(0.01), {}, CONTEXT)

    def meet(settings, context):
        together.wait()
        return ran(0.01)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: slots.run(meet, {}, CONTEXT), range(4)))

    assert not slots.warnings()


def test_trial_that_turns_out_busy_among_waiting_ones_is_run_again_alone():
    slots = CpuSlots(machine(1), jobs=4, width=1)
    slots.run(lambda settings, context: ran(0.01), {}, CONTEXT)

    statuses = [slots.run(lambda settings, context: ran(1), {}, CONTEXT).status for _ in range(2)]

    assert statuses == [Status.TRANSIENT, Status.OK]
