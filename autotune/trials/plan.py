"""What a launcher tells the rank harness."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class RankPlan:
    module: str
    spec: dict[str, Any]
    ranks: int
    ranks_per_node: int
    device: str
    threads: int
    memory_limit_gib: float | None
    # The file in which the ranks of one machine meet, so that nothing listens for them. Without it
    # they meet at MASTER_ADDR and MASTER_PORT.
    store: str | None = None
