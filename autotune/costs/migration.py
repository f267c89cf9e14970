"""Carry the constants of a format-1 profile over into today's.

That release had other formulas, so its values mean nothing here as they stand. What a profile said
is how far a site departed from the values shipped then, and the same departure is applied to the
values shipped now.
"""

from collections.abc import Collection, Mapping
from functools import cache

from autotune.costs.constants import DEFAULT, Constants, Prior, Values, priors_from, unfitted
from autotune.inputs.files import package_data


@cache
def released(section: str) -> tuple[dict[str, Prior], dict[str, str]]:
    """Returns the constants of format 1 as they were shipped, and the name that each has now."""
    entries = package_data("costs", "format_1.yaml").get(section, {})
    priors = {
        name: {key: value for key, value in entry.items() if key != "becomes"} | {"source": ""}
        for name, entry in entries.items()
    }
    return priors_from(priors), {name: e.get("becomes", name) for name, e in entries.items()}


def migrated(
    section: str,
    values: Values,
    shipped: Constants,
    priors: Mapping[str, Prior],
    scopes: Mapping[str, Collection[str]],
) -> Values:
    """`scopes` are those that each of today's constants takes, by name."""
    old_priors, names = released(section)
    before = unfitted(old_priors)
    after = before.updated(values)
    found = {name: given for name, given in values.items() if name not in names}
    for old in filter(names.__contains__, values):
        new = names[old]
        own = dict.fromkeys((DEFAULT, *after.values[old], *shipped.values[new]))
        ratios = {scope: after.get(old, scope) / before.get(old, scope) for scope in own}
        if any(ratio != 1 for ratio in ratios.values()):
            found[new] = {
                scope: min(shipped.get(new, scope) * ratio, priors[new].most_for(scope))
                for scope, ratio in ratios.items()
                if scope in scopes[new]
            }
    return found
