"""Predict every layout of a request, and put them in the order in which we would choose them."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from math import inf

from autotune.errors import InvalidInput
from autotune.frameworks.targets import program
from autotune.jobs.planning.plan import BasePlan, best_of_each
from autotune.jobs.training.constants import costs_for
from autotune.jobs.training.layout import cores_per_rank, needs_more_memory, strategy_of
from autotune.jobs.training.learning import with_learned
from autotune.jobs.training.option import Option as Option
from autotune.jobs.training.option import (
    handicap,
    in_order_of_choice,
    not_recommended,
    option_of,
    preference,
)
from autotune.jobs.training.predict import predict_within
from autotune.jobs.training.request import Request, baseline_layout
from autotune.jobs.training.rules import refusal
from autotune.jobs.training.space import (
    FASTEST,
    FEWEST,
    Branch,
    Settings,
    branches,
    layouts,
    nearest_refusal,
)
from autotune.jobs.training.stages import balanced_stage_layers
from autotune.jobs.training.states import states_of
from autotune.specs.hardware.cluster import GIB
from autotune.specs.inputs.settings import declared
from autotune.specs.settings.training import Job, Layout, Software
from autotune.trials.outcome import Status
from autotune.tuning.standings import TIE_TOLERANCE

# A layout predicted to need more than this many times the memory is never launched.
SURELY_TOO_BIG = 1.5
# The parts of a step that no way of holding the states shortens.
_OF_A_BLOCK = {"matmuls", "attention", "element-wise"}
_OF_A_BLOCK |= {f"{axis} communication" for axis in ("tp", "cp", "ep")}
_OF_THE_SPLIT = _OF_A_BLOCK | {"output layer", "pipeline bubble", "pp communication"}
_OF_THE_PIPELINE = ("dp", "pp", "virtual_stages", "stage_layers")
_RECOMPUTE = declared(Layout)["recompute"].choices
_LEVEL = 1 - TIE_TOLERANCE  # of the best. A layout that is as fast may be preferred to it
_CEILING_SLACK = 1.01  # those parts sum gradients too, whose width depends on the states

_MOST_BALANCED, _MOST_LIGHTENED = 40, 8
_NEAR_MISS = 1.15  # of the memory: a lighter first stage may make such a layout fit

Plan = BasePlan[Job, Layout, Option]

# Of a space with more layouts than these, those that cannot win are passed over. Trials and traces
# may show that they can after all, so these get more.
MOST_PREDICTED_WHOLE, MOST_TO_CHOOSE_FROM = 2_000, 30_000


@dataclass(eq=False)
class _Way:
    """One way to hold a branch's states, as it is followed from one micro-batch to the next."""

    states: Settings
    first: Layout  # at the smallest micro-batch
    held: Hashable  # names how the states are sharded and offloaded
    rivals: Hashable  # names the layouts of which only the best matters
    handicap: float
    # At the last micro-batch that was predicted:
    speed: float = 0.0
    ceilings: tuple[float, float] = (0.0, 0.0)  # of its split, and of a block alone


