"""A training trial that runs the user's own program, and observes it or reads its log."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.export import (
    MASTER_ADDR,
    NODE_RANK,
    Export,
    present,
    ranks_per_node,
    thread_variables,
)
from autotune.frameworks.logs import Pattern, Reader
from autotune.frameworks.targets import (
    export_placeholders,
    log_readers,
    targets,
    targets_in,
    write_exports,
)
from autotune.jobs.training.observation import REPORT_LINE, Orders, Reports
from autotune.jobs.training.single_rank import Place
from autotune.jobs.training.step_times import StepTimes
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.inputs.settings import declared
from autotune.specs.inputs.shell import Variable
from autotune.specs.inputs.values import choice
from autotune.specs.models.shape import ModelName, Shape
from autotune.specs.settings.training import Job, Layout, Trials
from autotune.trials import command as placeholders
from autotune.trials.classify import failure, missing
from autotune.trials.command import Command, Finished, Line, Resources, Stream
from autotune.trials.context import TrialContext
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome, Status
from autotune.trials.ranks import LOOPBACK, NODE_PLACEHOLDERS

_KNOWN = {*declared(ModelName, Shape, Cluster, Job, Layout), *NODE_PLACEHOLDERS, "nodes", "folder"}
# Short steps are timed for this long, since the program's start-up has cost more than that anyway.
_SHORTEST_TIMING_SECONDS = 2.0
_MOST_READINGS = 500
_ALONE: dict[str, Any] = {"node_rank": 0, "master_addr": LOOPBACK}


class CommandTrials:
    def __init__(
        self, argv: Sequence[str], launcher: Launcher, asked: Trials, steps: int, warmup: int
    ) -> None:
        placeholders.check(argv, {*_KNOWN, *export_placeholders()})
        self._argv = argv
        self._names = placeholders.names_in(argv)
        many = {target.flags_placeholder for target in targets().values()}
        for word in argv:
            for name in placeholders.names_in([word]) & many:
                if word != f"{{{name}}}":
                    raise InvalidInput(
                        f"{{{name}}} becomes many arguments, so it must stand alone."
                    )
        if asked.log_format and asked.metric_regex:
            raise InvalidInput("Give either log_format or metric_regex, not both.")
        self._pattern = Pattern.compile(asked.metric_regex) if asked.metric_regex else None
        self._format = asked.log_format and choice("log_format", asked.log_format, log_readers())
        self._launcher = launcher
        self._steps = steps
        self._warmup = warmup

    def measure(
        self,
        job: Job,
        layout: Layout,
        resources: Resources,
        context: TrialContext,
        place: Place | None = None,
    ) -> Outcome:
        """Times the steps through the observer, unless the user has said how to read the log."""
        seconds = _SHORTEST_TIMING_SECONDS
        orders = Orders(warmup=self._warmup, steps=self._steps, seconds=seconds)
        orders = replace(orders, single_rank=place and place._asdict())
        command = self.command(job, layout, resources, context.folder)
        reads_log = self._pattern or self._format
        outcome = self.run(command, job, resources, context, None if reads_log else orders)
        figures = {k: v for k, v in outcome.figures.items() if k not in ("job", "lengths")}
        return replace(outcome, figures=figures)

    def run(
        self,
        command: Command,
        job: Job,
        resources: Resources,
        context: TrialContext,
        orders: Orders | None,
        *,
        checks_ranks: bool = True,
        knows_batch: bool = True,
    ) -> Outcome:
        """The log counts only for as long as the observer has not reported."""
        readers = self._readers(job.global_batch, job.seq_len, job.cluster.gpus)
        log = _LogFollower(readers, job, self._steps, self._warmup, context.report)
        reports = orders and Reports(orders, context.report)
        is_single = orders and orders.single_rank

        def read(line: Line, stream: Stream) -> bool:
            if reports and stream == "reports":
                return reports.read(line)
            return not (reports and reports.job) and log.read(line, stream)

        hints = [REPORT_LINE, *(hint for reader in readers for hint in reader.hints)]
        command = orders.given_to(command, context.folder) if orders else command
        finished = self._launcher.run_command(command, context, resources, read, hints)

        if reports and reports.job:
            world_size, outcome = (
                reports.job.get("gpus", reports.job["ranks"]),
                reports.outcome(finished),
            )
            outcome = _for_batch(outcome, job.global_batch) if knows_batch else outcome
        elif is_single:
            return failure(finished) or missing(finished, "a report from the observer")
        else:
            world_size = log.world_size or finished.world_size
            if failed := log.failure(finished):
                return failed
            looked_for = self._what_was_looked_for(log, orders)
            outcome = log.outcome({}, finished) or missing(finished, looked_for)
        if outcome.status is Status.OOM or not world_size:
            return outcome
        if is_single and world_size != job.cluster.gpus:
            reason = "the program joined no process group, so it is no rank of a cluster"
            return Outcome(status=Status.FAILED, reason=reason, log=finished.log)
        if checks_ranks and not is_single and world_size != resources.ranks:
            reason = (
                f"the program ran with a world size of {world_size}, not {resources.ranks}; "
                "give its launcher {gpus}, or {nodes} and {gpus_per_node}"
            )
            return Outcome(status=Status.FAILED, reason=reason, log=finished.log)
        return replace(outcome, figures=outcome.figures | {"world_size": world_size})

    def _readers(self, *job: int) -> list[Reader]:
        if self._pattern is not None:
            return [Pattern(self._pattern, *job)]
        formats = [self._format] if self._format else log_readers()
        readers = {name: log_readers()[name](*job) for name in formats}
        for name in readers.keys() & {self._format, *targets_in(self._names)}:
            readers[name].recognised = True
        return list(readers.values())

    def command(self, job: Job, layout: Layout, resources: Resources, folder: Path) -> Command:
        folder.mkdir(parents=True, exist_ok=True)
        exported, variables = write_exports(job, layout, self._names, folder)
        values = {
            **job.config,
            **layout.settings(),
            **exported,
            **NODE_PLACEHOLDERS,
            "gpus_per_node": resources.local_ranks,
            "nodes": resources.nodes,
            "folder": folder.absolute(),
        }
        argv = _filled(self._argv, values, exported)
        if "PYTHONPATH" in variables and (own := os.environ.get("PYTHONPATH")):
            variables["PYTHONPATH"] += os.pathsep + own
        # Python would otherwise hold back the lines that it prints to a pipe.
        env = {"PYTHONUNBUFFERED": "1", **thread_variables(layout), **variables}
        if resources.device == "cpu":
            env["CUDA_VISIBLE_DEVICES"] = ""
        return Command(argv, env=env, distributed=True)

    def _what_was_looked_for(self, log: "_LogFollower", orders: Orders | None) -> str:
        if log.skipped:
            return "a step that fp16 did not skip"
        if self._pattern is not None:
            return f"a step's time, as {self._pattern.pattern} finds it,"
        formats = self._format or ", ".join(log_readers())
        unseen = "the observer saw no optimizer step, and " if orders else ""
        return f"{unseen}a step's time (looked for: {formats}; --metric-regex reads any other log)"


def _for_batch(outcome: Outcome, global_batch: int) -> Outcome:
    ran = outcome.figures.get("global_batch")
    if not (outcome.value and ran) or ran == global_batch:
        return outcome
    warnings = [*outcome.figures.get("warnings", ()), _other_batch(ran, global_batch)]
    figures = outcome.figures | {"warnings": warnings}
    return replace(outcome, value=outcome.value * global_batch / ran, figures=figures)


def _other_batch(ran: int, global_batch: int) -> str:
    return (
        f"The program ran a global batch of {ran}, not {global_batch}; its time was scaled. Pass "
        "it {global_batch}, or {micro_batch} and {accumulation}."
    )


def command_export(job: Job, layout: Layout, command: Sequence[str]) -> Export:
    """Returns the user's own command as a trial ran it, with the files that it is given."""
    names, nodes = placeholders.names_in(command), job.cluster.nodes
    exported: dict[str, str | list[str]] = {}
    files: dict[str, str] = {}
    variables = thread_variables(layout)
    for name in sorted(export_placeholders().keys() & names):
        target = targets()[export_placeholders()[name]]
        export = target.export(job, layout)
        is_file = name == target.file_placeholder
        exported[name] = next(iter(export.files)) if is_file else target.flags(export)
        files, variables = files | export.files, variables | export.env
    meeting = {"node_rank": NODE_RANK, "master_addr": MASTER_ADDR} if nodes > 1 else _ALONE
    own = {
        "nodes": nodes,
        "gpus_per_node": ranks_per_node(job),
        "folder": ".",
        "master_port": 29500,
    }
    values = {**job.config, **layout.settings(), **exported, **meeting, **own}
    argv = _filled(command, values, exported)
    unset = [str(meeting[name]) for name in sorted(names & meeting.keys()) if nodes > 1]
    argv = [Variable(word) if word.startswith((*unset,)) else word for word in argv]
    notes = [
        nodes > 1 and f"Run the line on each of the {nodes} nodes.",
        bool(unset) and f"Set {' and '.join(each[1:] for each in unset)} there.",
    ]
    return Export(content=argv, files=files, argv=argv, env=variables, notes=present(notes))


