"""Stop a trial as soon as its own readings show that it cannot win."""

import optuna
from optuna.pruners import BasePruner
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial

_READINGS_TO_BE_SURE = 3
# Two readings are enough when even the better is this many times worse than the cut-off.
_HOPELESS = 1.5


class CannotWinPruner(BasePruner):
    """Prunes a trial whose best reading is still worse than the cut-off that it started with.

    Noise mostly slows a step down, so a trial's best reading is a generous guess at its result.
    """

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        cutoff = trial.user_attrs.get("cutoff")
        readings = list(trial.intermediate_values.values())
        if cutoff is None or len(readings) < 2 or min(cutoff, *readings) <= 0:
            return False
        if study.direction == StudyDirection.MAXIMIZE:
            shortfall = cutoff / max(readings)
        else:
            shortfall = min(readings) / cutoff
        return shortfall > (1 if len(readings) >= _READINGS_TO_BE_SURE else _HOPELESS)
