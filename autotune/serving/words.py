"""Name a serving layout."""

from collections.abc import Mapping
from typing import Any


def describe(settings: Mapping[str, Any]) -> str:
    """Such as "2 replicas of tp 4 x pp 2"."""
    parts = [f"{key} {settings[key]}" for key in ("tp", "pp") if settings[key] > 1]
    split, replicas = " x ".join(parts), settings.get("replicas", 1)
    if replicas == 1:
        return split or "one GPU"
    return f"{replicas:,} replicas of {split}" if split else f"{replicas:,} unsplit replicas"


def describe_with_batch(settings: Mapping[str, Any]) -> str:
    text = f"{describe(settings)}, max batch {settings['max_batch']:,}"
    if settings["concurrency"] != settings["max_batch"]:
        text += f", {settings['concurrency']:,} in flight"
    return text
