"""Compare clusters and sequence lengths by the best predicted layout of each, and choose one."""

import logging
import re
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from math import sqrt
from typing import Any, ClassVar

from autotune.errors import InvalidInput, NothingFits
from autotune.jobs.planning.budget import (
    Config,
    cost_figures,
    price_of,
    tokens_per_second,
    with_costs,
)
from autotune.jobs.planning.plan import BaseOption, BasePlan
from autotune.reports.words import figure
from autotune.specs.hardware.cluster import MAX_GPUS, Cluster
from autotune.specs.hardware.resolve import CLUSTER_KEYS, resolve_cluster
from autotune.specs.inputs.settings import plain
from autotune.specs.inputs.values import integer, several
from autotune.specs.settings.budget import Budget
from autotune.tuning.problem import Candidate, Problem
from autotune.tuning.running import Predictions, RunOptions, store_predicted

_MOST_GPUS_TIMES = 256  # more than this many times the GPUs at hand is no advice

Values = Mapping[str, Any]
Plan = BasePlan[Any, Any, Any]

_ACTIVITY = logging.getLogger("autotune.progress")
COMPARED = ("instance", "gpu", "gpus", "seq_len")
MAX_CELLS = 64
_MOST_NAMED = 3
_LAYOUTS_STORED = 8  # of each cell
_STORED = (
    "tokens_per_second",
    "output_tokens_per_second",
    "peak_memory_gib",
    "train_days",
    "gpu_hours",
    "cost",
    "cost_per_million_tokens",
)
_THOUSANDS = re.compile(r"\d{1,2}(,\d{3})+|.*,0\d\d")


def usual_sizes(cluster: Cluster) -> list[int]:
    """Returns the sizes that split well: powers of two, and three, five or seven times one."""
    node = cluster.gpus_per_node
    small = [2**power for power in range(node.bit_length()) if 2**power < node]
    nodes = sorted({count * 2**power for count in (1, 3, 5, 7) for power in range(15)})
    most = min(MAX_GPUS, cluster.gpus * _MOST_GPUS_TIMES)
    return [size for size in small + [node * count for count in nodes] if size <= most]


def fewest_gpus(sizes: Sequence[int], enough: Callable[[int], bool], above: int = 0) -> int | None:
    """Returns the smallest of these ascending sizes that is enough, where `above` was not.

    It doubles the size until one is, and then halves the gap to the last that was not. So where
    more GPUs can be worse, because they do not divide a model, its answer may not be the least.
    """
    while (first := bisect_right(sizes, above)) < len(sizes):
        doubled = max(first, min(bisect_left(sizes, 2 * above), len(sizes) - 1))
        if enough(above := sizes[doubled]):
            return sizes[bisect_left(sizes, True, first, doubled, key=enough)]
    return None


def cells_of(values: Values) -> list[dict[str, Any]]:
    """Returns one value of each compared setting for every cell, or no cell if none is a list."""
    lists = {key: _listed(key, values[key]) for key in COMPARED if key in values}
    if all(len(each) == 1 for each in lists.values()):
        return []
    cells = list(islice(product(*lists.values()), MAX_CELLS + 1))
    if len(cells) > MAX_CELLS:
        raise InvalidInput(f"At most {MAX_CELLS} clusters and lengths can be compared at once.")
    return [dict(zip(lists, cell, strict=True)) for cell in cells]


def completed(places: Sequence[Values], values: Values, *, sized: bool) -> list[dict[str, Any]]:
    """Adds the GPU and their count where the user left them to an instance or to this machine.

    With `sized`, a count that is left out stays so, and will be the fewest that will do.
    """
    found = []
    for place in places:
        stated = {**({"gpus": 1} if sized else {}), **values, **place}
        cluster = resolve_cluster(stated, allow_apple=True)
        own: dict[str, Any] = {}
        if cluster.detected and cluster.device != "cpu" and not place.keys() & {"gpu", "instance"}:
            own["gpu"] = cluster.gpu.name
        own |= place
        found.append(own if sized or "gpus" in place else own | {"gpus": cluster.gpus})
    return found


def refuse_trials(asked: object) -> None:
    if asked:
        raise InvalidInput(
            "Clusters and lengths are compared by prediction. To measure, name just one of them."
        )


def without_lists_of_one(values: Values) -> dict[str, Any]:
    lists = {key: _listed(key, values[key]) for key in COMPARED if key in values}
    return {**values, **{key: each[0] for key, each in lists.items() if len(each) == 1}}


