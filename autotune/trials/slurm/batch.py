"""One trial as a batch job, or as a step of the allocation that the tuner already runs in."""

import re
import secrets
import shlex
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from autotune.trials import guardian
from autotune.trials.command import Command, Ending, Finished
from autotune.trials.context import Slot, TrialContext
from autotune.trials.output import KEPT_BYTES, LineSplitter, Log, plain_text
from autotune.trials.process import POLL_SECONDS, CannotStart, Overdue, Process
from autotune.trials.slurm import client
from autotune.trials.slurm.reports import Reports

HANDLE_PREFIX = "slurm:"
_SLOWEST_POLL_SECONDS = 10.0  # squeue loads a controller that the whole site shares
_LEAVING_SECONDS = 15.0  # a job can be COMPLETING for minutes; it runs nothing of ours by then
# A network file system may show a job's last words long after Slurm has reported its end.
_FILE_DELAY_SECONDS = {"COMPLETED": 90.0, "FAILED": 5.0}
# Pending for one of these, a job would wait for ever. Source: `man squeue`, JOB REASON CODES.
_HOPELESS = re.compile(
    r"Partition(Time|Node)Limit|PartitionConfig|BadConstraints|Invalid(Account|QOS)"
    r"|DependencyNeverSatisfied|(QOS|Assoc)(Max\w+Per(Job|Node)|Min)|AccountNotAllowed|QOSNotAllowed"
)

_LOOK_SECONDS = 0.25


def run_job(
    options: list[str], argv: list[str], context: TrialContext, reports: Reports
) -> Finished:
    name = f"autotune-{secrets.token_hex(6)}"
    folder = context.folder.absolute()
    script, output = folder / "job.sh", _Output(folder / f"{name}.out")
    script.write_text(f"#!/bin/sh\nexec {shlex.join(argv)}\n")
    # Slurm would requeue a lost job by itself, out of our sight; the loop retries it instead.
    ours = [f"--job-name={name}", f"--output={str(output.path).replace('%', '%%')}", "--no-requeue"]
    context.remember(HANDLE_PREFIX + name)
    guardian.run_on_death(name, client.cancel_command(name))
    job = None
    try:
        job = _Job(client.submit([*options, *ours], str(script)))
        _follow(job, output, context, reports)
    except client.SlurmError as error:
        ending = Ending.LOST if error.is_passing else Ending.NOT_STARTED
        return Finished(ending=ending, detail=str(error))
    finally:
        state = job.state.name if job and job.state.ended else ""
        with suppress(client.SlurmError):  # the guardian then tries again, when the tuner ends
            if not state:
                client.cancel(name)
            guardian.release(name)
        if job:
            job.wait_until_ended()
    _read_the_rest(output, context, reports, _FILE_DELAY_SECONDS.get(state, 0.0))
    return reports.result(state, output.end(), output.path)


def _follow(job: "_Job", output: "_Output", context: TrialContext, reports: Reports) -> None:
    """Returns when the job has ended, or there is no reason to let it go on."""
    looked_at = time.monotonic()
    while not (job.state.ended or reports.stopped or reports.overdue):
        if context.interrupted.wait(POLL_SECONDS):
            raise KeyboardInterrupt
        job.refresh()
        if job.state.name == "PENDING" and _HOPELESS.match(job.state.reason):
            raise client.SlurmError(f"Slurm can never start the job: {job.state.reason}")
        if reports.started_at is None:
            context.queued(time.monotonic() - looked_at)
            looked_at = time.monotonic()
        for line in output.new_lines():
            reports.read(line)
        if reports.complete:
            job.wait_until_ended()
            return


def _read_the_rest(
    output: "_Output", context: TrialContext, reports: Reports, seconds: float
) -> None:
    deadline = time.monotonic() + seconds
    while True:
        for line in output.new_lines():
            reports.read(line)
        if reports.complete or time.monotonic() >= deadline:
            return
        if context.interrupted.wait(POLL_SECONDS):
            raise KeyboardInterrupt


class _Job:
    def __init__(self, job_id: str) -> None:
        self.state = client.JobState("PENDING")
        self._id = job_id
        self._submitted_at = self._next_look_at = time.monotonic()

    def refresh(self) -> None:
        """Asks Slurm, but less and less often."""
        if time.monotonic() >= self._next_look_at:
            self._look()
            now = time.monotonic()
            self._next_look_at = now + min(
                0.5 + (now - self._submitted_at) / 10, _SLOWEST_POLL_SECONDS
            )

    def wait_until_ended(self) -> None:
        deadline, pause = time.monotonic() + _LEAVING_SECONDS, POLL_SECONDS
        while not self.state.ended and time.monotonic() < deadline:
            time.sleep(pause)
            pause *= 1.5
            self._look()

    def _look(self) -> None:
        with suppress(client.SlurmError):  # jobs run on while the controller is out of reach
            self.state = client.state_of(self._id)


class _Output:
    """The job's output file, read as it grows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._position = 0
        self._splitter = LineSplitter()

    def new_lines(self) -> Iterator[str]:
        # Opened afresh each time, which is what makes NFS show another node's writes.
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._position)
            while chunk := file.read(KEPT_BYTES):
                self._position += len(chunk)
                yield from self._splitter.lines(chunk)

    def end(self) -> str:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(max(0, self._position - KEPT_BYTES))
            return plain_text(file.read())
        return ""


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
