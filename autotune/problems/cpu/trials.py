"""Measure one setting of `threads`: start each instance of the engine, and add up their results."""

import json
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from autotune.cpu.controls import pinned_cpus, policy_variables, thread_variables
from autotune.cpu.engines.base import Engine, ResidentEngine
from autotune.cpu.load import LoadWatch
from autotune.hardware.topology import Topology, format_cpus
from autotune.inputs.files import writing
from autotune.problems.cpu.residents import Resident, Residents
from autotune.problems.timing.readings import Reading
from autotune.problems.timing.runs import Ran, run_program, timed_resources, usage
from autotune.trials.classify import failure
from autotune.trials.command import Command, python_module
from autotune.trials.context import Slot, TrialContext
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Settings, settings_key
from autotune.tuning.racing.estimates import finite

_Item = TypeVar("_Item")
_WALL_MARGIN, _WALL_MARGIN_SECONDS = 1.5, 0.3  # where a cut-off is inferred from a printed metric


class ThreadTrials:
    def __init__(self, engine: Engine, topology: Topology, launcher: Launcher) -> None:
        self._engine, self._topology, self._launcher = engine, topology, launcher
        self._readings = {engine.metric: Reading(**engine.reading)} if engine.reading else {}
        self._residents = Residents()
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
        engine, lane = self._engine, context.slot.cpus
        pins = pinned_cpus(settings, self._topology.within(lane) if lane else self._topology)
        commands = [
            Command(
                [],
                self.variables(settings),
                engine.cwd,
                cpus or lane,
                f"output{f'-{n}' * (n > 0)}.log",
            )
            for n, cpus in enumerate(pins)
        ]
        context = replace(context, slot=Slot())
        if isinstance(engine, ResidentEngine) and not self._launcher.remote:
            return self._ask_residents(engine, settings, commands, context, lane)
        commands = [self._with_argv(command, settings, n) for n, command in enumerate(commands)]
        cutoff = self._cutoff_seconds(settings, context.cutoff)
        resources = timed_resources(self._launcher)
        watch = None if self._launcher.remote else LoadWatch(lane)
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
        outcome = self._outcome(runs, usage([ran.finished for ran in runs], watch))
        if outcome.status is Status.SLOW and not self._readings:
            return replace(outcome, value=context.cutoff)
        if outcome.value is not None:
            seen = (outcome.figures["wall_seconds"], outcome.value)
            self._quickest[_work(settings)] = min(self._quickest.get(_work(settings), seen), seen)
        return outcome

    def close(self) -> None:
        self._residents.close()
        self._launcher.close()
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
        if isinstance(engine, ResidentEngine):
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

    def _ask_residents(
        self,
        engine: ResidentEngine,
        settings: Settings,
        commands: Sequence[Command],
        context: TrialContext,
        lane: Sequence[int] | None,
    ) -> Outcome:
        # The count goes in the request, so one process serves all counts.
        shared = {"argv": python_module(engine.module), "env": policy_variables(settings)}
        request = engine.request(settings) | {"least_rate": (context.cutoff or 0) / len(commands)}
        results: list[dict[str, Any]] = []

        def ask(resident: Resident, own: TrialContext) -> Ran:
            events: list[dict[str, Any]] = []
            finished = resident.worker.request(request, own, events.append)
            results.extend(events)
            return Ran(finished, failure(finished), events[0] if events else {})

        commands = [replace(command, **shared) for command in commands]  # type: ignore[arg-type]
        with self._residents.taken(commands, untouched=settings["threads"] is None) as residents:
            loading = {"model": request["model"]}
            for fault in _at_once(residents, lambda each, own: each.load(loading, own), context):
                if fault:
                    return fault
            watch = LoadWatch(lane)
            runs = _at_once(residents, ask, context)
            outcome = self._outcome(runs, usage([ran.finished for ran in runs], watch))
        if outcome.status is not Status.OK:
            return outcome
        outcome = replace(outcome, figures=outcome.figures | {"threads": results[0]["n_threads"]})
        if any(result["cut_off"] for result in results):
            return replace(outcome, status=Status.SLOW, reason="cut off, far behind the best")
        return outcome

    def _outcome(self, runs: Sequence[Ran], figures: dict[str, Any]) -> Outcome:
        """Rates add up. A time is that of the slowest instance, shared among them all."""
        faults = [ran.fault for ran in runs if ran.fault]
        if faults:
            return replace(min(faults, key=lambda f: f.status is Status.SLOW), figures=figures)
        values, metric = [], self._engine.metric
        reading = self._readings.get(metric)
        for ran in runs:
            value = ran.number(metric, reading) if reading else ran.finished.wall_seconds
            if isinstance(value, Outcome):
                return value
            values.append(value)
        total = (
            finite(sum(values))
            if self._engine.direction == "maximize"
            else max(values) / len(values)
        )
        return Outcome(
            status=Status.OK,
            value=total,
            samples=(total,),
            figures=figures | runs[0].remarks.get(metric, {}),
            log=runs[0].finished.log,
        )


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
