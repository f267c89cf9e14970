"""Measure a setting of `tune` by calling the user's function."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from autotune.jobs.timing.load import LoadWatch
from autotune.jobs.tune.space import Space
from autotune.trials.context import TrialContext
from autotune.trials.function import call_function
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Settings

Function = Callable[[Settings], Any]
_WATCHED_SECONDS = 0.01  # of a shorter call the load says nothing, and is not stored


@dataclass(frozen=True)
class FunctionTrials:
    space: Space
    function: Function
    setup: Function | None  # called before each call, outside its timing

    def measure(self, settings: Settings, context: TrialContext) -> Outcome:
        space, figures = self.space, dict[str, float]()

        def timed(values: Settings) -> Any:
            if self.setup is not None:
                self.setup(dict(values))
            watch, children, cpu = LoadWatch(), _children_seconds(), time.thread_time()
            started = time.perf_counter()
            result = self.function(values)
            wall = time.perf_counter() - started
            if wall >= _WATCHED_SECONDS:
                figures["wall_seconds"] = wall
                figures["cpu_seconds"] = time.thread_time() - cpu
                figures["others_cpu_seconds"] = watch.others_seconds(_children_seconds() - children)
            if space.reading is not None:
                return result
            if isinstance(result, Mapping):
                return {**result, space.metric: wall}
            return {space.metric: wall} | ({space.guard.name: result} if space.guard else {})

        values = {name: knob.meaning(settings[name]) for name, knob in space.knobs.items()}
        outcome = call_function(timed, values, key=space.metric, folder=context.folder)
        if outcome.status is Status.OK and space.guard and space.guard.name not in outcome.figures:
            reason = (
                f"the guard needs the function to return a dict with {space.guard.name!r} "
                f"beside {space.metric!r}"
            )
            return Outcome(status=Status.FAILED, reason=reason)
        return replace(outcome, figures=figures | outcome.figures)


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system
