"""What a training job and a serving job have in common."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from autotune.specs.hardware.cluster import Cluster
from autotune.specs.inputs.settings import AnyPath, plain, setting
from autotune.specs.models.architecture import Architecture
from autotune.specs.models.shape import Model, Shape


# Jobs compare by identity, so that the formulas can cache by job at no cost.
@dataclass(frozen=True, kw_only=True, eq=False)
class BaseJob:
    """Everything that is the user's choice. A search never changes it."""

    model: Model
    cluster: Cluster
    precision: str
    notes: tuple[str, ...] = ()  # the defaults that were taken, for the user to see

    @property
    def shape(self) -> Shape:
        return self.model.shape

    @property
    def architecture(self) -> Architecture:
        return self.model.architecture

    @property
    def on_cpu(self) -> bool:
        return self.cluster.device == "cpu"

    @property
    def value_bytes(self) -> int:
        """Of one activation or unquantised weight. Narrower precisions keep both in 16 bits."""
        return 4 if self.precision == "fp32" else 2

    @cached_property
    def config(self) -> dict[str, Any]:
        """Its part of a config. Do not change it."""
        return self.model.config() | self.cluster.config() | plain(self)


@dataclass(frozen=True, kw_only=True, slots=True)
class BaseLayout:
    """The settings that a search chooses."""

    def settings(self) -> dict[str, Any]:
        return plain(self)


@dataclass(frozen=True, kw_only=True)
class Profile:
    profile: AnyPath | None = setting(None, help="Constants from `autotune calibrate`.")


@dataclass(frozen=True, kw_only=True)
class Scope:
    """Which layouts a search looks at, beside the pins."""

    space: AnyPath | None = setting(None, help="A search space in place of the default one.")
    layouts: Any = setting(
        None,
        help="The only layouts to look at. They are taken as given.",
        accepts="Sequence[Mapping[str, Any]]",
        flag=False,
    )


@dataclass(frozen=True, kw_only=True)
class Comparison:
    baseline: tuple[Any, ...] | None = setting(
        None,
        help="Your present run: a config file, a launch script or line, or settings as in "
        "tp=2,pp=2. Repeat it for each file.",
        read=lambda given: given,  # baselines/merge.py tells them apart
        accepts="AnyPath | Mapping[str, Any] | Sequence[AnyPath | Mapping[str, Any]]",
        metavar="FILE|SETTINGS",
    )


@dataclass(frozen=True, kw_only=True)
class BaselineLog:
    baseline_log: AnyPath | None = setting(
        None, help="A log of that run, as a measurement that costs no trial."
    )
