"""Share a formula's result among the layouts that agree on the settings it reads."""

from collections.abc import Callable
from functools import wraps
from operator import attrgetter
from typing import Any, TypeVar, cast

_Formula = TypeVar("_Formula", bound=Callable[..., Any])
_MOST_RESULTS = 20_000


def reads(*settings: str) -> Callable[[_Formula], _Formula]:
    """For `formula(job, layout, *hashable)`, which may read only these settings of the layout."""
    pick = attrgetter(*settings)

    def decorate(formula: _Formula) -> _Formula:
        results: dict[Any, Any] = {}

        @wraps(formula)
        def shared(job: Any, layout: Any, *rest: Any) -> Any:
            key = (job, pick(layout), rest)
            result = results.get(key)
            if result is None:
                if len(results) >= _MOST_RESULTS:
                    results.clear()
                result = results[key] = formula(job, layout, *rest)
            return result

        return cast(_Formula, shared)

    return decorate
