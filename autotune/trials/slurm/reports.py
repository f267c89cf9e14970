"""Puts together what the relays of a trial's nodes report."""

import re
import time
from dataclasses import replace
from pathlib import Path

from autotune.trials.command import Ending, Finished, Line, OnEvent, OnLine
from autotune.trials.events import EventReader, without_events
from autotune.trials.output import plain_text
from autotune.trials.ranks import IMPORT_SECONDS
from autotune.trials.slurm.relay import Task

_LAST_WORDS_SECONDS = 5.0  # for the other nodes after one fails: they may hold the real error
_QUOTED_NODES = 16

_TIME_LIMIT = (Ending.TIMED_OUT, "reached its Slurm time limit")
_OUT_OF_MEMORY = (Ending.OUT_OF_MEMORY, "Slurm killed it for lack of host memory")
_NODE_FAILED = (Ending.LOST, "a node of its Slurm job failed")
_PREEMPTED = (Ending.LOST, "its Slurm job was pre-empted")
_BY_STATE = {
    "TIMEOUT": _TIME_LIMIT,
    "OUT_OF_MEMORY": _OUT_OF_MEMORY,
    "NODE_FAIL": _NODE_FAILED,
    "BOOT_FAIL": _NODE_FAILED,
    "PREEMPTED": _PREEMPTED,
    "DEADLINE": (Ending.LOST, "its Slurm job missed its deadline"),
    "CANCELLED": (Ending.LOST, "someone else cancelled its Slurm job"),
}
# A step has no state to ask for without the accounting database, but slurmstepd says why it ends.
_BY_MESSAGE = {
    r"DUE TO TIME LIMIT": _TIME_LIMIT,
    r"oom.kill event|: Out Of Memory|[Ee]xceeded (job )?memory limit": _OUT_OF_MEMORY,
    r"DUE TO NODE FAILURE|[Nn]ode failure on": _NODE_FAILED,
    r"DUE TO PREEMPTION|DUE TO JOB REQUEUE": _PREEMPTED,
}


class Reports:
    def __init__(
        self, task: Task, relays: int, on_line: OnLine | None, on_event: OnEvent | None
    ) -> None:
        self._task = task
        self._relays = relays
        self._on_line = on_line
        self._on_event = on_event
        self._reader = EventReader()
        self._nodes: set[int] = set()
        self._finished: dict[int, Finished] = {}
        self._give_up_at = float("inf")
        self.started_at: float | None = None
        self.stopped = False  # by the caller

    @property
    def complete(self) -> bool:
        return len(self._finished) == self._relays

    @property
    def overdue(self) -> bool:
        """A node has failed and the rest wait for it, or a relay has outlasted its own time-out."""
        return time.monotonic() > self._give_up_at

    def read(self, text: str) -> None:
        event = self._reader.read(text) or {}
        if "started" in event:
            self._nodes.add(event["started"])
            if self.started_at is None:
                self.started_at = time.monotonic()
                self._give_up_in((self._task.timeout_seconds or float("inf")) + IMPORT_SECONDS)
        elif "finished" in event:
            finished = Finished(
                **event["finished"] | {"ending": Ending(event["finished"]["ending"])}
            )
            self._finished[event["node"]] = finished
            if not finished.ok:
                self._give_up_in(_LAST_WORDS_SECONDS)
        elif self.stopped:
            return
        elif "line" in event and self._on_line:
            line = Line(event["line"])
            line.at = event["at"]
            self.stopped = bool(self._on_line(line, event["stream"]))
        elif "event" in event and self._on_event:
            self.stopped = bool(self._on_event(event["event"]))

    def result(self, state: str, slurm_output: str, slurm_log: Path) -> Finished:
        """`state` is the one in which Slurm ended the job, or empty if we ended it."""
        slurm_output = without_events(slurm_output)
        ends = list(self._finished.values())
        failures = {node: end for node, end in self._finished.items() if not end.ok}
        nodes = list(dict.fromkeys([*failures, *sorted(self._nodes)]))[:_QUOTED_NODES]
        logs = [Path(self._task.folder, self._task.log_name(node)) for node in nodes]
        logs = [log for log in logs if log.exists()]
        # The failed node's output comes last, where a reason quotes from.
        output = "".join(without_events(plain_text(log.read_bytes())) for log in reversed(logs))
        seen = Finished(
            ending=Ending.STOPPED,
            output=output or slurm_output,
            log=str(logs[0] if logs else slurm_log),
            wall_seconds=max((end.wall_seconds for end in ends), default=0.0),
            world_size=next((end.world_size for end in ends if end.world_size), None),
        )
        if self.stopped:
            return seen
        if self.complete and not failures:
            cpu_seconds = sum(end.cpu_seconds or 0.0 for end in ends)
            digest = self._finished[0].stdout_digest
            ended = replace(seen, ending=Ending.EXITED, exit_code=0, stdout_digest=digest)
            return replace(ended, cpu_seconds=cpu_seconds)
        said = (end for sign, end in _BY_MESSAGE.items() if re.search(sign, slurm_output))
        if by_slurm := next(said, None) or _BY_STATE.get(state):
            return replace(seen, ending=by_slurm[0], detail=by_slurm[1])
        if failures:
            first = min(failures.values(), key=lambda end: end.ending is not Ending.OUT_OF_MEMORY)
            return replace(
                seen, ending=first.ending, exit_code=first.exit_code, detail=first.detail
            )
        if self.overdue:
            return replace(seen, ending=Ending.TIMED_OUT, detail="its node stopped answering")
        if len(self._nodes) == self._relays:
            return replace(seen, ending=Ending.LOST, detail="Slurm ended it before it had finished")
        last = replace(seen, output=slurm_output).last_lines()
        headline = (
            f"only {len(self._nodes)} of {self._relays} nodes started it; each needs this Python "
            "and the study's folder at the same paths"
        )
        detail = "\n  ".join([headline, *last])
        return replace(seen, ending=Ending.NOT_STARTED, detail=detail, log=str(slurm_log))

    def _give_up_in(self, seconds: float) -> None:
        self._give_up_at = min(self._give_up_at, time.monotonic() + seconds)
