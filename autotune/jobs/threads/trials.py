"""Measure one setting of `threads`: start each instance of the engine, and add up their results."""

import json
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from autotune.jobs.threads.controls import pinned_cpus, policy_variables, thread_variables
from autotune.jobs.threads.engines.base import Engine, WarmEngine
from autotune.jobs.threads.warm_workers import WarmWorker, WarmWorkers
from autotune.jobs.timing.load import LoadWatch
from autotune.jobs.timing.readings import Reading
from autotune.jobs.timing.runs import ProgramRun, outcome_of, run_program, timed_resources
from autotune.specs.hardware.topology import Topology, format_cpus
from autotune.specs.inputs.files import writing
from autotune.trials.classify import failure
from autotune.trials.command import Command, python_module
from autotune.trials.context import Slot, TrialContext
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Settings, settings_key

_Item = TypeVar("_Item")
_WALL_MARGIN, _WALL_MARGIN_SECONDS = 1.5, 0.3  # where a cut-off is inferred from a printed metric


class ThreadTrials:
    def __init__(self, engine: Engine, topology: Topology, launcher: Launcher) -> None:
        self._engine, self._topology, self._launcher = engine, topology, launcher
        self._readings = {engine.metric: Reading(**engine.reading)} if engine.reading else {}
        self._workers = WarmWorkers()
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._lock, self._one_pipe = threading.Lock(), threading.Event()
        self._quickest: dict[str, tuple[float, float]] = {}  # the wall time and metric, by job

    def variables(self, settings: Settings) -> dict[str, str]:
        counts = thread_variables(
            settings["threads"], self._engine.variables, len(self._topology.cores)
        )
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
                self.variables(settings),
                engine.cwd,
                cpus or slot_cpus,
                f"output{f'-{n}' * (n > 0)}.log",
            )
            for n, cpus in enumerate(pins)
        ]
        context = replace(context, slot=Slot())
        if isinstance(engine, WarmEngine) and not self._launcher.remote:
            return self._ask_workers(engine, settings, commands, context, slot_cpus)
        commands = [self._with_argv(command, settings, n) for n, command in enumerate(commands)]
        cutoff = self._cutoff_seconds(settings, context.cutoff)
        resources = timed_resources(self._launcher)
        watch = None if self._launcher.remote else LoadWatch(slot_cpus)
        runs = _at_once(
            commands,
            lambda command, own: run_program(
                self._launcher,
                command,
                own,
                self._readings,
                resources=resources,
                one_pipe=self._one_pipe,
                cutoff_seconds=cutoff,
            ),
            context,
        )
        outcome = self._outcome(runs, watch)
        if outcome.status is Status.SLOW and not self._readings:
            return replace(outcome, value=context.cutoff)
        if outcome.value is not None:
            seen = (outcome.figures["wall_seconds"], outcome.value)
            self._quickest[_work(settings)] = min(self._quickest.get(_work(settings), seen), seen)
        return outcome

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

    def _cutoff_seconds(self, settings: Settings, cutoff: float | None) -> float | None:
        if cutoff is None or (not self._readings and self._engine.direction == "maximize"):
            return None
        if not self._readings:
            return cutoff * settings.get("instances", 1)
        # The work is the same at every thread count, so wall time follows the printed metric.
        wall, value = self._quickest.get(_work(settings), (0.0, 0.0))
        if min(value, cutoff) <= 0:
            return None
        return wall * max(value / cutoff, cutoff / value) * _WALL_MARGIN + _WALL_MARGIN_SECONDS

    def _ask_workers(
        self,
        engine: WarmEngine,
        settings: Settings,
        commands: Sequence[Command],
        context: TrialContext,
        slot_cpus: Sequence[int] | None,
    ) -> Outcome:
        # The count goes in the request, so one process serves all counts.
        shared = {"argv": python_module(engine.module), "env": policy_variables(settings)}
        request = engine.request(settings) | {"least_rate": (context.cutoff or 0) / len(commands)}
        results: list[dict[str, Any]] = []

        def ask(warm: WarmWorker, own: TrialContext) -> ProgramRun:
            events: list[dict[str, Any]] = []
            finished = warm.worker.request(request, own, events.append)
            results.extend(events)
            found = {engine.metric: events[0]["rate"]} if events else {}
            return ProgramRun(finished, failure(finished), found)

        commands = [replace(command, **shared) for command in commands]  # type: ignore[arg-type]
        with self._workers.taken(commands, untouched=settings["threads"] is None) as workers:
            loading = {"model": request["model"]}
            for failed in _at_once(workers, lambda each, own: each.load(loading, own), context):
                if failed:
                    return failed
            watch = LoadWatch(slot_cpus)
            runs = _at_once(workers, ask, context)
            outcome = self._outcome(runs, watch)
        if outcome.status is not Status.OK:
            return outcome
        outcome = replace(outcome, figures=outcome.figures | {"threads": results[0]["n_threads"]})
        if any(result["cut_off"] for result in results):
            return replace(outcome, status=Status.SLOW, reason="cut off, far behind the best")
        return outcome

    def _outcome(self, runs: Sequence[ProgramRun], watch: LoadWatch | None) -> Outcome:
        metric = self._engine.metric
        return outcome_of(runs, watch, metric, self._readings.get(metric), self._engine.direction)


def _work(settings: Settings) -> str:
    return settings_key({key: settings.get(key) for key in ("batch", "instances", "phase")})


def _at_once(
    items: Sequence[_Item], call: Callable[[_Item, TrialContext], Any], context: TrialContext
) -> list[Any]:
    if len(items) == 1:
        return [call(items[0], context)]
    with ThreadPoolExecutor(len(items)) as pool:
        try:
            return list(pool.map(lambda item: call(item, context), items))
        except KeyboardInterrupt:  # which reaches this thread alone
            context.interrupted.set()
            raise
