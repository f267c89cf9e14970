"""Predicts the layouts of a space, and finds their frontier and the fewest GPUs that will do."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from math import ceil
from typing import Any

from autotune.costs.constants import Constants
from autotune.frameworks.engines.memory import default_step_tokens, step_tokens
from autotune.frameworks.engines.profile import engine
from autotune.jobs.planning.clusters import fewest_gpus as fewest
from autotune.jobs.planning.plan import BaseOption, best_of_each
from autotune.jobs.serving.layout import (
    SHARED_HOST,
    batched,
    gpus_for,
    most_replicas,
    replicas_on,
    too_few_gpus,
    uses_host,
)
from autotune.jobs.serving.predict import Prediction, figures, memory_of, predict
from autotune.jobs.serving.space import Space, shardings
from autotune.specs.hardware.cluster import MAX_GPUS
from autotune.specs.inputs.files import AnyPath
from autotune.specs.settings.serving import Job, Layout, Sharding
from autotune.trials.load import broken_limit

BATCHES = (
    1,
    2,
    4,
    8,
    16,
    24,
    32,
    48,
    64,
    96,
    128,
    192,
    256,
    512,
    1024,
)  # of each copy of attention
_COARSE_BATCHES = (1, 8, 64, 256)
_MANY_SHARDINGS = 24  # with more, the plan takes the coarse batches
_LEAST_HEADROOM = 8
_SPLITS_WITH_OTHER_STEPS = 3  # the best so many are also tried with other `max_batched_tokens`
_WORTH_ANOTHER_STEP = 1.02  # for a smaller gain, the engine's default stays

LARGEST_REPLICA = 64  # GPUs, for a plan that needs more of them than there are


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Option(BaseOption[Job, Layout, Prediction]):
    """With a request rate, one that `can_win` holds that rate within the limits."""

    constants: Constants
    overloaded: bool = False  # its only fault is that it holds less than the request rate

    @property
    def value(self) -> float:
        """Output tokens a second. With a request rate, the most that keep the limits."""
        return self.prediction.requests_per_second * self.job.output_tokens

    @property
    def keeps_limits(self) -> bool:
        """Whether it fits and keeps the latency limits, at the request rate or a lower one."""
        return self.can_win or self.overloaded

    def figures(self) -> dict[str, Any]:
        return figures(self.job, self.layout, self.prediction, self.constants)

    def config(self) -> dict[str, Any]:
        """It names the tokens of a pass also where they are the engine's default."""
        config, sharding = BaseOption.config(self), self.layout.sharding
        if engine(self.job.engine).step_choices:
            config["max_batched_tokens"] = step_tokens(self.job, sharding)
        return config

    def exportable(self) -> dict[str, Any]:
        """Returns its config with the evidence from which an export rebuilds the model."""
        return self.config() | {"evidence": self.job.model.evidence()}


