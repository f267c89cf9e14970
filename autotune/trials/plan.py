"""What a launcher tells the rank harness."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from autotune.trials.command import Resources, Workload

RANK_HARNESS = "autotune.workloads.ranks"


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
    store: str | None

    @classmethod
    def of(cls, workload: Workload, resources: Resources, store: str | None = None) -> Self:
        return cls(
            module=workload.module,
            spec=workload.spec,
            ranks=resources.ranks,
            ranks_per_node=resources.local_ranks,
            device=resources.device,
            threads=resources.threads,
            memory_limit_gib=workload.memory_limit_gib,
            store=store,
        )

    def as_json(self) -> dict[str, Any]:
        return asdict(self)
