"""Predicts the layouts of a space, and finds among them the frontier and the best of each split."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from autotune.costs.constants import Constants
from autotune.engines.profile import engine
from autotune.inputs.files import AnyPath
from autotune.planning.plan import BaseOption
from autotune.serving.job import broken_limit
from autotune.serving.layout import batched, replicas_on, too_few_gpus
from autotune.serving.predict import Prediction, figures, predict
from autotune.serving.space import Space, Split, splits
from autotune.settings.serving import Job, Layout

BATCHES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)


class Option(BaseOption[Job, Layout, Prediction]):
    __slots__ = ()

    @property
    def value(self) -> float:
        """Output tokens a second."""
        return self.prediction.output_tokens_per_second

    def figures(self) -> dict[str, Any]:
        return figures(self.job, self.layout, self.prediction)


class Planner:
    def __init__(self, job: Job, constants: Constants, profile: AnyPath | None = None) -> None:
        self.job, self.constants, self.profile = job, constants, profile
        self._known: dict[Layout, Option] = {}

    def option(self, layout: Layout) -> Option:
        if layout not in self._known:
            prediction = predict(self.job, layout, self.constants)
            refusal = prediction.reason or broken_limit(self.job, prediction.latencies)
            self._known[layout] = Option(self.job, layout, prediction, refusal, self.profile)
        return self._known[layout]

    def options(self, space: Space) -> tuple[list[Option], Counter[str]]:
        """Every valid layout of the space, and how often each reason ruled one out."""
        cluster = self.job.cluster
        valid, reasons = splits(self.job, space, cluster.gpus)
        found = []
        for tp, pp in valid:
            room = replicas_on(cluster, tp * pp)
            for concurrency in concurrencies(space):
                for replicas in space.get("replicas") or [max(1, min(room, concurrency or room))]:
                    if replicas > room:
                        reasons[too_few_gpus(cluster, tp, pp, replicas)] += 1
                    else:
                        found += self.batches((tp, pp), replicas, concurrency, space)
        return found, reasons

    def batches(
        self, split: Split, replicas: int, concurrency: int | None, space: Space
    ) -> list[Option]:
        """The batch sizes worth trying. Where even the smallest does not fit, that one."""

        def at(max_batch: int) -> Option:
            return self.option(batched(*split, replicas, max_batch, concurrency))

        def too_large(max_batch: int) -> bool:
            prediction = at(max_batch).prediction
            return not prediction.fits or max_batch > prediction.memory.kv_capacity

        def too_slow(max_batch: int) -> bool:
            latencies = at(max_batch).prediction.latencies
            if concurrency:  # a smaller batch then only lengthens the wait for a first token
                del latencies["ttft_ms"]
            return broken_limit(self.job, latencies) is not None

        if "max_batch" in space:
            return [at(max_batch) for max_batch in space["max_batch"]]
        largest = engine(self.job.engine).most_batch
        if concurrency:
            largest = min(largest, -(-concurrency // replicas))
        if too_large(largest):
            largest = max(1, bisect_left(range(1, largest), True, key=too_large))
        sizes = {largest} if concurrency else {largest, *(n for n in BATCHES if n < largest)}
        if too_slow(largest):
            sizes.add(max(1, bisect_left(range(1, largest), True, key=too_slow)))
        return [at(max_batch) for max_batch in sorted(sizes)]

    def one_replica_table(self, space: Space, concurrency: int | None) -> list[Option]:
        """Each split at its best batch, whichever splits and replicas the user has pinned."""
        cluster = self.job.cluster
        listed = {*splits(self.job, {}, cluster.gpus)[0], *splits(self.job, space, cluster.gpus)[0]}
        return [
            best(self.batches(split, 1, concurrency, space))
            for split in sorted(listed, key=lambda split: (split[0] * split[1], split[1]))
            if replicas_on(cluster, split[0] * split[1])
        ]

    def frontier(self, space: Space) -> list[Option]:
        """The layouts that no other beats in both throughput and time a token, at any batch."""
        free: Space = {key: space[key] for key in ("tp", "pp", "replicas") if key in space}
        options = [option for option in self.options(free)[0] if option.prediction.fits]
        options.sort(key=lambda each: (each.prediction.timing.token_seconds, -each.value))
        kept: list[Option] = []
        for option in options:
            if not kept or option.value > kept[-1].value:
                kept.append(option)
        return kept


def concurrencies(space: Space) -> Sequence[int | None]:
    return space.get("concurrency") or [None]


def ranked(options: Iterable[Option]) -> list[Option]:
    """Those that can be the answer, fastest first; then the nearest misses of a limit or memory."""

    def rank(option: Option) -> tuple[int, float, int]:
        prediction, job = option.prediction, option.job
        if not prediction.fits:
            return 2, prediction.memory_share, option.layout.gpus
        if not option.refusal:
            return 0, -option.value, option.layout.gpus
        limits = {"ttft_ms": job.max_ttft_ms, "tpot_ms": job.max_tpot_ms}
        excess = max(prediction.latencies[key] / most for key, most in limits.items() if most)
        return 1, excess, option.layout.gpus

    return sorted(options, key=rank)


def best(options: Iterable[Option]) -> Option:
    return ranked(options)[0]
