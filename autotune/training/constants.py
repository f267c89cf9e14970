"""The constants of the training model: priors, the shipped fit, and a user's profile."""

from functools import cache
from os import PathLike

from autotune.hardware.constants import Constants, Prior, priors_from, unfitted
from autotune.hardware.profile import read_section, section_from
from autotune.inputs.files import package_data
from autotune.training.frameworks import frameworks

SECTION = "training"


@cache
def priors() -> dict[str, Prior]:
    return priors_from(package_data("training", "constants.yaml"))


@cache
def shipped() -> Constants:
    fitted = package_data("training", "fitted.yaml")[SECTION]
    return unfitted(priors()).updated(*section_from(fitted))


def load_constants(profile: str | PathLike[str] | None = None) -> Constants:
    if not profile:
        return shipped()
    kernels = dict.fromkeys(each.kernels or name for name, each in frameworks().items())
    scopes = {"software": [*frameworks()], "kernels": [*kernels, "transformers"]}
    return shipped().updated(*read_section(profile, SECTION, priors(), scopes))
