"""Runs on each node of a Slurm trial: `python -m autotune.trials.slurm.relay TASK.json`.

It runs the trial as the local launcher would, so that the time, the time-out and the bounded log
are the node's own and owe nothing to the queue. It reports to the tuner in events.
"""

import json
import os
import signal
import sys
from collections import deque
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from autotune.trials.command import Command, Finished, Line, Resources, Stream, Workload
from autotune.trials.context import TrialContext
from autotune.trials.events import Event, emit
from autotune.trials.process import run_command
from autotune.trials.ranks import LOOPBACK, RankParent, Rendezvous
from autotune.trials.slurm import client

_RELAYED_CHARACTERS = 16 << 20  # past these, only the last lines are relayed, at the end
_LAST_LINES = 1000
_LINE_CHARACTERS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Task:
    resources: Resources
    folder: str
    timeout_seconds: float | None
    master_port: int
    command: Command | None = None
    only: list[str] | None = None  # None where the tuner wants no lines at all
    workload: Workload | None = None

    def log_name(self, node: int) -> str:
        name = Path((self.command or Command).log_name)
        return f"{name.stem}.node{node}{name.suffix}" if node else name.name

    def as_json(self) -> str:
        return json.dumps(asdict(self), default=str)

    @classmethod
    def from_json(cls, text: str) -> "Task":
        values = json.loads(text)
        parts = {"resources": Resources, "command": Command, "workload": Workload}
        built: dict[str, Any] = {k: kind(**values[k]) for k, kind in parts.items() if values[k]}
        return cls(**values | built)


class _LineRelay:
    """The job's output is a file on a shared disk, which gigabytes must not fill."""

    def __init__(self) -> None:
        self._room = _RELAYED_CHARACTERS
        self._held: deque[Event] = deque(maxlen=_LAST_LINES)

    def __call__(self, line: Line, stream: Stream) -> None:
        self._room -= len(line) + 100
        if self._room > 0:
            emit({"line": line, "stream": stream, "at": line.at})
        else:
            self._held.append({"line": line[-_LINE_CHARACTERS:], "stream": stream, "at": line.at})

    def close(self) -> None:
        for event in self._held:
            emit(event)


def _run(task: Task, node: int, context: TrialContext) -> Finished:
    address = LOOPBACK
    if task.resources.nodes > 1:
        nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ["SLURM_JOB_NODELIST"]
        address = client.first_address(nodes)
    meeting = Rendezvous(node_rank=node, master_addr=address, master_port=task.master_port)
    if task.workload is not None:
        env = {**meeting.variables(task.resources), **task.workload.env}
        with closing(RankParent(env, task.log_name(node))) as parent:
            return parent.run(task.workload, context, task.resources, lambda e: emit({"event": e}))
    assert task.command is not None
    command = replace(task.command, log_name=task.log_name(node))
    if node:  # the first node follows the reports of all
        command = replace(command, reports=None)
    if command.distributed:
        command = meeting.given_to(command, task.resources)
    with closing(_LineRelay()) as relay:
        return run_command(command, context, None if task.only is None else relay, task.only or ())


def main(path: str) -> int:
    task = Task.from_json(Path(path).read_text())
    node = int(os.environ.get("SLURM_NODEID", 0))
    context = TrialContext(folder=Path(task.folder), timeout_seconds=task.timeout_seconds)
    signal.signal(signal.SIGTERM, lambda *_: context.interrupted.set())
    emit({"started": node})
    try:
        finished = _run(task, node, context)
    except KeyboardInterrupt:
        return 128 + signal.SIGTERM
    emit({"finished": asdict(replace(finished, output="")), "node": node})
    return 0 if finished.ok else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
