"""Name a serving layout."""

from collections.abc import Mapping
from typing import Any

from autotune.jobs.serving.layout import knobs_in
from autotune.trials.placeholders import as_text

# llama.cpp's users know its placements by these flags.
_PLACEMENT = {
    "gpu_layers": "-ngl",
    "cpu_moe_layers": "-ncmoe",
    "max_batched_tokens": "-ub",
    "threads": "-t",
}


def describe(settings: Mapping[str, Any]) -> str:
    """Such as "2 replicas of tp 4 x pp 2", or "tp 8 (ep 8, attention_dp 8)"."""

    def used(*keys: str) -> list[str]:
        return [f"{key} {settings[key]}" for key in keys if settings.get(key, 1) > 1]

    split, replicas = " x ".join(used("tp", "pp")), settings.get("replicas", 1)
    if within := used("ep", "attention_dp"):
        split += f" ({', '.join(within)})"
    flags = [f"{flag} {n}" for key, flag in _PLACEMENT.items() if (n := settings.get(key))]
    if settings.get("gpu_layers") == 0:
        split = " ".join(["-ngl 0", *flags])
    elif settings.get("gpu_layers") or settings.get("cpu_moe_layers"):
        split = ", ".join(filter(None, [split, " ".join(flags)]))
    if replicas == 1:
        return split or "one GPU"
    return f"{replicas:,} replicas of {split}" if split else f"{replicas:,} unsplit replicas"


def describe_with_batch(settings: Mapping[str, Any]) -> str:
    text = f"{describe(settings)}, max batch {settings['max_batch']:,}"
    full = settings["max_batch"] * (settings["replicas"] if settings.get("request_rate") else 1)
    if settings["concurrency"] != full:
        text += f", {settings['concurrency']:,} in flight"
    return ", ".join(filter(None, [text, describe_knobs(settings)]))


def describe_knobs(settings: Mapping[str, Any]) -> str:
    pairs = knobs_in(settings)
    return ", ".join(f"{name} {'unset' if each is None else as_text(each)}" for name, each in pairs)
