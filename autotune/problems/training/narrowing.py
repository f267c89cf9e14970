"""Search only the settings that reach the user's own command.

A trial of `pp=4` through a command with no `{pp}` would measure something else under that name.
"""

from collections.abc import Collection
from dataclasses import replace

from autotune.problems.training.request import Request

# What a command is taken to do about a setting that it is not given.
_UNSET = {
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
_SHARDING = ("zero", "offload")
_UNPORTED = ("deepspeed", "torch")
# For each exported placeholder: the frameworks that read it, and the settings that it carries.
_EXPORTS = {
    "deepspeed_config": (("deepspeed",), (*_SHARDING, "micro_batch")),
    "accelerate_config": (_UNPORTED, _SHARDING),
    "training_args": (_UNPORTED, (*_SHARDING, "micro_batch", "recompute")),
    "training_args_file": (_UNPORTED, (*_SHARDING, "micro_batch", "recompute")),
    "torchtitan_recipe": (("torch",), tuple(_UNSET)),
    "torch_config": (("torch",), tuple(_UNSET)),
    "megatron_args": (("megatron",), tuple(_UNSET)),
    "megatron_deepspeed_args": (("megatron-deepspeed",), tuple(_UNSET)),
    "colossalai_config": (("colossalai",), tuple(_UNSET)),
    "patrickstar_config": (("patrickstar",), tuple(_UNSET)),
}


def narrowed(request: Request, placeholders: Collection[str]) -> Request:
    """Pins whatever the command cannot be told and the user has not pinned."""
    if request.listed:
        return request
    exports = [_EXPORTS[name] for name in _EXPORTS if name in placeholders]
    reached = {*placeholders, *(key for _, carried in exports for key in carried)}
    if "accumulation" in reached or "accumulation" in request.pins:
        reached.add("micro_batch")
    pins = {key: [value] for key, value in _UNSET.items() if key not in reached}
    if "framework" not in reached:
        pins["framework"] = (
            list(exports[-1][0]) if exports else [_likely_framework(request, reached)]
        )
    if request.pins.get("framework") == ["patrickstar"]:  # which has only one way to shard
        pins = {key: value for key, value in pins.items() if key not in _SHARDING}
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
