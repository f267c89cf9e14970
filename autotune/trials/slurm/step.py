"""One trial as a step of the allocation that the tuner already runs in."""

import time
from contextlib import suppress
from dataclasses import replace

from autotune.trials.command import Command, Ending, Finished
from autotune.trials.context import Slot, TrialContext
from autotune.trials.output import Log
from autotune.trials.process import CannotStart, Overdue, Process
from autotune.trials.slurm.reports import Reports

_LOOK_SECONDS = 0.25


def run_step(argv: list[str], context: TrialContext, reports: Reports) -> Finished:
    """The step ends with its `srun`, which is a local process and so never outlives the tuner."""
    with Log(context.folder / "srun.out") as log:
        try:
            srun = Process(Command(argv), Slot())
        except CannotStart as error:
            return Finished(ending=Ending.NOT_STARTED, detail=str(error))
        try:
            exited = False
            while not (exited or reports.stopped or reports.overdue):
                began_at = time.monotonic()
                with suppress(Overdue):
                    for line, _ in srun.lines(log, replace(context, timeout_seconds=_LOOK_SECONDS)):
                        reports.read(line)
                    exited = True
                if reports.started_at is None:  # it waits for other steps to free the nodes
                    context.queued(time.monotonic() - began_at)
        finally:
            srun.end()
        return reports.result("", log.text, log.path)
