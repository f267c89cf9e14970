"""How a training search is to be measured, and which layouts that way can measure."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.errors import InvalidInput
from autotune.exporters import builtin
from autotune.exporters.placeholders import unexportable
from autotune.trials.placeholders import names_in

TRIAL_KEYS = ("steps", "warmup", "timed_micro_batches", "log_format", "metric_regex")


@dataclass(frozen=True, kw_only=True)
class Method:
    """The user's function, the user's command, or else the built-in workload."""

    measure: Callable[[dict[str, Any]], Any] | None
    command: Sequence[str] | None
    tuning: Mapping[str, Any]  # the TRIAL_KEYS that were given

    @property
    def is_built_in(self) -> bool:
        return self.measure is None and self.command is None

    @property
    def placeholders(self) -> set[str]:
        return names_in(self.command or ())

    def identity(self) -> dict[str, Any]:
        """What must be the same for a study to resume."""
        name = "built-in" if self.is_built_in else "command" if self.command else "function"
        return {"measured_by": name, "command": self.command, "trial": dict(self.tuning)}

    def obstacle(self, config: Mapping[str, Any]) -> str | None:
        if self.is_built_in:
            return builtin.unsupported(config)
        return unexportable(config, self.placeholders)

    def stands_in(self, config: Mapping[str, Any]) -> str | None:
        return builtin.stands_in(config) if self.is_built_in else None


def read_method(values: Mapping[str, Any], measure: Any, command: Any) -> Method:
    if isinstance(command, str):
        try:
            command = shlex.split(command)
        except ValueError as error:
            raise InvalidInput(f"command cannot be split into words: {error}.") from None
    if command is not None and not (isinstance(command, Sequence) and command):
        raise InvalidInput("command must be a program and its arguments, as a list or as text.")
    return Method(
        measure=measure,
        command=command and [str(word) for word in command],
        tuning={key: str(values[key]) for key in TRIAL_KEYS if key in values},
    )
