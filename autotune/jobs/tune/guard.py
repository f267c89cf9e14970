"""A quality guard: a setting counts only if its result is as good as the reference setting's."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from autotune.jobs.timing.readings import Reading, as_number
from autotune.trials.context import TrialContext
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Settings, settings_key

Measure = Callable[[Settings, TrialContext], Outcome]


@dataclass(frozen=True, kw_only=True)
class Guard:
    name: str  # of the figure that each run records
    reading: Reading
    tolerance: float | None = None  # None asks for the very same value
    relative: bool = False  # whether the tolerance is a share of the reference
    direction: str | None = None  # where given, a move this way is always allowed
    expected: Any = None  # takes the place of the reference setting's value

    def refusal(self, value: Any, reference: Any) -> str | None:
        number, wanted = as_number(value), as_number(reference)
        if self.tolerance is None:
            if self.reading.whole:
                return None if value == reference else f"its {self.name} changed"
            same = value == reference or (number is not None and number == wanted)
            return None if same else f"{self.name} is {value!r:.60}, not {reference!r:.60}"
        if number is None or wanted is None:
            return f"{self.name} is not a number: {value if number is None else reference!r:.60}"
        allowed = self.tolerance * (abs(wanted) if self.relative else 1)
        better = {"maximize": number > wanted, "minimize": number < wanted}.get(
            self.direction or ""
        )
        if better or round(abs(number - wanted), 12) <= round(allowed, 12):
            return None
        return f"{self.name} is {number:g}, more than {allowed:g} from {wanted:g}"


def guarded(
    measure: Measure, guard: Guard, reference_for: Callable[[Settings], Settings]
) -> Measure:
    """`measure`, with a run that breaks the guard rejected.

    The reference's value is that of its first run. A race starts with that run; a resumed one, or
    one with another worker, makes it once more, uncounted.
    """
    references: dict[str, Outcome] = {}
    lock = threading.Lock()

    def measure_guarded(settings: Settings, context: TrialContext) -> Outcome:
        wanted = guard.expected
        if wanted is None:
            reference = reference_for(settings)
            key = settings_key(reference)
            with lock:
                if key not in references:
                    own = settings == reference
                    folder = context.folder if own else context.folder / "reference"
                    first = measure(reference, replace(context, folder=folder, cutoff=None))
                    if first.status is not Status.TRANSIENT:
                        references[key] = first
                    if own or key not in references:
                        return first
            first = references[key]
            if first.status is not Status.OK:
                reason = f"the guard's reference setting did not run: {first.reason}"
                return Outcome(status=Status.FAILED, reason=reason, log=first.log)
            wanted = first.figures[guard.name]
        outcome = measure(settings, context)
        if outcome.status is not Status.OK:
            return outcome
        if refusal := guard.refusal(outcome.figures[guard.name], wanted):
            if guard.expected is None and settings == reference_for(settings):
                refusal += ", between two runs of the reference setting itself"
            return replace(outcome, status=Status.REJECTED, value=None, reason=refusal)
        return outcome

    return measure_guarded
