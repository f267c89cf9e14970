"""Carry the constants of a format-1 profile over into today's.

That release had other formulas, so its values mean nothing here as they stand. What a profile said
is how far a site departed from the values shipped then, and the same departure is applied to the
values shipped now.
"""

from collections.abc import Collection, Mapping
from functools import cache
from typing import NamedTuple

from autotune.costs.constants import DEFAULT, Constants, Prior, Values, priors_from, unfitted
from autotune.specs.inputs.files import package_data


class Released(NamedTuple):
    """The constants of one section of format 1."""

    priors: dict[str, Prior]  # with the values that were shipped
    names: dict[str, str]  # that each has now
    adding: set[str]  # those that add time or memory, where the others scale it


@cache
def released(section: str) -> Released:
    entries = package_data("costs", "format_1.yaml").get(section, {})
    priors = {
        name: {"source": ""} | {k: v for k, v in entry.items() if k not in ("becomes", "adds")}
        for name, entry in entries.items()
    }
    return Released(
        priors_from(priors),
        {name: entry.get("becomes", name) for name, entry in entries.items()},
        {name for name, entry in entries.items() if entry.get("adds")},
    )


def migrated(
    section: str,
    values: Values,
    shipped: Constants,
    priors: Mapping[str, Prior],
    scopes: Mapping[str, Collection[str]],
    kernels: Constants,
) -> Values:
    """`scopes` are those that each of today's constants takes, by name."""
    old_priors, names, adding = released(section)
    before = unfitted(old_priors)
    after = before.updated(values)
    found = {name: given for name, given in values.items() if name not in names}
    for old in filter(names.__contains__, values):
        if after.values[old] == before.values[old]:
            continue
        new = names[old]
        prior, found[new] = priors[new], {}
        for scope in dict.fromkeys((DEFAULT, *after.values[old], *shipped.values[new])):
            given, then, now = (
                after.get(old, scope),
                before.get(old, scope),
                shipped.get(new, scope),
            )
            value = now * (given / then)
            if old in adding:
                # A site factor multiplies a constant of the kernels, which is in the old unit.
                unit = kernels.get(prior.scales[0], scope) if prior.scales else 1
                added = now + (given - then) / unit
                value = added if given > then else max(added, value)  # which stays above zero
            if scope in scopes[new]:
                found[new][scope] = min(value, prior.most_for(scope))
    return found
