"""How a training search is to be measured, and which layouts that way can measure."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks import builtin
from autotune.frameworks.targets import refusal_of, targets_in
from autotune.jobs.training.plan import Option
from autotune.jobs.training.trials import function_runner, process_runner
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.settings.training import Job, Layout, Trials
from autotune.trials.launcher import Launcher
from autotune.trials.placeholders import names_in
from autotune.tuning.problem import Runner, Settings


@dataclass(frozen=True, kw_only=True)
class Method:
    """The user's function, the user's command, or else the built-in workload."""

    measure: Callable[[dict[str, Any]], Any] | None
    command: Sequence[str] | None
    trials: Trials
    given: Mapping[str, str]  # the trials' settings as the user typed them

    @property
    def is_built_in(self) -> bool:
        return self.measure is None and self.command is None

    @property
    def placeholders(self) -> set[str]:
        return names_in(self.command or ())

    def identity(self) -> dict[str, Any]:
        """What must be the same for a study to resume."""
        name = "built-in" if self.is_built_in else "command" if self.command else "function"
        return {"measured_by": name, "command": self.command, "trial": dict(self.given)}

    def refusal(self, job: Job, layout: Layout) -> str | None:
        """Returns why this layout cannot be measured in this way."""
        if self.is_built_in:
            return builtin.refusal(job, layout)
        reasons = (refusal_of(job, layout, name) for name in sorted(targets_in(self.placeholders)))
        return next(filter(None, reasons), None)

    def stands_in(self, job: Job, layout: Layout) -> str | None:
        return builtin.stands_in(job, layout) if self.is_built_in else None

    def runner(
        self,
        option_of: Callable[[Settings], Option],
        job: Job,
        launcher: Launcher,
        trial_timeout: float | None = None,
    ) -> Runner:
        """Its trials give the seconds of a step."""
        if self.command is None and (self.trials.log_format or self.trials.metric_regex):
            raise InvalidInput(
                "log_format and metric_regex read your own command. Give it after --."
            )
        if self.trials.timed_micro_batches and not self.is_built_in:
            raise InvalidInput("timed_micro_batches is for the built-in workload only.")
        if self.measure is None:
            return process_runner(
                option_of, job.cluster, launcher, self.command, self.trials, trial_timeout
            )
        if not callable(self.measure):
            raise InvalidInput(f"measure must be a function of a config, not {self.measure!r:.60}.")
        if self.command is not None or launcher.remote:
            raise InvalidInput(
                "measure runs in this process, so it takes no command and no launcher."
            )
        return function_runner(option_of, self.measure)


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
        trials=Trials(**stated(Trials, values)),
        given={key: str(values[key]) for key in declared(Trials) if key in values},
    )