class Planner:
    """It plans for requests that arrive at `rate`, or without one for a steady number in flight."""

    def __init__(
        self, job: Job, constants: Constants, profile: AnyPath | None, rate: float | None
    ) -> None:
        self.job, self.constants, self.profile, self.rate = job, constants, profile, rate
        self._known: dict[Layout, Option] = {}

    def at_rate(self, rate: float | None) -> "Planner":
        return self if rate == self.rate else Planner(self.job, self.constants, self.profile, rate)

    @cached_property
    def steady(self) -> "Planner":
        return self.at_rate(None)

    def option(self, layout: Layout) -> Option:
        layout = without_default_step(self.job, layout)
        if layout not in self._known:
            prediction = predict(self.job, layout, self.constants, self.rate)
            refusal = prediction.reason or self._broken_limit(prediction.latencies)
            most = prediction.requests_per_second
            if overloaded := not refusal and most < (self.rate or 0):
                refusal = f"it holds only {most:,.3g} of the {self.rate:,.3g} requests a second"
            self._known[layout] = Option(
                self.job,
                layout,
                prediction,
                refusal,
                self.profile,
                constants=self.constants,
                overloaded=overloaded,
            )
        return self._known[layout]

    def options(self, space: Space) -> tuple[list[Option], Counter[str]]:
        """Returns every valid layout of the space, and how often each reason ruled one out."""
        cluster = self.job.cluster
        valid, reasons = shardings(self.job, space, cluster.gpus)
        grid = BATCHES if len(valid) <= _MANY_SHARDINGS else _COARSE_BATCHES
        found = []
        for sharding in valid:
            room = most_replicas(self.job, sharding)
            for concurrency in concurrencies(space):
                for replicas in space.get("replicas") or [max(1, min(room, concurrency or room))]:
                    if room < replicas <= replicas_on(cluster, sharding.gpus):
                        reasons[SHARED_HOST] += 1
                    elif replicas > room:
                        reasons[too_few_gpus(cluster, sharding, replicas)] += 1
                    else:
                        found += self.batches(sharding, replicas, concurrency, space, grid)
        return found, reasons

    def other_steps(self, options: Sequence[Option], space: Space) -> list[Option]:
        """Returns those of the best splits that gain from another size of a pass, with that size.

        A smaller pass leaves more memory to the KV cache, and holds up running requests for less.
        """
        found: list[Option] = []
        sizes = () if "max_batched_tokens" in space else engine(self.job.engine).step_choices
        for concurrency in concurrencies(space):
            rivals = (o for o in ranked(options) if concurrency in (None, o.layout.concurrency))
            leaders = best_of_each(rivals, lambda o: (o.layout.sharding, o.layout.replicas))
            for usual in leaders[:_SPLITS_WITH_OTHER_STEPS] if sizes else ():
                layout = usual.layout
                others = (layout.sharding._replace(max_batched_tokens=size) for size in sizes)
                tried = (
                    self.batches(each, layout.replicas, concurrency, space, ()) for each in others
                )
                other = best([usual, *chain.from_iterable(tried)])
                gains = other.value > _WORTH_ANOTHER_STEP * usual.value or not usual.keeps_limits
                if other.layout.max_batched_tokens and other.keeps_limits and gains:
                    found.append(other)
        return found

    def batches(
        self,
        sharding: Sharding,
        replicas: int,
        concurrency: int | None,
        space: Space,
        grid: Sequence[int] = _COARSE_BATCHES,
    ) -> list[Option]:
        """Returns the batch sizes worth trying. Where even the smallest does not fit, that one."""
        copies, profile = sharding.attention_dp, engine(self.job.engine)

        def at(each_copy: int) -> Option:
            return self.option(batched(sharding, replicas, each_copy * copies, concurrency))

        def too_large(each_copy: int) -> bool:
            memory = memory_of(self.job, sharding, each_copy * copies, self.constants)
            return memory.share_with(each_copy * copies) > 1

        def too_slow(each_copy: int) -> bool:
            latencies = at(each_copy).prediction.latencies
            if concurrency:  # a smaller batch then only lengthens the wait for a first token
                del latencies["ttft_ms"]
            return self._broken_limit(latencies) is not None

        if "max_batch" in space:
            return [
                self.option(batched(sharding, replicas, max_batch, concurrency))
                for max_batch in space["max_batch"]
            ]
        largest = profile.most_batch
        if concurrency:
            load = -(-concurrency // (replicas * copies))
            # A server gets room for a burst above its load, unless that would take memory or
            # leave a pipeline's later micro-batches empty.
            if profile.paged and not (profile.batch_per_stage and sharding.pp > 1):
                load += max(load, _LEAST_HEADROOM)
            largest = min(largest, load)
        if too_large(largest):
            largest = max(1, bisect_left(range(1, largest), True, key=too_large))
        # Under a stream the load sets the batch, and a lower cap would only make requests wait.
        if self.rate:
            return [at(largest)]
        sizes = {largest} if concurrency else {largest, *(n for n in grid if n < largest)}
        if too_slow(largest):
            fast = max((n for n in sizes if not too_slow(n)), default=0)
            slow = min(n for n in sizes if n > fast)
            sizes.add(max(1, bisect_left(range(1, slow), True, lo=fast, key=too_slow)))
        return [at(each_copy) for each_copy in sorted(sizes)]

    def one_replica_table(self, space: Space, concurrency: int | None) -> list[Option]:
        """Returns each split at its best batch, whichever ones the user has pinned."""
        job, cluster = self.job, self.job.cluster
        free = {key: space[key] for key in space.keys() & {"max_batched_tokens"}}
        listed = dict.fromkeys(
            s for each in (free, space) for s in shardings(job, each, cluster.gpus)[0]
        )
        return [
            best(self.batches(sharding, 1, concurrency, space))
            for sharding in sorted(listed, key=lambda each: (each.gpus, each.pp, each[:4]))
            if replicas_on(cluster, sharding.gpus)
        ]

    def frontier(self, space: Space) -> list[Option]:
        """Returns the layouts that no other beats in both throughput and time a token."""
        free: Space = {key: space[key] for key in (*Sharding._fields, "replicas") if key in space}
        options = [option for option in self.options(free)[0] if option.prediction.fits]
        options.sort(key=lambda each: (each.prediction.timing.token_seconds, -each.value))
        kept: list[Option] = []
        for option in options:
            if not kept or option.value > kept[-1].value:
                kept.append(option)
        return kept  # with no room for a burst, which would lengthen the time for a token

    def _broken_limit(self, latencies: dict[str, float]) -> str | None:
        """A stream's limit on the first token says nothing of a steady load, which has bursts."""
        if self.job.request_rate and not self.rate:
            latencies.pop("ttft_ms", None)
        return broken_limit(self.job, latencies)


def without_default_step(job: Job, layout: Layout) -> Layout:
    """Returns the one form of a layout whose `max_batched_tokens` is the engine's own."""
    if not layout.max_batched_tokens or not engine(job.engine).step_choices:
        return layout
    usual = default_step_tokens(job.engine, job.cluster, layout.attention_dp)
    return (
        replace(layout, max_batched_tokens=None) if layout.max_batched_tokens == usual else layout
    )


def at_capacity(option: Option) -> Option:
    """Returns a stream's layout under the steady load that it runs at its capacity."""
    job, layout = option.job, option.layout
    if not job.request_rate:
        return option
    in_flight = min(
        layout.concurrency, layout.replicas * max(1, round(option.prediction.busy_batch))
    )
    planner = Planner(job, option.constants, option.profile, None)
    return planner.option(replace(layout, concurrency=in_flight))


def concurrencies(space: Space) -> Sequence[int | None]:
    return space.get("concurrency") or [None]


def ranked(options: Iterable[Option]) -> list[Option]:
    """Those that keep the limits, fastest first; then the nearest misses of a limit or memory."""

    def rank(option: Option) -> tuple[int, float, int]:
        prediction, job = option.prediction, option.job
        if not prediction.fits:
            return 2, prediction.memory_share, option.layout.gpus
        if option.keeps_limits:
            return 0, -option.value, option.layout.gpus
        limits = {"ttft_ms": job.max_ttft_ms, "tpot_ms": job.max_tpot_ms}
        excess = max(prediction.latencies[key] / most for key, most in limits.items() if most)
        return 1, excess, option.layout.gpus

    return sorted(options, key=rank)


def best(options: Iterable[Option]) -> Option:
    return ranked(options)[0]


def fewest_gpus(
    planner: Planner, space: Space, concurrency: int | None
) -> tuple[int, Option] | None:
    """Returns the smallest cluster of these GPUs on which a layout can win, and that layout."""
    job, found = planner.job, list[tuple[int, Option]]()
    sizes = (job.cluster.gpus, LARGEST_REPLICA)
    candidates = dict.fromkeys(each for gpus in sizes for each in shardings(job, space, gpus)[0])
    for sharding in sorted(candidates, key=lambda each: (each.gpus, each[:4])):
        if any(gpus < sharding.gpus for gpus, _ in found):
            break
        if option := _fewest_replicas(planner, space, sharding, concurrency):
            found.append((gpus_for(job.cluster, sharding.gpus, option.layout.replicas), option))
    found = [plan for plan in found if plan[0] <= MAX_GPUS]
    return min(found, key=lambda plan: (plan[0], -plan[1].value), default=None)


def _fewest_replicas(
    planner: Planner, space: Space, sharding: Sharding, concurrency: int | None
) -> Option | None:
    def with_replicas(count: int) -> Option:
        return best(planner.batches(sharding, count, concurrency, space))

    one = with_replicas(1)
    if one.can_win or not one.prediction.fits or uses_host(planner.job, sharding):
        return one if one.can_win else None
    count: int | None = ceil((planner.rate or 1) / one.prediction.requests_per_second)
    if concurrency:  # more replicas then mean smaller batches, so the gain is less than linear
        count = fewest(range(1, concurrency + 1), lambda each: with_replicas(each).can_win)
    return option if count and (option := with_replicas(count)).can_win else None
