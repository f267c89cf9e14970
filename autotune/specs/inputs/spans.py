"""Read `1-8` or `1..8` in a list of values."""

import re
from typing import Any

_END = r"(-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?)"
_SPAN = re.compile(rf"{_END}\s*(?:-|\.\.)\s*{_END}")


def span(given: Any) -> list[str] | None:
    """The two ends, the lower first. None for anything but a span."""
    match = _SPAN.fullmatch(given.strip()) if isinstance(given, str) else None
    return sorted(match.groups(), key=float) if match else None
