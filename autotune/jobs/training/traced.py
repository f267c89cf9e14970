"""Trace the finalists of a plan, and correct the other layouts by what the traces show."""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from math import exp, log
from operator import attrgetter

from autotune.jobs.planning.plan import best_of_each
from autotune.jobs.training.option import (
    in_order_of_choice,
    predicting,
    preference,
    with_memory_times,
    with_time_times,
)
from autotune.jobs.training.plan import Option, Plan
from autotune.jobs.training.predict import Prediction
from autotune.jobs.training.traced_prediction import (
    not_starting,
    traced_by,
    verdict,
    why_untraceable,
)
from autotune.jobs.training.tracing.process import Tracer
from autotune.jobs.training.tracing.record import NoTrace
from autotune.jobs.training.words import describe_layout
from autotune.specs.settings.training import Job, Layout

Trace = Callable[[Option], Option | NoTrace]
WhyNot = Callable[[Job, Layout], str | None]  # why a layout cannot be traced, without trying

_ACTIVITY = logging.getLogger("autotune.progress")
FINALISTS = 3  # for each global batch
MOST_TRACES = 10  # likewise, however many of them are dropped
_NEAR_MISS = 1.1  # of the memory: the formulas' error could hide that such a layout fits
# Layouts that agree on these hold the same states.
_states_of = attrgetter("framework", "tp", "pp", "zero", "dp_shard", "offload")
_start_of = attrgetter("framework", "tp", "pp", "zero", "offload", "recompute", "micro_batch")
_code_of = attrgetter("tp", "zero", "offload", "recompute", "fused_loss", "micro_batch")


def traced_plan(plan: Plan, trace: Trace | None = None, why_not: WhyNot = why_untraceable) -> Plan:
    """Traces the best layouts, until the best that fit have all been traced."""
    with Tracer() as tracer:
        traces = _Traces(plan, trace or partial(traced_by, tracer, plan.request.constants), why_not)
        for job in plan.request.jobs:
            options = [o for o in plan.options if o.job.global_batch == job.global_batch]
            options = [o for o in options if not o.refusal and o.prediction.memory_share < 2]
            for _ in range(MOST_TRACES):
                if not (finalist := traces.next_finalist(options)):
                    break
                traces.add(finalist)
        if plan.baseline:
            traces.add(plan.baseline)
    return traces.corrected_plan()


class _Traces:
    """Its keys are the options as the formulas predicted them."""

    def __init__(self, plan: Plan, trace: Trace, why_not: WhyNot) -> None:
        self._plan, self._trace, self._why_not = plan, trace, why_not
        self._traced: dict[Option, Option] = {}
        self._untraced: dict[Option, str] = {}
        self._refused: dict[Hashable, str] = {}
        self._factors: dict[Hashable, tuple[float, float]] = {}

    def add(self, option: Option) -> None:
        if option in self._traced or option in self._untraced:
            return
        _ACTIVITY.info("Tracing %s", describe_layout(self._plan.settings(option)))
        if not isinstance(result := self._trace(option), NoTrace):
            self._traced[option] = result
            self._factors.clear()
            return
        self._untraced[option] = result.reason
        if result.fails:
            self._refused[_start_of(option.layout)] = result.reason

    def next_finalist(self, options: Sequence[Option]) -> Option | None:
        ranked = sorted(((self._corrected(o), o) for o in options), key=lambda p: preference(p[0]))
        best = max((now.value for now, _ in ranked[:1] if now.can_win), default=0.0)
        near = (p for p in ranked if 1 < p[0].prediction.memory_share < _NEAR_MISS)
        contenders = [pair for pair in ranked if pair[0].can_win]
        hopeful = max(near, key=lambda pair: pair[0].value, default=None)
        found = 0
        for now, option in [*contenders, *filter(None, [hopeful])]:
            is_hopeful = not now.can_win
            if now.value <= best if is_hopeful else found >= FINALISTS:
                continue
            if self._why_not(option.job, option.layout):
                continue
            if option not in self._traced and option not in self._untraced:
                return option
            found += 1
        return None

    def corrected_plan(self) -> Plan:
        plan = self._plan
        now = {o: self._corrected(o) for o in (*plan.options, *filter(None, [plan.baseline]))}
        before = {now[option]: option for option in plan.options}
        ranked = [before[option] for option in in_order_of_choice(before)]
        dropped = [o for o in (*self._traced, *self._untraced) if self._is_dropped(o)]
        leaders = [option for option in ranked if now[option].can_win][:FINALISTS]
        reasons = {o: self._why_not(o.job, o.layout) for o in leaders} | self._untraced
        untraced = [o for o, reason in reasons.items() if reason and o not in dropped]
        return replace(
            plan,
            options=[now[o] for o in ranked],
            baseline=plan.baseline and now[plan.baseline],
            dropped=frozenset(now[option] for option in now if self._is_dropped(option)),
            tracing={
                "traced": len(self._traced),
                "dropped": [
                    {"settings": plan.settings(o), "reason": now[o].prediction.reason}
                    for o in dropped
                ],
                "untraced": [
                    {"settings": plan.settings(o), "reason": reasons[o]}
                    for o in best_of_each(untraced, reasons.get)
                ],
            },
        )

    def _is_dropped(self, option: Option) -> bool:
        if option in self._traced:
            return not self._traced[option].prediction.fits
        return _start_of(option.layout) in self._refused

    def _corrected(self, option: Option) -> Option:
        if option in self._traced:
            return self._traced[option]
        prediction, layout = option.prediction, option.layout
        if reason := self._refused.get(_start_of(layout)):
            return not_starting(option, reason)
        key = (_states_of(layout), _code_of(layout))
        if key not in self._factors:
            self._factors[key] = self._factors_for(layout)
        if self._factors[key] == (1, 1):
            return option
        return predicting(option, _scaled(option.job, prediction, *self._factors[key]))

    def _factors_for(self, layout: Layout) -> tuple[float, float]:
        """Returns factors on its time and its memory. The most similar traces count most."""
        times, memories = [], []
        for option, traced in self._traced.items():
            other, before, after = option.layout, option.prediction, traced.prediction
            if (other.framework, other.pp) != (layout.framework, layout.pp):
                continue
            differences = zip(_code_of(other), _code_of(layout), strict=True)
            weight = exp(-sum(a != b for a, b in differences))
            times.append((weight, after.step_seconds / before.step_seconds))
            if _states_of(other) == _states_of(layout) and other.recompute == layout.recompute:
                memories.append((weight, after.memory_share / before.memory_share))
        return _geometric_mean(times), _geometric_mean(memories)


def _geometric_mean(weighted: Sequence[tuple[float, float]]) -> float:
    total = sum(weight for weight, _ in weighted)
    return exp(sum(weight * log(value) for weight, value in weighted) / total) if total else 1.0


def _scaled(job: Job, prediction: Prediction, time: float, memory: float) -> Prediction:
    share, peak = prediction.memory_share * memory, prediction.peak_memory_gib
    if share <= 1:  # the allocator's cache gives way before the GPU is full
        memory = min(memory, job.cluster.gpu.memory_gib / peak)
    reason = prediction.reason or f"needs {share:.0%} of the memory, going by traces of its like"
    changes = {} if memory == 1 else verdict(share, reason)
    return replace(with_time_times(with_memory_times(prediction, memory), time), **changes)
