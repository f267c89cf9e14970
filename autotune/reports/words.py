"""The words that the answers of every job use."""

from collections.abc import Mapping
from typing import Any

from autotune.reports.figures import count


def model_and_hardware(config: Mapping[str, Any]) -> str:
    """As in "gpt-4b (4.20B) on 8 x a100-40gb", from a config or an estimate."""
    name = config["model_type"] if isinstance(config["model"], Mapping) else config["model"]
    name = name or f"{config['layers']} layers x {config['hidden']}"
    ranks = "CPU ranks" if config["device"] == "cpu" else f"x {config['gpu']}"
    parameters = config.get("parameters") or config["evidence"]["figures"]["parameters"]
    one_cpu = config["device"] == "cpu" and config.get("engine") == "llamacpp"
    where = "the CPU" if one_cpu else f"{config['gpus']:,} {ranks}"
    return f"{name} ({count(parameters)}) on {where}"


def key_values(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items() if value is not None)


def part_name(part: str) -> str:
    return part.replace("_", " ")


def status_word(status: str) -> str:
    return {"oom": "OOM", "slow": "too slow"}.get(status, status)
