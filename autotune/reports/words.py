"""The words that the answers of every job use, and numbers to the precision that they deserve."""

import math
from collections.abc import Mapping
from typing import Any

_UNNAMED = "metric"  # the name of one that the user reads from a program's output


def figure(value: float) -> str:
    """Three significant digits, or all the whole ones, and never an exponent for a usual size."""
    if value and not 1e-4 <= abs(value) < 1e18:
        return f"{value:.2e}"
    if value == 0 or abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.{2 - math.floor(math.log10(abs(float(f'{value:.3g}'))))}f}"


def count(value: float) -> str:
    """As in 4.20B or 51.3k."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e4, "k")):
        if value >= size * 0.9995:
            return figure(value / (1e3 if suffix == "k" else size)) + suffix
    return figure(value)


def unit_of(metric: str) -> str:
    """As in samples/s for samples_per_second."""
    if metric == _UNNAMED:
        return "score"
    return metric.replace("_per_second", "/s").replace("_", " ")


def with_unit(number: str, metric: str) -> str:
    return number if metric == _UNNAMED else f"{number} {unit_of(metric)}"


def model_and_hardware(config: Mapping[str, Any]) -> str:
    """As in "gpt-4b (4.20B) on 8 x a100-40gb", from a config or an estimate."""
    name = config["model_type"] if isinstance(config["model"], Mapping) else config["model"]
    name = name or f"{config['layers']} layers x {config['hidden']}"
    ranks = f"x {config['gpu']}"
    if config["device"] == "cpu":
        ranks = "CPU rank" if config["gpus"] == 1 else "CPU ranks"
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
