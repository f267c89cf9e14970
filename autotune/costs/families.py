"""Which of the kernels' constants a GPU takes, and the rates that its data sheet gives."""

from collections.abc import Sequence

from autotune.costs.constants import DEFAULT, GENERATIONS, Constants
from autotune.specs.hardware.catalogue import catalogue
from autotune.specs.hardware.cluster import NETWORKS, Gpu
from autotune.specs.operations import FORMATS

ENGINES = ("vllm", "sglang", "trtllm")  # whose kernels were timed

# A family that lacks a value takes that of the family whose kernels it runs.
_FOLLOWS = {
    "ampere-graphics": "ampere",
    "blackwell-graphics": "ada",
    "cdna2": "cdna3",
    "cdna4": "cdna3",
}
FAMILIES = tuple(dict.fromkeys((*GENERATIONS, *_FOLLOWS)))
_UNTHROTTLED_SHARE = 0.93  # of the rated peak
# The best matmul over the peak, where none was published: that of the family's other GPUs.
_USUAL_BEST_SHARE = {
    "volta": 0.76,
    "turing": 0.66,
    "ampere": 0.83,
    "ampere-graphics": 0.8,
    "blackwell": 0.75,
    "blackwell-graphics": 0.83,
    "cdna2": 0.7,
    "cdna3": 0.55,
    "cdna4": 0.62,
    "cpu": 1.0,
}
_OTHER_BEST_SHARE = 0.75
# Without tensor cores: 19.5 of an A100's 312 TFLOP/s, 67 of an H100's 989, 15.7 of a V100's 125.
_PLAIN_CORE_SHARE = {"ampere": 1 / 16, "hopper": 1 / 15, "blackwell": 1 / 30, "cpu": 1.0}
_OTHER_PLAIN_CORE_SHARE = 1 / 8
_GRAPHICS_PLAIN_CORE_SHARE = 1 / 4


def family_of(gpu: Gpu) -> str:
    family = f"{gpu.generation}-graphics"
    return family if gpu.graphics_chip and family in FAMILIES else gpu.generation


def scopes_of(gpu: Gpu, engine: str = "") -> list[str]:
    """Returns the scopes in which a constant's value is looked for, the nearest first."""
    family = family_of(gpu)
    places = [gpu.name, *["unthrottled"] * _is_unthrottled(gpu), family]
    places += [_FOLLOWS[family]] if family in _FOLLOWS else []
    return [
        scope
        for place in (*places, DEFAULT)
        for scope in ((f"{place}/{engine}", place) if engine else (place,))
    ]


def network_scopes(gpu: Gpu, network: str | None) -> list[str]:
    return [gpu.name, network or "infiniband", DEFAULT]


def known_scopes() -> dict[str, list[str]]:
    """Returns the scopes that a profile may name, by `Prior.by`."""
    places = [*FAMILIES, "unthrottled", *catalogue()]
    by_engine = [f"{place}/{engine}" for place in places for engine in ENGINES]
    return {"": places, "engine": places + by_engine, "network": [*NETWORKS, "cpu", *catalogue()]}


def nearest_value(constants: Constants, name: str, scopes: Sequence[str]) -> float:
    values = constants.values[name]
    return next(values[scope] for scope in scopes if scope in values)


def peak_flops(gpu: Gpu, precision: str) -> float:
    """Returns the data sheet's rate for the arithmetic that this GPU runs the format in."""
    arithmetic = arithmetic_of(gpu, precision)
    if arithmetic == "fp32":
        family = family_of(gpu)
        graphics = family == "ada" or family.endswith("-graphics")
        other = _GRAPHICS_PLAIN_CORE_SHARE if graphics else _OTHER_PLAIN_CORE_SHARE
        return gpu.tflops * 1e12 * _PLAIN_CORE_SHARE.get(family, other)
    rates = {"fp8": gpu.fp8_tflops, "int8": 2 * gpu.tflops, "fp4": gpu.fp4_tflops}
    return (rates.get(arithmetic) or gpu.tflops) * 1e12


def arithmetic_of(gpu: Gpu, precision: str) -> str:
    """A GPU that lacks a format's arithmetic unpacks the weights and multiplies in 16 bits."""
    arithmetic = FORMATS[precision].arithmetic
    has = {
        "fp8": gpu.fp4_tflops if precision.startswith("mx") else gpu.fp8_tflops,
        "int8": "int8" in gpu.capabilities.runs,
        "fp4": gpu.fp4_tflops,
    }
    return arithmetic if has.get(arithmetic, True) else "16-bit"


def best_flops(gpu: Gpu, precision: str) -> float:
    """Returns the rate of which the efficiencies of arithmetic are shares."""
    peak = peak_flops(gpu, precision)
    if precision == "fp32":  # plain cores do not meet the power limit
        return peak
    share = gpu.best_matmul_share or _USUAL_BEST_SHARE.get(family_of(gpu), _OTHER_BEST_SHARE)
    return peak * share


def _is_unthrottled(gpu: Gpu) -> bool:
    return (gpu.best_matmul_share or 0) >= _UNTHROTTLED_SHARE