def _listed(key: str, value: Any) -> list[Any]:
    if key == "seq_len" and isinstance(value, str) and _THOUSANDS.fullmatch(value):
        raise InvalidInput(
            f"seq_len {value} reads as a list. For one length, write {value.replace(',', '')}."
        )
    if not (found := several(value)):
        raise InvalidInput(f"{key} has no values. Give at least one, or leave it out.")
    if key in ("gpus", "seq_len"):
        low = 0 if key == "gpus" else 1  # llama.cpp needs none
        return sorted({integer(key, each, low=low) for each in found})
    return [each for index, each in enumerate(found) if each not in found[:index]]


@dataclass(frozen=True)
class ClusterPlan:
    """One cluster at one sequence length."""

    budget: Budget
    place: Config  # its values of the compared settings
    plan: Plan | None  # None where no layout is valid
    reason: str = ""

    @cached_property
    def option(self) -> BaseOption[Any, Any, Any] | None:
        """The best layout, or else the one that came nearest."""
        return (self.plan.winner() or self.plan.options[0]) if self.plan else None

    @cached_property
    def figures(self) -> Config:
        if (option := self.option) is None:
            return {"fits": False, "reason": self.reason}
        figures = option.figures()
        costs = cost_figures(self.budget, option.config(), figures) if option.can_win else {}
        return figures | costs

    @property
    def status(self) -> str:
        if (option := self.option) is None:
            return "invalid"
        if not option.can_win:
            return "rejected" if option.prediction.fits else "oom"
        late = self.budget.deadline and self.figures["train_days"] > self.budget.deadline
        return "late" if late else "ok"

    @property
    def why(self) -> str:
        if self.status == "late":
            return f"it takes {figure(self.figures['train_days'])} days"
        return (self.option and self.option.refusal) or self.figures.get("reason") or ""

    @property
    def cluster_name(self) -> str:
        if instance := self.place.get("instance"):
            return f"{self.place['gpus']} GPUs of {instance}"
        return f"{self.place['gpus']} x {self.place['gpu']}"


