"""Predict the layouts of a space without those that cannot matter."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from math import inf

from autotune.settings.training import Job, Layout
from autotune.training.option import Option, option_of
from autotune.training.request import Request
from autotune.training.space import Branch, Settings
from autotune.training.strategy import strategy_of

# A layout predicted to need more than this many times the memory is never launched.
SURELY_TOO_BIG = 1.5
# The parts of a step that no way of holding the states shortens.
_OF_A_BLOCK = {"matmuls", "attention", "element-wise"}
_OF_A_BLOCK |= {f"{axis} communication" for axis in ("tp", "cp", "ep")}
_OF_THE_SPLIT = _OF_A_BLOCK | {"output layer", "pipeline bubble", "pp communication"}
_OF_THE_PIPELINE = ("dp", "pp", "virtual_stages", "stage_layers")
_CEILING_SLACK = 1.01  # those parts sum gradients too, whose width depends on the states


class Pruner:
    """It never predicts past a micro-batch that is surely too big, as larger ones need no less.

    With `bounded`, it also passes over layouts that would lose to one that fits even if sharding,
    offload and recomputation cost nothing. It keeps the best of each framework and strategy, or
    with `best_only` the best of all.
    """

    def __init__(self, request: Request, *, bounded: bool, best_only: bool) -> None:
        self._request, self._bounded, self._best_only = request, bounded, best_only
        self._best: dict[Hashable, float] = defaultdict(float)
        # The most that each split of a block reaches at any micro-batch, but for a pipeline's cost.
        self._unpiped: dict[Hashable, float] = {}
        self.unpredicted: Counter[str] = Counter()  # as "oom" or "slower"

    def options(self, job: Job, branch: Branch, objection: str | None) -> Iterator[Option]:
        def option_at(states: Settings, batch: Settings) -> Option:
            return option_of(
                self._request, job, Layout(**branch.grid, **states, **batch), objection
            )

        lightest = min(
            branch.states, key=lambda s: (s["offload"] != "none", s["recompute"] != "none")
        )
        left = [(states, self._rivals(job, branch, states)) for states in branch.states]
        split = (job, *(value for key, value in branch.grid.items() if key not in _OF_THE_PIPELINE))
        most = self._unpiped.get(split, inf) / (1 + _least_bubble(branch))
        if self._bounded and all(most < self._best[rivals] for _, rivals in left):
            self.unpredicted["slower"] += len(branch)
            return
        ceiling = unpiped = 0.0
        for done, batch in enumerate(branch.batches, start=1):
            if not left:
                return
            probe, later = option_at(lightest, batch), len(branch.batches) - done
            reach = inf
            if self._bounded:
                now = _ceiling(probe, _OF_THE_SPLIT), _ceiling(probe, _OF_A_BLOCK)
                reach = _reach(ceiling, now[0])
                if unpiped:
                    self._unpiped[split] = _reach(unpiped, now[1])
                ceiling, unpiped = now
            for states, rivals in list(left):
                if states is not lightest and 0 < ceiling < self._best[rivals]:
                    self.unpredicted["slower"] += 1
                else:
                    option = probe if states is lightest else option_at(states, batch)
                    yield option
                    if option.prediction.fits:
                        self._best[rivals] = max(self._best[rivals], option.merit)
                    elif self._rules_out_the_rest(option, later):
                        left.remove((states, rivals))
                        self.unpredicted["oom"] += later
                        continue
                if reach < self._best[rivals]:
                    left.remove((states, rivals))
                    self.unpredicted["slower"] += later

    def _rivals(self, job: Job, branch: Branch, states: Settings) -> Hashable:
        if self._best_only or not self._bounded:
            return job
        return job, branch.grid["framework"], strategy_of(Layout(**branch.grid, **states))

    def _rules_out_the_rest(self, too_big: Option, later: int) -> bool:
        """A step of one pass holds no earlier gradients, so the last batch may need less."""
        surely = too_big.prediction.memory_share > SURELY_TOO_BIG
        return surely or (self._best_only and later > 1)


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