def _filled(
    command: Sequence[str], values: Mapping[str, Any], exported: Mapping[str, str | list[str]]
) -> list[str]:
    argv = ["env"] if re.match(r"[A-Za-z_]\w*=", command[0]) else []  # as a shell would take it
    for word in command:
        flags = exported.get(word[1:-1]) if word.startswith("{") else None
        argv += flags if isinstance(flags, list) else [placeholders.fill(word, values)]
    return argv


class _LogFollower:
    """Follows every format at once. The first to give a step's time is the one that is used."""

    def __init__(
        self,
        readers: list[Reader],
        job: Job,
        steps: int,
        warmup: int,
        report: Callable[[float], bool],
    ) -> None:
        self._global_batch = job.global_batch
        self._report = report
        self._times = {
            reader: StepTimes(steps, warmup, self._pass_on, job.cycle_steps) for reader in readers
        }
        self._hints = {reader: [re.compile(hint) for hint in reader.hints] for reader in readers}
        self._leader: Reader | None = None
        self._reading: Reader | None = None
        self._first_step_at = 0.0

    @property
    def world_size(self) -> int | None:
        return next(filter(None, (reader.world_size for reader in self._times)), None)

    @property
    def skipped(self) -> bool:
        return any(times.skipped for times in self._times.values())

    def read(self, line: Line, stream: Stream) -> bool:
        """True once the program need not go on."""
        for reader, times in self._times.items():
            if not any(hint.search(line) for hint in self._hints[reader]):
                continue
            step = reader.read(line)
            self._reading = reader
            if step is not None and self._leader in (None, reader):
                times.add(step)
            if self._leader is None and reader.recognised and len(times):
                self._leader, self._first_step_at = reader, line.at
        if self._leader is None:
            return False
        times = self._times[self._leader]
        long_enough = abs(line.at - self._first_step_at) >= _SHORTEST_TIMING_SECONDS
        return times.too_slow or (times.enough and (long_enough or len(times) >= _MOST_READINGS))

    def _pass_on(self, seconds: float) -> bool:
        assert self._reading is not None
        return self._reading.recognised and self._report(seconds * self._scale(self._reading))

    def _scale(self, reader: Reader) -> float:
        return self._global_batch / reader.global_batch

    def failure(self, finished: Finished) -> Outcome | None:
        in_warmup = (r for r, times in self._times.items() if r.recognised and times.seen_any)
        reader = self._leader or next(in_warmup, None)
        return self._times[reader].failure(finished) if reader else failure(finished)

    def outcome(self, figures: dict[str, Any], finished: Finished) -> Outcome | None:
        readers = [reader for reader in self._times if reader.recognised]
        for name in ("peak_memory_gib", "tensor_memory_gib"):
            if known := [gib for reader in readers if (gib := getattr(reader, name))]:
                figures[name] = max(known)
        reader = self._leader or next((r for r in readers if r.whole_run_seconds), None)
        reader = reader or next((r for r in readers if self._times[r].seen_any), None)
        if reader is None:
            return None
        warnings = []
        if reader.global_batch != self._global_batch:
            warnings.append(_other_batch(reader.global_batch, self._global_batch))
        if self._leader or not reader.whole_run_seconds:
            figures |= {"warnings": warnings} if warnings else {}
            return self._times[reader].outcome(figures, finished, self._scale(reader))
        warnings.append("Only the Trainer's summary gave a time, and that includes the warm-up.")
        seconds = reader.whole_run_seconds * self._scale(reader)
        figures["warnings"] = warnings
        return Outcome(
            status=Status.OK, value=seconds, samples=(seconds,), figures=figures, log=finished.log
        )
