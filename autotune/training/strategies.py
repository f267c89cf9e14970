"""Name layouts by their strategy, and compare the strategies batch by batch."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

from autotune.inputs.settings import declared
from autotune.settings.training import Job, Layout
from autotune.training.plan import Option, Plan
from autotune.training.space import layouts

_OFFLOADS = declared(Layout)["offload"].choices
_FAMILIES = ("data", "offload", "chunks", *declared(Layout)["tp_mode"].choices)
_GRID_SIZES = (4, 8)  # the tensor grids that get a row even where they are invalid
_CELL_FIGURES = ("samples_per_second", "tflops_per_gpu", "peak_memory_gib", "tight")


@dataclass(frozen=True)
class Strategy:
    family: str  # strategies of one family differ only in degree
    degree: int
    name: str
    pins: dict[str, Any] = field(compare=False)  # one way to ask for it

    @property
    def place_in_table(self) -> tuple[int, int, str]:
        known = self.family in _FAMILIES
        return (_FAMILIES.index(self.family) if known else len(_FAMILIES), self.degree, self.name)


_PATRICKSTAR = Strategy("chunks", 0, "PatrickStar", {"framework": "patrickstar"})


def strategy_of(layout: Layout) -> Strategy:
    if layout.framework == "patrickstar":
        return _PATRICKSTAR
    ways = (layout.tp, layout.pp, layout.cp, layout.ep)
    return _strategy(layout.tp_mode, ways, layout.zero, layout.offload)


@cache
def _strategy(tp_mode: str, ways: tuple[int, ...], zero: int, offload: str) -> Strategy:
    splits = dict(zip(("tp", "pp", "cp", "ep"), ways, strict=True))
    if tp_mode != "1d":
        return _tensor_strategy(tp_mode, splits["tp"])
    if offload != "none":
        return Strategy(
            "offload", _OFFLOADS.index(offload), f"{offload} offload", {"offload": offload}
        )
    used = [key for key, count in splits.items() if count > 1]
    if not used:
        name = f"ZeRO-{zero}" if zero else "data parallel"
        return Strategy("data", zero, name, splits | {"zero": zero})
    if used == ["tp"]:
        return _tensor_strategy("1d", splits["tp"])
    names = {"tp": "tensor", "pp": "pipeline", "cp": "context", "ep": "expert"}
    name = " + ".join(names[key] for key in used)
    return Strategy(name, len(used), name, splits)


def _tensor_strategy(mode: str, tp: int) -> Strategy:
    return Strategy(mode, tp, f"{mode} tensor, tp {tp}", {"tp_mode": mode, "tp": tp})


def comparison(plan: Plan) -> list[dict[str, Any]]:
    """A row for each strategy, with its best predicted layout at each global batch."""
    best: dict[tuple[Strategy, int], Option] = {}
    for option in sorted(plan.options, key=lambda option: not option.can_win):
        best.setdefault((strategy_of(option.layout), option.job.global_batch), option)
    strategies = {strategy for strategy, _ in best} | _grids_to_account_for(plan)
    return [
        {
            "strategy": strategy.name,
            "cells": {
                str(job.global_batch): _cell(plan, found)
                if (found := best.get((strategy, job.global_batch)))
                else {"status": "invalid", "reason": _why_invalid(plan, job, strategy)}
                for job in plan.request.jobs
            },
        }
        for strategy in sorted(strategies, key=lambda strategy: strategy.place_in_table)
    ]


def _grids_to_account_for(plan: Plan) -> set[Strategy]:
    request = plan.request
    allowed = request.space | dict(request.pins)
    if request.listed or not any(option.layout.tp_mode != "1d" for option in plan.options):
        return set()
    return {
        _tensor_strategy(mode, tp)
        for mode in allowed["tp_mode"]
        for tp in _GRID_SIZES
        if mode != "1d" and tp in allowed["tp"] and request.job.cluster.gpus % tp == 0
    }


def _cell(plan: Plan, option: Option) -> dict[str, Any]:
    settings = plan.settings(option)
    if not option.prediction.fits:
        return {"status": "oom", "reason": option.prediction.reason, "settings": settings}
    figures = option.figures()
    return {
        "status": "ok",
        "settings": settings,
        "figures": {key: figures[key] for key in _CELL_FIGURES},
        "objection": option.refusal,
    }


def _why_invalid(plan: Plan, job: Job, strategy: Strategy) -> str:
    request = plan.request
    if request.listed:
        return "it is not among the listed layouts"
    pins = dict(request.pins) | strategy.pins
    if pins.get("tp_mode", "1d") not in ("1d", ["1d"]):
        pins["framework"] = "colossalai"  # the others' refusal would only be that they lack it
    _, reasons = layouts(job, request.space, pins)
    return reasons.most_common(1)[0][0] if reasons else "the pins rule it out"
