"""The constants of the serving model: priors, the shipped fit, and a user's profile."""

from functools import cache

from autotune.hardware.constants import Constants, Prior, priors_from, unfitted
from autotune.hardware.profile import read_section, section_from
from autotune.inputs.files import AnyPath, package_data

SECTION = "serving"


@cache
def priors() -> dict[str, Prior]:
    return priors_from(package_data("serving", "constants.yaml"))


@cache
def shipped() -> Constants:
    return unfitted(priors()).updated(
        *section_from(package_data("serving", "fitted.yaml")[SECTION])
    )


def load_constants(profile: AnyPath | None = None) -> Constants:
    if not profile:
        return shipped()
    scopes = {"software": package_data("serving", "engines.yaml").keys()}
    return shipped().updated(*read_section(profile, SECTION, priors(), scopes))
