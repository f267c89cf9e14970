"""How one trial ended."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Status(StrEnum):
    OK = "ok"
    SLOW = "slow"  # stopped early because it could not win
    OOM = "oom"
    HUNG = "hung"
    FAILED = "failed"
    REJECTED = "rejected"  # ran, but broke a quality guard or a latency limit
    TRANSIENT = "transient"  # not the settings' fault (a taken port, a lost node): retried once


@dataclass(frozen=True, kw_only=True)
class Outcome:
    status: Status
    # The metric. For a SLOW trial, what it had shown when it was stopped, if anything.
    value: float | None = None
    samples: tuple[float, ...] = ()  # the raw readings behind `value`, such as each step's seconds
    figures: dict[str, Any] = field(default_factory=dict)  # JSON-ready, as peak_memory_gib
    reason: str = ""  # unless OK: the first real error, or why it was stopped
    log: str | None = None  # path of its output
    settings: dict[str, Any] | None = None  # that it ran with, where only the run could tell
