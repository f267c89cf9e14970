"""Write numbers to the precision that they deserve."""

import math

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
