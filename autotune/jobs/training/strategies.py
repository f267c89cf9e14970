"""Compare the strategies batch by batch."""

from typing import Any

from autotune.jobs.training.layout import Strategy, strategy_of, tensor_strategy
from autotune.jobs.training.plan import Option, Plan
from autotune.jobs.training.space import layouts, nearest_refusal
from autotune.specs.settings.training import Job

_GRID_SIZES = (4, 8)  # the tensor grids that get a row even where they are invalid
_CELL_FIGURES = ("samples_per_second", "tflops_per_gpu", "peak_memory_gib", "tight")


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
        tensor_strategy(mode, tp)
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
    if layouts(job, request.space, pins)[0]:
        return "the pins rule it out"
    return nearest_refusal(job, request.space, pins)