class Pruner:
    """Predicts a branch's layouts, from its smallest micro-batch to one that is surely too big.

    With `bounded`, it also passes over a layout that:
    - is surely too big,
    - would lose to one that fits even if sharding, offload and recomputation cost nothing,
    - only adds recomputation to one that fits with ease, or leaves cores idle.

    It keeps the best of each framework and strategy, or with `best_only` the best of all. Where
    none of them fits, it keeps the smallest.
    """

    def __init__(self, request: Request, *, bounded: bool, best_only: bool) -> None:
        self._request, self._bounded, self._best_only = request, bounded, best_only
        self._best: dict[Hashable, float] = defaultdict(float)
        self._least_memory_share: dict[Hashable, float] = defaultdict(lambda: inf)
        # The most that each split of a block reaches at any micro-batch, but for a pipeline's cost.
        self._unpiped: dict[Hashable, float] = {}
        # The software of which the user listed values, to see the best layout with each.
        listed = request.space | dict(request.pins)
        self._compared = [
            key for key in declared(Software) if FASTEST not in listed.get(key, [FASTEST])
        ]
        self.unpredicted: Counter[str] = Counter()  # as "oom" or "slower"

    def options(self, job: Job, branch: Branch, objection: str | None) -> Iterator[Option]:
        def drop(dropped: list[_Way], why: str, done: int) -> None:
            for way in dropped:
                ways.remove(way)
                self.unpredicted[why] += len(branch.batches) - done

        ways = [self._way(job, branch, states) for states in sorted(branch.states, key=_extra_work)]
        split = (job, *(value for key, value in branch.grid.items() if key not in _OF_THE_PIPELINE))
        if self._bounded:
            bubble = 1 + _least_bubble(branch)
            reaches = {how: self._unpiped.get((split, how), inf) / bubble for how in _RECOMPUTE}
            reaches = {how: min(reach, reaches["none"]) for how, reach in reaches.items()}
            drop([e for e in ways if self._loses(e, reaches[e.first.recompute])], "slower", 0)
            drop(_with_idle_cores(job, ways), "slower", 0)
            kinds = best_of_each(ways, lambda way: way.held)
            overflowing = {way.held for way in kinds if self._states_overflow(job, way)}
            drop([way for way in ways if way.held in overflowing], "oom", 0)
        for done, batch in enumerate(branch.batches):
            if not ways:
                return
            ceiling = reach = inf  # of this micro-batch and of the larger ones, by the first way
            # What recomputation and offload can at most leave of a sharding's speed.
            unburdened: dict[Hashable, float] = {}
            roomy: set[Hashable] = set()  # the ways to shard and offload that fit with ease
            for way in list(ways):
                first = way.first
                sharding = first.zero, first.dp_shard
                if way.held in roomy or self._loses(way, unburdened.get(sharding, ceiling)):
                    self.unpredicted["slower"] += 1
                    continue
                layout = Layout(**branch.grid, **way.states, **batch) if done else first
                if not (option := self._predicted(job, layout, way, objection)):
                    drop([way], "oom", done)
                    continue
                yield option
                before = way.ceilings
                way.ceilings = _ceiling(option, _OF_THE_SPLIT), _ceiling(option, _OF_A_BLOCK)
                if ceiling == inf:
                    ceiling, reach = way.ceilings[0], _reach(before[0], way.ceilings[0])
                    if before[1]:
                        self._unpiped[split, first.recompute] = _reach(before[1], way.ceilings[1])
                if self._bounded and first.recompute == "none":
                    if first.offload == "none":
                        unburdened[sharding] = option.value * (1 - 1e-9)
                    if option.prediction.fits and not option.prediction.tight:
                        roomy.add(way.held)
                if ending := self._record(way, option, len(branch.batches) - done - 1):
                    drop([way], ending, done + 1)
            drop([way for way in ways if self._loses(way, reach)], "slower", done + 1)

    def _predicted(
        self, job: Job, layout: Layout, way: _Way, objection: str | None
    ) -> Option | None:
        request = self._request
        layout = with_learned(job, layout, request.constants)
        most = self._most_memory_share(way) if self._bounded else inf
        prediction = predict_within(job, layout, request.constants, most)
        return Option(job, layout, prediction, objection, request.profile) if prediction else None

    def _most_memory_share(self, way: _Way) -> float:
        return max(SURELY_TOO_BIG, self._least_memory_share[way.rivals])

    def _way(self, job: Job, branch: Branch, states: Settings) -> _Way:
        first = Layout(**branch.grid, **states, **branch.batches[0])
        rivals: Hashable = job
        if self._bounded and not self._best_only:
            software = tuple(branch.grid.get(key) for key in self._compared)
            rivals = job, first.framework, software, strategy_of(first)
        held = first.zero, first.dp_shard, first.offload
        return _Way(states, first, held, rivals, handicap(first.framework, first.offload))

    def _loses(self, way: _Way, speed: float) -> bool:
        return self._bounded and speed / way.handicap < _LEVEL * self._best[way.rivals]

    def _states_overflow(self, job: Job, way: _Way) -> bool:
        constants = self._request.constants
        layout = with_learned(job, way.first, constants)
        rates = costs_for(job, layout.framework, constants, layout.implementation).rates
        held = max(
            each.weights + each.gradients + each.optimizer for each in states_of(job, layout)
        )
        share = rates.site_state_factor * held / GIB / job.cluster.gpu.memory_gib
        return share > self._most_memory_share(way)

    def _record(self, way: _Way, option: Option, later: int) -> str | None:
        """Returns why the way's larger micro-batches need no prediction, if they need none."""
        prediction, before, way.speed = option.prediction, way.speed, option.value
        if prediction.memory_share < self._least_memory_share[way.rivals]:
            self._least_memory_share[way.rivals] = prediction.memory_share
        if prediction.fits:
            self._best[way.rivals] = max(self._best[way.rivals], option.merit)
        # A step of one pass holds no earlier gradients, so the last batch may need a little less.
        elif prediction.memory_share > SURELY_TOO_BIG or (self._best_only and later > 1):
            return "oom"
        # With fewer of its layers recomputed, it would have less of that time.
        spared = 1 - prediction.time.get("recompute", 0.0) / prediction.step_seconds
        return "slower" if self._loses(way, _reach(before, way.speed) / spared) else None


