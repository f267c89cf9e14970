"""Measure one setting of `threads`: its variables and CPUs, and each instance of the engine."""

import json
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from autotune.jobs.threads.busy_threads import BusyThreadWatch
from autotune.jobs.threads.engines import Engine, WarmEngine
from autotune.jobs.timing.readings import Reading
from autotune.jobs.timing.runs import LoadWatch, ProgramRun, ProgramTimer, at_once
from autotune.specs.hardware.host import this_host
from autotune.specs.hardware.topology import Topology, format_cpus
from autotune.specs.inputs.files import writing
from autotune.specs.settings.threads import UNTOUCHED
from autotune.trials.classify import failure
from autotune.trials.command import Command, python_module
from autotune.trials.context import Slot, TrialContext
from autotune.trials.events import Event
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome, Status
from autotune.trials.worker import Worker
from autotune.tuning.problem import Settings, settings_key

_MEMORY_SHARE = 0.6  # of the machine's, for all warm workers together
_CHANGE_THE_WORK = ("batch", "instances", "phase", "workers")  # workers take time to start
_WATCHED_RUNS = 2  # the first of each setting, in which its busy threads are counted


def thread_variables(threads: int | None, names: Sequence[str], cores: int) -> dict[str, str]:
    if threads is None:
        return {}
    variables = dict.fromkeys(names, str(threads))
    if "MKL_NUM_THREADS" in names and threads > cores:
        variables["MKL_DYNAMIC"] = "FALSE"  # or MKL, and torch with it, stops at the core count
    return variables


def policy_variables(settings: Mapping[str, Any]) -> dict[str, str]:
    variables = {}
    if (policy := settings.get("wait_policy", UNTOUCHED)) != UNTOUCHED:
        variables["OMP_WAIT_POLICY"] = policy.upper()
    if (bind := settings.get("bind")) in ("close", "spread"):
        variables |= {"OMP_PROC_BIND": bind, "OMP_PLACES": "cores"}
    return variables


def pinned_cpus(settings: Mapping[str, Any], topology: Topology) -> list[list[int] | None]:
    """The CPUs of each instance, or None where it is left to the system.

    Bound instances get cores of their own: OpenMP would otherwise pin them all to the same ones.
    """
    instances, threads = settings.get("instances", 1), settings["threads"]
    bind = settings.get("bind", UNTOUCHED)
    wanted = bind == "cores" or (instances > 1 and bind != UNTOUCHED)
    if not (wanted and threads and topology.can_pin):
        return [None] * instances
    each = len(topology.cores) // instances
    if each == 0:
        return [[topology.cpus[n % len(topology.cpus)]] for n in range(instances)]
    threads *= settings.get("workers") or 1
    shares = (Topology(cores=topology.cores[n * each :][:each]) for n in range(instances))
    return [sorted(share.cpus[:threads]) for share in shares]


@dataclass(eq=False)
class WarmWorker:
    """Suspended between runs: under an active wait policy its idle threads would spin on."""

    key: object
    worker: Worker
    process: psutil.Process | None = None
    memory_bytes: int = 0

    def load(self, request: Event, context: TrialContext) -> Outcome | None:
        if self.worker.running:
            return None
        events: list[Event] = []
        if failed := failure(self.worker.request(request, context, events.append)):
            return failed
        self.process = psutil.Process(events[0]["pid"])
        return None

    def suspend(self) -> None:
        with suppress(psutil.Error):
            if self.process is not None:
                self.memory_bytes = self.process.memory_info().rss
                self.process.suspend()

    def resume(self) -> None:
        with suppress(psutil.Error):
            if self.process is not None:
                self.process.resume()

    def close(self) -> None:
        self.resume()
        self.worker.close()


class WarmWorkers:
    def __init__(self) -> None:
        self._idle: list[WarmWorker] = []  # the one that ran longest ago first
        self._lock = threading.Lock()

    @contextmanager
    def taken(self, commands: Sequence[Command], model: object) -> Iterator[list[WarmWorker]]:
        """One for each command. Those with an equal `model` can serve each other's runs."""
        keys = [(model, c.env, c.cpus, c.log_name) for c in commands]
        with self._lock:
            workers = [self._take(key, c) for key, c in zip(keys, commands, strict=True)]
            each = max((r.memory_bytes for r in (*workers, *self._idle)), default=0)
            room = _MEMORY_SHARE * this_host().memory_gib * 2**30
            while self._idle and (len(self._idle) + len(workers)) * each > room:
                self._idle.pop(0).close()
        try:
            for warm in workers:
                warm.resume()
            yield workers
        finally:
            for warm in workers:
                warm.suspend()
            with self._lock:
                self._idle += workers

    def _take(self, key: object, command: Command) -> WarmWorker:
        for warm in self._idle:
            if warm.key == key:
                self._idle.remove(warm)
                return warm
        return WarmWorker(key, Worker(command))

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()


