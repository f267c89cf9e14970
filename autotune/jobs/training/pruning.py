"""Predict the layouts of a space without those that cannot matter."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from math import inf

from autotune.jobs.training.option import Option, handicap, option_of
from autotune.jobs.training.request import Request
from autotune.jobs.training.space import FASTEST, Branch, Settings
from autotune.jobs.training.strategy import strategy_of
from autotune.specs.inputs.settings import declared
from autotune.specs.settings.training import Job, Layout, Software

# A layout predicted to need more than this many times the memory is never launched.
SURELY_TOO_BIG = 1.5
# The parts of a step that no way of holding the states shortens.
_OF_A_BLOCK = {"matmuls", "attention", "element-wise"}
_OF_A_BLOCK |= {f"{axis} communication" for axis in ("tp", "cp", "ep")}
_OF_THE_SPLIT = _OF_A_BLOCK | {"output layer", "pipeline bubble", "pp communication"}
_OF_THE_PIPELINE = ("dp", "pp", "virtual_stages", "stage_layers")
_CEILING_SLACK = 1.01  # those parts sum gradients too, whose width depends on the states


@dataclass
class _Line:
    """One way to hold a branch's states, as it is followed from one micro-batch to the next."""

    states: Settings
    rivals: Hashable  # names the layouts of which only the best matters
    handicap: float
    speed: float = 0.0  # at the last micro-batch that was predicted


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
        self._any_fits = False
        # The software of which the user listed values, to see the best layout with each.
        listed = request.space | dict(request.pins)
        self._compared = [
            key for key in declared(Software) if FASTEST not in listed.get(key, [FASTEST])
        ]
        self.unpredicted: Counter[str] = Counter()  # as "oom" or "slower"

    def options(self, job: Job, branch: Branch, objection: str | None) -> Iterator[Option]:
        def predicted(line: _Line, batch: Settings) -> Option:
            layout = Layout(**branch.grid, **line.states, **batch)
            return option_of(self._request, job, layout, objection)

        lines = [self._line(job, branch, states) for states in sorted(branch.states, key=_burden)]
        lightest = lines[0]
        split = (job, *(value for key, value in branch.grid.items() if key not in _OF_THE_PIPELINE))
        reach = self._unpiped.get(split, inf) / (1 + _least_bubble(branch))
        ceiling = unpiped = 0.0
        for done, batch in enumerate(branch.batches):
            later = len(branch.batches) - done - 1
            for line in [line for line in lines if self._loses(line, reach)]:
                lines.remove(line)
                self.unpredicted["slower"] += later + 1
            if not lines:
                return
            probe = predicted(lightest, batch)
            now = _ceiling(probe, _OF_THE_SPLIT), _ceiling(probe, _OF_A_BLOCK)
            if unpiped:
                self._unpiped[split] = _reach(unpiped, now[1])
            reach, (ceiling, unpiped) = _reach(ceiling, now[0]), now
            # What recomputation and offload can at most leave of a sharding's speed.
            unburdened: dict[Hashable, float] = {}
            too_big: set[Hashable] = set()  # whatever is recomputed
            for line in list(lines):
                sharding = line.states["zero"], line.states["dp_shard"]
                if (held := (sharding, line.states["offload"])) in too_big:
                    lines.remove(line)
                    self.unpredicted["oom"] += later + 1
                    continue
                if line is not lightest and self._loses(line, unburdened.get(sharding, ceiling)):
                    self.unpredicted["slower"] += 1
                    continue
                option = probe if line is lightest else predicted(line, batch)
                yield option
                if not any(_burden(line.states)):
                    unburdened[sharding] = option.value * (1 - 1e-9)
                # Until something fits, the layout that comes nearest has to be found.
                if self._bounded and self._any_fits and _states_share(option) > SURELY_TOO_BIG:
                    too_big.add(held)
                if ending := self._record(line, option, later):
                    lines.remove(line)
                    self.unpredicted[ending] += later

    def _line(self, job: Job, branch: Branch, states: Settings) -> _Line:
        name = branch.grid["framework"]
        rivals: Hashable = job
        if self._bounded and not self._best_only:
            software = tuple(branch.grid.get(key) for key in self._compared)
            rivals = job, name, software, strategy_of(Layout(**branch.grid, **states))
        return _Line(states, rivals, handicap(name, states["offload"]))

    def _loses(self, line: _Line, speed: float) -> bool:
        return self._bounded and speed / line.handicap < self._best[line.rivals]

    def _record(self, line: _Line, option: Option, later: int) -> str | None:
        """Returns why the line's larger micro-batches need no prediction, if they need none."""
        prediction, before, line.speed = option.prediction, line.speed, option.value
        if prediction.fits:
            self._any_fits = True
            self._best[line.rivals] = max(self._best[line.rivals], option.merit)
        # A step of one pass holds no earlier gradients, so the last batch may need a little less.
        elif prediction.memory_share > SURELY_TOO_BIG or (self._best_only and later > 1):
            return "oom"
        # With fewer of its layers recomputed, it would have less of that time.
        spared = 1 - prediction.time.get("recompute", 0.0) / prediction.step_seconds
        return "slower" if self._loses(line, _reach(before, line.speed) / spared) else None


def _burden(states: Settings) -> tuple[bool, bool]:
    return states["offload"] != "none", states["recompute"] != "none"


def _states_share(option: Option) -> float:
    """Returns the share of a GPU that the weights and the optimizer's state take."""
    memory = option.prediction.memory
    return (memory["weights"] + memory["optimizer"]) / option.job.cluster.gpu.memory_gib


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