def _extra_work(states: Settings) -> tuple[int, float, bool]:
    """Puts the ways to hold the states in order, from the one that computes the least."""
    layers = states["recompute_layers"] or inf
    return _RECOMPUTE.index(states["recompute"]), layers, states["offload"] != "none"


def _with_idle_cores(job: Job, ways: list[_Way]) -> list[_Way]:
    """Returns the offloaded ones that have a twin with more threads, and the cores for them."""
    offloaded, cores = [e for e in ways if e.first.offload != "none"], cores_per_rank(job)
    most = max((e.first.threads for e in offloaded if e.first.threads <= cores), default=0)
    return [each for each in offloaded if each.first.threads < most]


def _reach(before: float, now: float) -> float:
    """Bounds the speed at any larger micro-batch: each step up gains less than the last did."""
    return now * max(1, now / before) ** 2 if before else inf


def _least_bubble(branch: Branch) -> float:
    passes = branch.batches[0]["accumulation"] * branch.grid["virtual_stages"]
    return float(branch.grid["pp"] - 1) / passes


def _ceiling(option: Option, parts: set[str]) -> float:
    """Returns a speed that no way of holding the states reaches at this split and micro-batch."""
    time = option.prediction.time
    seconds = sum(time[part] for part in time.keys() & parts)
    return _CEILING_SLACK * option.job.global_batch / seconds


def with_balanced_stages(request: Request, ranked: Sequence[Option]) -> Iterator[Option]:
    """Yields the best pipelines with their layers shared out by cost, where that is better."""
    near = (o for o in ranked if o.layout.pp > 1 and o.prediction.memory_share < _NEAR_MISS)
    fastest = sorted((o for o in near if not o.refusal), key=lambda option: -option.value)
    for option in fastest[:_MOST_BALANCED]:
        job, split = option.job, balanced_stage_layers(option.job, option.layout.pp)
        layout = replace(option.layout, stage_layers=split)
        if layout != option.layout and not refusal(job, layout):
            found = option_of(request, job, layout)
            if found.prediction.fits and (found.merit > option.merit or not option.can_win):
                yield found


def with_fewer_recomputed(request: Request, ranked: Sequence[Option]) -> Iterator[Option]:
    """Yields the best fully recomputed layouts, each with the fewest layers that are safe."""
    full = (o for o in ranked if o.can_win and o.layout.recompute == "full")
    whole = (o for o in full if o.layout.recompute_layers is None and not o.prediction.tight)
    kinds = best_of_each(islice(whole, 20 * _MOST_LIGHTENED), _split_and_batch)
    yield from filter(None, (_fewest_recomputed(request, o) for o in kinds[:_MOST_LIGHTENED]))


def _split_and_batch(option: Option) -> Hashable:
    layout = option.layout
    return option.job, layout.framework, layout.split, layout.pp, layout.micro_batch


def _fewest_recomputed(request: Request, option: Option) -> Option | None:
    job, layout = option.job, option.layout

    def is_safe(count: int) -> bool:
        prediction = option_of(request, job, replace(layout, recompute_layers=count)).prediction
        return prediction.fits and not prediction.tight

    without = option_of(request, job, replace(layout, recompute="none")).prediction
    if without.fits and not without.tight:
        return None
    most = max(map(len, layout.chunk_layers(job.architecture.layers)))
    counts = [n for n in range(1, most) if not refusal(job, replace(layout, recompute_layers=n))]
    if counts and program(job, layout).refusal(job, replace(layout, recompute_layers=counts[0])):
        return None  # the gain is too small to give up a trainer for
    if (index := bisect_left(counts, True, key=is_safe)) == len(counts):
        return None
    return option_of(request, job, replace(layout, recompute_layers=counts[index]))


