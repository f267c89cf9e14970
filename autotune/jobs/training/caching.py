"""Share a formula's result among the layouts that agree on the settings it reads."""

from collections.abc import Callable
from functools import wraps
from operator import attrgetter
from typing import Any, TypeVar, cast

from autotune.specs.inputs.settings import declared
from autotune.specs.settings.training import Software

_Formula = TypeVar("_Formula", bound=Callable[..., Any])
_MOST_RESULTS = 20_000
# A search of experts varies these by default, and few formulas read them.
BLOCK_SOFTWARE = ("dispatcher", "ep_overlap", "cuda_graphs", "recompute_modules")
_other_software = attrgetter(*(key for key in declared(Software) if key not in BLOCK_SOFTWARE))

# One prediction asks many formulas about one layout, so its software is looked up only once.
_software_numbers: dict[tuple[Any, ...], int] = {}
_latest: tuple[Any, int] = (None, 0)


def reads(*settings: str) -> Callable[[_Formula], _Formula]:
    """For `formula(job, layout, *hashable)`, which may read only these settings of the layout.

    The software that the layout names counts among them, but for `BLOCK_SOFTWARE`. A default of
    `software_of` does not, so list the settings that it follows from.
    """
    pick = attrgetter(*dict.fromkeys(settings))

    def decorate(formula: _Formula) -> _Formula:
        results: dict[Any, Any] = {}

        @wraps(formula)
        def shared(job: Any, layout: Any, *rest: Any) -> Any:
            seen, software = _latest
            key = (job, software if seen is layout else _number(layout), pick(layout), rest)
            result = results.get(key)
            if result is None:
                if len(results) >= _MOST_RESULTS:
                    results.clear()
                result = results[key] = formula(job, layout, *rest)
            return result

        return cast(_Formula, shared)

    return decorate


def _number(layout: Any) -> int:
    global _latest
    number = _software_numbers.setdefault(_other_software(layout), len(_software_numbers))
    _latest = (layout, number)
    return number
