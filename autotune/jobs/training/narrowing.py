"""Search only the settings that reach the user's own command.

A trial of `pp=4` through a command with no `{pp}` would measure something else under that name.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from autotune.frameworks.profile import frameworks
from autotune.frameworks.targets import frameworks_under, targets, targets_in
from autotune.jobs.training.plan import Request

# What a command is taken to do about a setting that it is not given.
_UNSET: dict[str, Any] = {
    "tp": 1,
    "tp_mode": "1d",
    "sequence_parallel": False,
    "pp": 1,
    "virtual_stages": 1,
    "cp": 1,
    "ep": 1,
    "zero": 0,
    "offload": "none",
    "recompute": "none",
    "micro_batch": 1,
}
_WORTH_TELLING = ("tp", "pp", "zero", "recompute", "micro_batch")


def narrowed(request: Request, placeholders: Collection[str]) -> Request:
    """Pins whatever the command cannot be told and the user has not pinned."""
    if request.listed:
        return request
    exported = targets_in(placeholders)
    reached = {
        *placeholders,
        *(key for name in exported for key in targets()[name].carries or _UNSET),
    }
    if "accumulation" in reached or "accumulation" in request.pins:
        reached.add("micro_batch")
    pins = {key: [value] for key, value in _UNSET.items() if key not in reached}
    if request.baseline_files and request.baseline:
        # The user's files tell what the command does, and their pins only what it could do.
        known = {
            *_UNSET,
            "activation_offload",
            "tp_overlap",
            "ep_overlap",
        } & request.baseline.keys()
        held = known - reached - {*request.baseline_files["asked"]}
        request = replace(
            request, pins={**request.pins, **{k: [request.baseline[k]] for k in held}}
        )
    if "framework" not in reached:
        pins["framework"] = (
            frameworks_under(exported[-1]) if exported else [_likely_framework(request, reached)]
        )
    if len(named := request.pins.get("framework", [])) == 1:
        # A framework that has only one way to shard needs no placeholder for it.
        runs = frameworks()[named[0]].runs
        pins = {key: pin for key, pin in pins.items() if pin[0] in runs.get(key, pin)}
    told = [f"{k} {pins[k][0]}" for k in _WORTH_TELLING if k in pins and k not in request.pins]
    notes = [
        f"Your command has no placeholder for these, so it is taken to run with {', '.join(told)}. "
        "Pin any that differ."
    ] * bool(told)
    if len(pins.get("framework", ())) == 1 and "framework" not in request.pins:
        notes.append(f"Your command is taken to use {pins['framework'][0]} (--framework).")
    return replace(request, pins=pins | dict(request.pins), notes=(*request.notes, *notes))


def _likely_framework(request: Request, reached: Collection[str]) -> str:
    keys = {*reached, *request.pins}
    if "tp_mode" in keys:
        return "colossalai"
    if request.job.on_cpu:
        return "torch"
    if keys & {"tp", "pp", "cp", "ep"} and not request.job.runs_transformers:
        return "megatron"
    return "deepspeed" if keys & {"zero", "offload", "tp"} else "torch"
