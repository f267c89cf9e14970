"""Profile files: fitted constants, in a section each for training, serving and kernels."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import yaml

from autotune.costs.constants import (
    DEFAULT,
    GENERATIONS,
    Constants,
    Prior,
    Values,
    priors_from,
    unfitted,
)
from autotune.costs.families import known_scopes
from autotune.costs.migration import migrated, released
from autotune.errors import InvalidInput
from autotune.specs.inputs.files import (
    AnyPath,
    check_output,
    package_data,
    read_yaml,
    write_outputs,
)
from autotune.specs.inputs.values import choice, integer, number, reject_unknown

FORMAT = 2
SECTIONS = ("training", "serving", "kernels")
_HEADER = "# Written by `autotune calibrate`. Pass this file with --profile.\n"

Software = Mapping[str, Mapping[str, Any]]
# The constants, what they were fitted on, and any settings that were inferred for each framework.
Section = tuple[Values, frozenset[str]] | tuple[Values, frozenset[str], Software]


def section_from(data: Mapping[str, Any]) -> Section:
    return data.get("constants") or {}, frozenset(data.get("fitted_on") or ())


@cache
def site_factors() -> dict[str, Prior]:
    return priors_from(package_data("costs", "site.yaml"))


def profile_config(path: AnyPath | None) -> dict[str, str]:
    """What a config says of the profile that it was predicted with."""
    return {"profile": os.path.abspath(os.path.expanduser(path))} if path else {}


@dataclass(frozen=True, eq=False)
class ConstantSet:
    """A job's constants: their priors and the shipped fit, which lie in the job's folder."""

    section: str
    scopes: Callable[[], Mapping[str, Collection[str]]]  # by `Prior.by`, beside the GPUs'

    @cached_property
    def priors(self) -> dict[str, Prior]:
        own = priors_from(package_data(self._folder, "constants.yaml"))
        return own if self is KERNELS else own | site_factors()

    @property
    def _folder(self) -> str:
        return "costs" if self is KERNELS else f"jobs/{self.section}"

    @cached_property
    def shipped(self) -> Constants:
        fitted = package_data(self._folder, "fitted.yaml")[self.section]
        return unfitted(self.priors).updated(*section_from(fitted))

    def load(self, profile: AnyPath | None = None) -> Constants:
        """Returns the shipped constants, with those of the user's profile in their place."""
        if not profile:
            return self.shipped
        content = _read(profile)
        try:
            section = self._parsed(content.get(self.section) or {}, content["format"])
        except InvalidInput as error:
            raise InvalidInput(f"{profile}: {error}") from None
        constants = self.shipped.updated(*section)
        return constants if self is KERNELS else replace(constants, kernels=KERNELS.load(profile))

    def values(self, constants: Constants, **scopes: str) -> dict[str, float]:
        """Returns each constant in its own scope, which `scopes` give by `Prior.by`."""
        scopes.setdefault("kernels", scopes["software"])
        return {
            name: constants.get(name, scopes[prior.by or "generation"])
            for name, prior in self.priors.items()
        }

    def _parsed(self, section: Any, file_format: int) -> Section:
        if not isinstance(section, dict):
            raise InvalidInput(f"{self.section} must hold `constants` and `fitted_on`.")
        reject_unknown(section, ("constants", "fitted_on", "software", "format"), "key")
        constants, fitted_on = section.get("constants") or {}, section.get("fitted_on") or []
        if not isinstance(constants, dict) or not isinstance(fitted_on, list):
            raise InvalidInput("`constants` must map names to values, and `fitted_on` be a list.")
        software = section.get("software") or {}
        if not isinstance(software, dict) or not all(
            isinstance(v, dict) for v in software.values()
        ):
            raise InvalidInput("`software` must map each framework to its settings.")
        is_old = integer("format", section.get("format", file_format), high=FORMAT) == 1
        priors = self.priors | released(self.section).priors if is_old else self.priors
        reject_unknown(constants, priors, "constant")
        values = {
            name: _checked(name, given, priors[name], self._scopes_of(priors[name]))
            for name, given in constants.items()
        }
        if is_old:
            scopes = {name: self._scopes_of(prior) for name, prior in self.priors.items()}
            values = migrated(
                self.section, values, self.shipped, self.priors, scopes, KERNELS.shipped
            )
        return values, frozenset(map(str, fitted_on)), software

    def _scopes_of(self, prior: Prior) -> list[str]:
        known = self._known_scopes
        return [DEFAULT, *known.get(prior.by or "", GENERATIONS), *prior.values]

    @cached_property
    def _known_scopes(self) -> Mapping[str, Collection[str]]:
        scopes = self.scopes()
        return {"kernels": scopes.get("software", ()), **scopes}


KERNELS = ConstantSet("kernels", known_scopes)


def check_writable(path: AnyPath) -> None:
    """Refuses to replace a file that is not a profile, was edited, or is used by a stored study."""
    if Path(path).expanduser().exists():
        _read(path)
        check_output(path)


def write_sections(path: AnyPath, sections: Mapping[str, Section]) -> Path:
    """A profile that is already there keeps its other sections."""
    there = Path(path).expanduser().exists()
    content: dict[str, Any] = _read(path) if there else {"format": FORMAT}
    if content["format"] < FORMAT:  # a section that stays is still read in its own format
        for kept in filter(lambda each: isinstance(each, dict), content.values()):
            kept["format"] = content["format"]
        content["format"] = FORMAT
    for name, (values, fitted_on, *software) in sections.items():
        constants = {
            key: {scope: float(f"{value:.4g}") for scope, value in scopes.items()}
            for key, scopes in values.items()
        }
        content[name] = {"fitted_on": sorted(fitted_on), "constants": constants}
        if software and software[0]:
            content[name]["software"] = {key: dict(each) for key, each in software[0].items()}
    text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None, width=100)
    return write_outputs({path: _HEADER + text})[0]


def _read(path: AnyPath) -> dict[str, Any]:
    content = read_yaml(path)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise InvalidInput(f"{path} is not a profile. `autotune calibrate` writes one.")
    if content["format"] > FORMAT:
        raise InvalidInput(
            f"{path} is a profile of format {content['format']}, and this release reads up to "
            f"{FORMAT}. Upgrade autotune, or calibrate again."
        )
    reject_unknown(content, ("format", *SECTIONS), f"section of {path},")
    return content


def _checked(name: str, given: Any, prior: Prior, scopes: Collection[str]) -> dict[str, float]:
    """A bare number holds for every scope."""
    known = dict.fromkeys(scopes, given)
    if isinstance(given, dict):
        known = {choice(f"scope of {name},", key, known): value for key, value in given.items()}
    return {scope: number(name, v, high=prior.most_for(scope)) for scope, v in known.items()}
