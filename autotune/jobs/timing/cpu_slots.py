"""Share this machine among trials that run side by side, so that none disturbs another.

A slot is a set of whole cores. With more workers than slots, a trial waits for a free slot, unless
every trial so far has done nothing but wait itself: then they all run at once.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from autotune.specs.hardware.topology import Topology
from autotune.trials.command import Resources
from autotune.trials.context import Slot, TrialContext
from autotune.trials.device_locks import lock_devices
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Settings

WAITING_SHARE = 0.2  # a trial that only waits keeps a CPU busy for less of its time than this
_POLL_SECONDS = 0.05


class CpuSlots:
    def __init__(self, topology: Topology, jobs: int, width: int) -> None:
        """`width` is the number of cores that the widest trial needs."""
        cores = topology.performance_cores  # slots must be alike
        count = min(jobs, min(len(cores), topology.usable) // width) if topology.can_pin else 1
        self.slots = [Slot()]
        if count > 1:
            shares = (
                cores[n * (len(cores) // count) :][: len(cores) // count] for n in range(count)
            )
            self.slots = [
                Slot(cpus=tuple(cpu for c in share for cpu in c.cpus)) for share in shares
            ]
        self.jobs = jobs
        self._waiting_share = min(WAITING_SHARE, topology.usable / jobs / 2)
        self._free = list(self.slots)
        self._changed = threading.Condition()
        self._queue = threading.Lock()  # so that a trial that needs every slot gets its turn
        self._sharing = 0
        self._only_waiting: bool | None = None

    def assumptions(self) -> list[str]:
        cpus = self.slots[0].cpus
        if cpus is None or (self._only_waiting and len(self.slots) < self.jobs):
            return []
        return [f"Trials ran side by side, each kept to {len(cpus)} of the CPUs."]

    def warnings(self) -> list[str]:
        if len(self.slots) == self.jobs or self._only_waiting is not False:
            return []
        return [
            f"Trials ran {len(self.slots)} at a time, not {self.jobs}: they use the CPU, "
            "and more would have disturbed each other's timing."
        ]

    def run(
        self,
        measure: Callable[[Settings, TrialContext], Outcome],
        settings: Settings,
        context: TrialContext,
        *,
        alone: bool = False,
    ) -> Outcome:
        """Measures in a slot or, for a trial that must be `alone`, on the whole machine."""
        with self._taken(context, alone) as slot:
            context = replace(context, slot=slot or Slot())
            # Other tuners of the study may be on this machine too.
            with nullcontext() if self._only_waiting else lock_devices(context, Resources()):
                outcome = measure(settings, context)
            busy = self._observe(outcome)
        if busy and slot is None:
            reason = "it used the CPU while other trials ran"
            return Outcome(status=Status.TRANSIENT, reason=reason, log=outcome.log)
        return outcome

    def _observe(self, outcome: Outcome) -> bool:
        """Notes whether the run used the CPU, and returns that."""
        if outcome.status not in (Status.OK, Status.SLOW):
            return False
        cpu, wall = outcome.figures.get("cpu_seconds"), outcome.figures.get("wall_seconds", 0.0)
        busy = cpu is None or cpu > self._waiting_share * wall
        with self._changed:
            self._only_waiting = not busy and self._only_waiting is not False
        return busy

    @contextmanager
    def _taken(self, context: TrialContext, alone: bool) -> Iterator[Slot | None]:
        """None for a trial that shares the machine with the others that only wait."""
        wanted = len(self.slots) if alone else 1
        with self._queue, self._changed:
            while not (shared := bool(self._only_waiting) and len(self.slots) < self.jobs):
                if len(self._free) >= wanted and not self._sharing:
                    break
                if context.interrupted.is_set():
                    raise KeyboardInterrupt
                self._changed.wait(_POLL_SECONDS)
            held = [] if shared else [self._free.pop() for _ in range(wanted)]
            self._sharing += shared
        try:
            yield None if shared else Slot() if alone else held[0]
        finally:
            with self._changed:
                self._free += held
                self._sharing -= shared
                self._changed.notify_all()
