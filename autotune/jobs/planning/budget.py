"""Turn a speed into days, GPU-hours and money."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.hardware.catalogue import find_gpu
from autotune.specs.inputs.settings import plain, stated
from autotune.specs.inputs.values import fold
from autotune.specs.settings.budget import ANY_GPU, Budget

Config = dict[str, Any]


def read_budget(values: Mapping[str, Any]) -> Budget:
    budget = Budget(**stated(Budget, values))
    if budget.deadline and not budget.train_tokens:
        raise InvalidInput("A deadline needs the length of the run, as in --train-tokens 1T.")
    return budget


def price_of(budget: Budget, config: Mapping[str, Any]) -> float:
    """Returns the price of one GPU-hour. Without prices it is 1, so cost is in GPU-hours."""
    if not budget.price:
        return 1.0
    by_name = {_catalogue_name(name): price for name, price in budget.price.items()}
    for name in (config.get("instance"), config["gpu"], ANY_GPU):
        if name is not None and fold(name) in by_name:
            return by_name[fold(name)]
    raise InvalidInput(f"price has none for {config['gpu']}. Add it, as in {config['gpu']}=2.5.")


def _catalogue_name(name: str) -> str:
    with suppress(InvalidInput):
        return fold(name and find_gpu(name).gpu.name)
    return fold(name)


def tokens_per_second(config: Mapping[str, Any], figures: Mapping[str, Any]) -> list[float]:
    """Returns the tokens that are trained or generated, and then the low and the high estimate."""
    if "step_seconds" in figures:
        tokens, seconds = figures["tokens_per_second"], figures["step_seconds"]
        fast, slow = figures.get("step_seconds_range") or (seconds, seconds)
        return [tokens, tokens * seconds / slow, tokens * seconds / fast]
    capacity = figures["output_tokens_per_second"]
    rates = [capacity, *(figures.get("output_tokens_per_second_range") or (capacity, capacity))]
    # A fleet is paid for whole, but generates only what its traffic asks for.
    asked = (config.get("request_rate") or float("inf")) * config["output_tokens"]
    return [min(rate, asked) for rate in rates]


def cost_figures(budget: Budget, config: Mapping[str, Any], figures: Mapping[str, Any]) -> Config:
    """Each figure comes with its range, where the speed has one."""
    price, gpus = price_of(budget, config), config["gpus"]
    seconds_a_token = [1 / rate for rate in tokens_per_second(config, figures)]
    scales = {"cost_per_million_tokens": 1e6 * gpus * price / 3600}
    if tokens := budget.train_tokens:
        hours = tokens * gpus / 3600
        scales |= {"train_days": tokens / 86400, "gpu_hours": hours, "cost": hours * price}
    found: Config = {"cost_per_hour": gpus * price}
    for name, scale in scales.items():
        found[name], high, low = (scale * seconds for seconds in seconds_a_token)
        if low < high:
            found[f"{name}_range"] = [low, high]
    return found


def with_costs(budget: Budget, config: Config) -> Config:
    """Returns an answer with its days and cost, if the user asked about either."""
    if budget == Budget():
        return config
    evidence = config["evidence"]
    figures = {**evidence["figures"], **cost_figures(budget, config, evidence["figures"])}
    return config | {"evidence": evidence | {"figures": figures, "budget": plain(budget)}}