class ThreadTrials:
    def __init__(self, engine: Engine, topology: Topology, launcher: Launcher) -> None:
        self._engine, self._topology, self._launcher = engine, topology, launcher
        self._readings = {engine.metric: Reading(**engine.reading)} if engine.reading else {}
        self._workers = WarmWorkers()
        self._started: Counter[str] = Counter()
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._lock = threading.Lock()
        self._timer = ProgramTimer(launcher, engine.metric, engine.direction)

    def variables(self, settings: Settings) -> dict[str, str]:
        counts = thread_variables(
            settings["threads"], self._engine.variables, len(self._topology.cores)
        )
        if self._engine.python_line(settings) and settings.get("workers"):
            counts["LOKY_MAX_CPU_COUNT"] = str(settings["workers"])  # what n_jobs=-1 means
        return counts | policy_variables(settings)

    def measure(self, settings: Settings, context: TrialContext) -> Outcome:
        self._prepare(context)
        engine, slot_cpus = self._engine, context.slot.cpus
        pins = pinned_cpus(
            settings, self._topology.within(slot_cpus) if slot_cpus else self._topology
        )
        commands = [
            Command(
                [],
                self.variables(settings) | engine.trial_variables(settings),
                engine.cwd,
                cpus or slot_cpus,
                f"output{f'-{n}' * (n > 0)}.log",
            )
            for n, cpus in enumerate(pins)
        ]
        if isinstance(engine, WarmEngine) and not self._launcher.remote:
            return self._ask_workers(engine, settings, commands, context)
        commands = [self._with_argv(command, settings, n) for n, command in enumerate(commands)]
        work = settings_key({key: settings.get(key) for key in _CHANGE_THE_WORK})
        self._started[settings_key(settings)] += 1
        is_new = self._started[settings_key(settings)] <= _WATCHED_RUNS
        if self._launcher.remote or sys.platform != "linux" or not is_new:
            return self._timer.measure(commands, self._readings, context, work)[0]
        with BusyThreadWatch() as watch:
            first = replace(commands[0], env={**commands[0].env, **watch.variables})
            outcome, _ = self._timer.measure([first, *commands[1:]], self._readings, context, work)
        seen = watch.figures(outcome.figures.get("cpu_seconds", 0) / len(commands))
        return replace(outcome, figures=outcome.figures | seen)

    def close(self) -> None:
        self._workers.close()
        if self._scratch is not None:
            self._scratch.cleanup()

    def _prepare(self, context: TrialContext) -> None:
        """Random weights go beside the trials' logs, which a cluster's nodes can reach too."""
        with self._lock:
            if self._scratch is None:
                with writing(context.folder.absolute()) as folder:
                    self._scratch = tempfile.TemporaryDirectory(
                        prefix="weights-", dir=folder.parent
                    )
                    self._engine.prepare(Path(self._scratch.name))

    def _with_argv(self, command: Command, settings: Settings, instance: int) -> Command:
        engine = self._engine
        if isinstance(engine, WarmEngine):
            argv = python_module(engine.module, json.dumps(engine.request(settings)))
        else:
            argv = engine.argv(settings, instance)
        if command.cpus and self._launcher.remote:
            return replace(
                command, argv=["taskset", "-c", format_cpus(command.cpus), *argv], cpus=None
            )
        return replace(command, argv=argv)

    def _ask_workers(
        self,
        engine: WarmEngine,
        settings: Settings,
        commands: Sequence[Command],
        context: TrialContext,
    ) -> Outcome:
        slot_cpus, context = context.slot.cpus, replace(context, slot=Slot())
        shared = {"argv": python_module(engine.module), "env": policy_variables(settings)}
        request = engine.request(settings) | {"least_rate": (context.cutoff or 0) / len(commands)}
        results: list[dict[str, Any]] = []

        def ask(warm: WarmWorker) -> ProgramRun:
            events: list[dict[str, Any]] = []
            finished = warm.worker.request(request, context, events.append)
            results.extend(events)
            found = {engine.metric: events[0]["rate"]} if events else {}
            return ProgramRun(finished, failure(finished), found)

        commands = [replace(command, **shared) for command in commands]  # type: ignore[arg-type]
        # The default needs a process whose count has never been set.
        model = (request["model"], settings["threads"] is None)
        with self._workers.taken(commands, model) as workers:
            loading = {"model": request["model"]}
            for failed in at_once(workers, lambda each: each.load(loading, context), context):
                if failed:
                    return failed
            watch = LoadWatch(slot_cpus)
            runs = at_once(workers, ask, context)
            outcome = self._timer.outcome(runs, watch, self._readings[engine.metric])
        if outcome.status is not Status.OK:
            return outcome
        outcome = replace(outcome, figures=outcome.figures | {"threads": results[0]["n_threads"]})
        if any(result["cut_off"] for result in results):
            return replace(outcome, status=Status.SLOW, reason="cut off, far behind the best")
        return outcome