@dataclass(frozen=True)
class Comparison(ABC):
    """The steps that each job implements for a comparison of clusters."""

    speed: ClassVar[str]  # the figure that the objective `speed` maximises
    values: Values
    budget: Budget  # with its objective settled
    notes: Sequence[str] = ()  # the defaults that were taken for all cells

    @abstractmethod
    def plan(self, values: Values) -> Plan:
        """Returns a plan whose winner is the best layout of one cluster."""

    @abstractmethod
    def predictions(self, plan: Plan) -> Predictions:
        """Returns the whole answer for the cluster that was chosen."""

    @abstractmethod
    def sizes(self, cluster: Cluster) -> Sequence[int]:
        """Returns the counts of GPUs to try where those that were given are not enough."""

    def remedy(self, plan: Plan) -> str | None:
        """Names a change of software that would make a cell fit."""
        return None

    def run(self, places: Sequence[Values], options: RunOptions) -> Config:
        """A place without `gpus` gets the fewest that will do."""
        for place in places:  # every mistake in the input is found before the slow part
            price_of(self.budget, self._cluster(place).config())
        cells = [self._sized(place) for place in places]
        cells = list({self._name(cell, cells): cell for cell in cells}.values())
        longest = max((c.place.get("seq_len", 0) for c in cells if c.status == "ok"), default=None)
        if longest is None:
            raise NothingFits(self._why_none(cells))
        able = [c for c in cells if c.status == "ok" and c.place.get("seq_len", 0) == longest]
        able.sort(key=lambda cell: self._rank(cell.figures))
        assert able[0].plan
        own = self.predictions(able[0].plan)
        assert own.config
        config = with_costs(self.budget, own.config)
        config["evidence"] |= {
            "by_cluster": {self._name(c, cells): self._entry(c, cells, able) for c in cells},
            "assumptions": [*config["evidence"]["assumptions"], *self.notes],
            "why_this_cluster": self._why_chosen(able, cells),
        }
        candidates = [each for cell in cells for each in self._candidates(cell, cell in able)]
        problem = self._problem(own.problem, places, candidates)
        return store_predicted(Predictions(problem, candidates, config), options)

    def what_would_do(self, place: Values) -> str | None:
        """Names the fewest GPUs of this kind that fit and keep every limit."""
        cell = self._fewest({key: v for key, v in place.items() if key != "gpus"}, place["gpus"])
        if cell is None:
            return None
        days = cell.figures.get("train_days")
        return cell.cluster_name + (f", in {figure(days)} days" if days else "")

    def _cluster(self, place: Values) -> Cluster:
        return resolve_cluster({"gpus": 1, **self.values, **place}, detect=False, allow_apple=True)

    def _cell(self, place: Values) -> ClusterPlan:
        known = self._cluster(place).config()
        named = {"gpu": known["gpu"], **{key: known.get(key, v) for key, v in place.items()}}
        _ACTIVITY.info("Planning %s x %s", named["gpus"], named["gpu"])
        try:
            return ClusterPlan(self.budget, named, self.plan({**self.values, **place}))
        except InvalidInput as error:
            return ClusterPlan(self.budget, named, None, str(error))

    def _sized(self, place: Values) -> ClusterPlan:
        if "gpus" in place:
            return self._cell(place)
        return self._fewest(place, 0) or self._cell({**place, "gpus": 8})

    def _fewest(self, place: Values, above: int) -> ClusterPlan | None:
        cells: dict[int, ClusterPlan] = {}

        def enough(gpus: int) -> bool:
            cells[gpus] = self._cell({**place, "gpus": gpus})
            return cells[gpus].status == "ok"

        sizes = self.sizes(self._cluster({**place, "gpus": max(above, 8)}))
        gpus = fewest_gpus(sizes, enough, above)
        return cells[gpus] if gpus else None

    @property
    def _metric(self) -> str:
        if self.budget.objective == "speed":
            return self.speed
        return "cost" if self.budget.train_tokens else "cost_per_million_tokens"

    def _rank(self, figures: Values) -> tuple[float, float]:
        speed, cost = -figures[self.speed], figures["cost_per_million_tokens"]
        return (speed, cost) if self.budget.objective == "speed" else (cost, speed)

    def _name(self, cell: ClusterPlan, cells: Iterable[ClusterPlan]) -> str:
        lengths = {each.place.get("seq_len") for each in cells}
        return cell.cluster_name + (f" at {cell.place['seq_len']}" if len(lengths) > 1 else "")

    def _is_level(self, cell: ClusterPlan, chosen: ClusterPlan) -> bool:
        """Whether it is within the model's median error, which is half of a likely range."""
        assert chosen.option
        unlimited = chosen.option.config() | {"request_rate": None}
        speed, slowest, _ = tokens_per_second(unlimited, chosen.figures)
        ratio = cell.figures[self._metric] / chosen.figures[self._metric]
        return bool(max(ratio, 1 / ratio) <= sqrt(speed / slowest))

    def _entry(
        self, cell: ClusterPlan, cells: Sequence[ClusterPlan], able: Sequence[ClusterPlan]
    ) -> Config:
        figures = dict(cell.figures)
        if cell.status in ("ok", "late"):
            kin = (c for c in cells if c.place | {"gpus": 0} == cell.place | {"gpus": 0})
            base = next(c for c in kin if c.status in ("ok", "late"))
            gain = figures[self.speed] / base.figures[self.speed]
            figures["scaling_efficiency"] = gain * base.place["gpus"] / cell.place["gpus"]
        remedy = self.remedy(cell.plan) if cell.plan and cell.status == "oom" else None
        evidence = {
            "basis": "predicted",
            "status": cell.status,
            "why": cell.why + (f"; {remedy} would fit" if remedy else ""),
            "chosen": cell is able[0],
            "level": cell in able[1:] and self._is_level(cell, able[0]),
            "figures": figures,
        }
        if cell.option is None:
            return cell.place | {"evidence": evidence}
        return cell.option.config() | {"evidence": evidence | {"winner": cell.option.chosen()}}

    def _why_chosen(self, able: Sequence[ClusterPlan], cells: Sequence[ClusterPlan]) -> list[str]:
        chosen, sentences = able[0], []
        lengths = sorted({cell.place.get("seq_len", 0) for cell in cells})
        if len(lengths) > 1:
            keeps = " and meets the deadline" if self.budget.deadline else ""
            sentences.append(f"{chosen.place['seq_len']:,} tokens is the longest that fits{keeps}.")
        if len({cell.cluster_name for cell in cells}) > 1:
            cheapest = "cheapest" if self.budget.price else "cheapest in GPU-hours"
            best = "fastest" if self.budget.objective == "speed" else cheapest
            among = " that meets the deadline" if self.budget.deadline else ""
            among += " that holds the rate" if "request_rate" in self.values else ""
            sentences.append(f"{chosen.cluster_name} is the {best}{among}.")
        if level := [cell for cell in able[1:] if self._is_level(cell, chosen)]:
            names = ", ".join(cell.cluster_name for cell in level)
            names = names if len(level) <= _MOST_NAMED else f"the {len(level)} marked ~"
            sentences.append(f"Level with it, within the model's error: {names}.")
            other = max(level, key=lambda cell: cell.figures[self.speed])
            gain = other.figures[self.speed] / chosen.figures[self.speed]
            if gain > 1.2 and "request_rate" not in self.values:
                sentences.append(f"Of those, {other.cluster_name} is {gain:.1f}x as fast.")
        elif able[1:]:
            ratio = able[1].figures[self._metric] / chosen.figures[self._metric]
            behind = (
                f"costs {figure(ratio)}x as much" if ratio > 1 else f"is {1 - ratio:.0%} slower"
            )
            sentences.append(f"The next, {able[1].cluster_name}, {behind}.")
        latest = chosen.figures.get("train_days_range", [0])[-1]
        if self.budget.deadline and latest > self.budget.deadline:
            sentences.append(f"The choice may take {figure(latest)} days, and miss the deadline.")
        return sentences

    def _why_none(self, cells: Sequence[ClusterPlan]) -> str:
        if all(cell.status == "invalid" for cell in cells):
            raise InvalidInput(cells[0].reason)
        statuses = {cell.status for cell in cells}
        lines = ["Nothing is predicted to fit on any of these clusters."]
        if "late" in statuses:
            days = figure(self.budget.deadline or 0)
            lines = [f"No cluster is predicted to finish within {days} days."]
        elif "rejected" in statuses:
            lines = ["No cluster is predicted to keep the limits."]
        lines += [f"  {self._name(cell, cells)}: {cell.why.rstrip('.')}" for cell in cells]
        shortest = min(cell.place.get("seq_len", 0) for cell in cells)
        largest = {
            (cell.place["gpu"], cell.place.get("instance")): cell.place
            for cell in cells
            if cell.place.get("seq_len", 0) == shortest
        }
        if remedies := list(filter(None, map(self.what_would_do, largest.values()))):
            return "\n".join([*lines, "What would do:", *(f"  {each}" for each in remedies)])
        limit = " The global batch limits how many can be used." if "late" in statuses else ""
        most = max(self.sizes(self._cluster(place))[-1] for place in largest.values())
        return "\n".join([*lines, f"No number of these GPUs up to {most:,} would do.{limit}"])

    def _candidates(self, cell: ClusterPlan, is_able: bool) -> list[Candidate]:
        if cell.plan is None or cell.option is None:
            return []
        best = list(islice((o for o in cell.plan.options if o.can_win), _LAYOUTS_STORED))
        unable = "a longer sequence fits too"
        if cell.status == "late":
            unable = f"its cluster misses the deadline: at best {cell.why}"
        found = []
        for option in best or [cell.option]:
            figures = option.figures()
            figures |= cost_figures(self.budget, option.config(), figures)
            found.append(
                Candidate(
                    settings=cell.place | cell.plan.trial_settings(option),
                    value=figures[self._metric],
                    memory_share=option.prediction.memory_share,
                    figures={k: float(f"{v:.5g}") for k, v in figures.items() if k in _STORED},
                    reason="" if best else cell.why,
                    objection=cell.plan.objection(option, cell.option) if is_able else unable,
                )
            )
        return found

    def _problem(
        self, own: Problem, places: Sequence[Values], candidates: Sequence[Candidate]
    ) -> Problem:
        """What differs from one cluster to the next is left out of the study's identity."""
        settings = [each.settings for each in candidates]
        keys = dict.fromkeys(key for each in settings for key in each)
        lists = {key for each in settings for key, value in each.items() if type(value) is list}
        derived = (*CLUSTER_KEYS, "gpu_figures", "seq_len", "precision", "attention")
        given = {key: value for key, value in own.job.items() if key not in derived}
        given |= {key: str(self.values[key]) for key in derived if key in self.values}
        asked = {"clusters": [{key: str(v) for key, v in place.items()} for place in places]}
        return Problem(
            kind=own.kind,
            name=own.name,
            job=given | asked | plain(self.budget),
            metric=self._metric,
            direction="maximize" if self.budget.objective == "speed" else "minimize",
            dimensions={
                k: list(dict.fromkeys(s[k] for s in settings if k in s))
                for k in keys
                if k not in lists
            },
        )