def make_plan(
    request: Request, *, most_whole: int = MOST_PREDICTED_WHOLE, best_only: bool = False
) -> Plan:
    """With `best_only`, nothing is predicted that could not become the winner."""
    invalid, unpredicted = Counter[str](), Counter[str]()
    ran_out = request.logged is not None and request.logged.status is Status.OOM
    if ran_out:  # so a layout that is predicted to fit is no reason to pass over a leaner one
        most_whole = max(most_whole, MOST_TO_CHOOSE_FROM)
    if request.listed:
        options = [option_of(request, *pair) for pair in request.listed]
    else:
        options, unpredicted = _searched(request, invalid, most_whole, best_only)
    layout = baseline_layout(request)
    baseline = None if layout is None else option_of(request, request.job, layout)
    if baseline and ran_out:
        options = [_without_logged_oom(option, baseline) for option in options]
        baseline = _without_logged_oom(baseline, baseline)
    plan = plan_of(request, options, baseline)
    # A layout that no framework runs is compared, but it cannot be the answer.
    is_valid = not (layout and refusal(request.job, layout)) or request.logged is not None
    return replace(plan, invalid=invalid, unpredicted=unpredicted, baseline_is_valid=is_valid)


def plan_of(request: Request, options: Iterable[Option], baseline: Option | None = None) -> Plan:
    """Ranks the options. The baseline stands in place of the one that has its layout."""
    if baseline:
        own = baseline.job, baseline.layout
        options = [baseline if (o.job, o.layout) == own else o for o in options]
    ranked = in_order_of_choice(options)
    configs = [job.config for job in dict.fromkeys(option.job for option in ranked)]
    varied = tuple(key for key in configs[0] if any(c[key] != configs[0][key] for c in configs))
    return BasePlan(request=request, options=ranked, varied_job_keys=varied, baseline=baseline)


def _without_logged_oom(option: Option, failed: Option) -> Option:
    """Whatever is predicted, a layout that needs at least the memory of a logged OOM cannot fit."""
    same = (
        option.can_win and option.job is failed.job and option.layout.split == failed.layout.split
    )
    if not (same and needs_more_memory(option.layout.settings(), failed.layout.settings())):
        return option
    reason = "needs at least the memory of the run that your log shows running out of it"
    prediction = replace(option.prediction, fits=False, reason=reason)
    return Option(option.job, option.layout, prediction, option.refusal, option.profile)


def _searched(
    request: Request, invalid: Counter[str], most_whole: int, best_only: bool
) -> tuple[list[Option], Counter[str]]:
    space, found = request.space | request.held, []
    for job in request.jobs:
        own, reasons = branches(job, space, request.pins)
        invalid.update(reasons)
        found += [(job, b, not_recommended(request, job, Layout(**b.grid))) for b in own]
    if not found:
        raise InvalidInput(_no_valid_layout(request))
    if all(objection for *_, objection in found):  # nothing else is left, so these were asked for
        found = [(job, branch, None) for job, branch, _ in found]
    if best_only:
        found = [each for each in found if not each[-1]]
    large = sum(len(branch) for _, branch, _ in found) > most_whole
    pruner = Pruner(request, bounded=large or best_only, best_only=best_only)
    options = [option for each in found for option in pruner.options(*each)]
    space |= request.pins
    if "stage_layers" not in space and not request.held:
        options += with_balanced_stages(request, options)
    if FEWEST in space["recompute_layers"]:
        options += with_fewer_recomputed(request, sorted(options, key=preference))
    return options, pruner.unpredicted


def _no_valid_layout(request: Request) -> str:
    present = baseline_layout(request) if request.baseline_files else None
    if present and (reason := refusal(request.job, present)):
        return f"The layout of your files cannot be planned, since {reason}, and no other is valid."
    pins = " and ".join(
        f"{key} {' or '.join(map(str, values))}" for key, values in request.pins.items()
    )
    reason = nearest_refusal(request.job, request.space | request.held, request.pins)
    return (
        f"No layout is valid on {request.job.cluster.gpus} GPUs{f' with {pins}' if pins else ''}: "
        f"{reason}.{_nearest_valid_pin(request)}"
    )


def _nearest_valid_pin(request: Request) -> str:
    """Frees one pin at a time, the last-named first, and names the closest value that then runs."""
    for key in sorted(request.pins, key=lambda key: key in ("framework", "tp_mode")):
        others = {name: values for name, values in request.pins.items() if name != key}
        found, _ = layouts(request.job, request.space, others)
        valid = list(dict.fromkeys(getattr(layout, key) for layout in found))
        wanted = request.pins[key][0]
        if valid and type(wanted) is int:
            return f" The nearest valid {key} is {min(valid, key=lambda v: abs(v - wanted))}."
        if valid:
            return f" It works with {key} {str(valid[0]).lower()}."
    return ""
