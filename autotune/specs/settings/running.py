"""How any job's trials are run and stored."""

from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal

from autotune.errors import InvalidInput
from autotune.specs.inputs.settings import AnyPath, setting


def _text(name: str) -> Callable[[Any], str]:
    """Returns a reader whose refusal does not repeat the value, which may hold a password."""

    def read(value: Any) -> str:
        if isinstance(value, bool) or not isinstance(value, str | int | PathLike):
            raise InvalidInput(f"{name} must be text, not a {type(value).__name__}.")
        return str(value)

    return read


def _slurm_options(value: Any) -> Any:
    words = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(word, str) for word in words):
        raise InvalidInput(f"slurm_options must be text, or a list of it, not {value!r:.60}.")
    return value


@dataclass(frozen=True, kw_only=True)
class Study:
    study: str | None = setting(
        None, help="Names the study. The same command again resumes it.", read=_text("study")
    )
    storage: AnyPath | None = setting(
        None,
        help="A journal file or a database URL. Default: a file under studies/.",
        read=lambda address: address,  # tuning/address.py checks it without showing its password
        accepts="AnyPath | BaseStorage",
        metavar="FILE|URL",
    )
    trials: int | None = setting(
        None, help="Most runs in the study, repeats included.", low=0, high=100_000
    )
    timeout: float | None = setting(
        None, help="Time for the whole search.", high=1e7, metavar="SECONDS"
    )
    trial_timeout: float | None = setting(
        None, help="Time for each trial.", high=1e7, metavar="SECONDS"
    )
    seed: int = setting(0, help="Seeds the order of trials.", low=0, high=2**32 - 1)
    jobs: int = setting(1, help="Trials side by side, on separate GPUs or cores.", high=256)


def _sampler(value: Any) -> Any:
    from optuna.samplers import BaseSampler

    if not isinstance(value, BaseSampler):
        raise InvalidInput(
            f"sampler must be one of Optuna's, such as TPESampler(), not {value!r:.60}."
        )
    return value


@dataclass(frozen=True, kw_only=True)
class OwnSampler:
    sampler: Any = setting(
        None,
        help="An Optuna sampler, to choose the trials in place of ours.",
        read=_sampler,
        accepts="BaseSampler",
        flag=False,
    )


@dataclass(frozen=True, kw_only=True)
class Slurm:
    launcher: Literal["local", "slurm"] = setting("local", help="Slurm runs each trial as a job.")
    partition: str | None = setting(None, help="Slurm partition.", read=_text("partition"))
    account: str | None = setting(None, help="Slurm account.", read=_text("account"))
    time_limit: str | None = setting(
        None,
        help="Slurm time limit of each job.",
        read=_text("time_limit"),
        accepts="str | int",
        metavar="TIME",
    )
    slurm_options: Any = setting(
        None,
        help='More for sbatch, as in "--qos=high".',
        read=_slurm_options,
        accepts="str | Sequence[str]",
        metavar="TEXT",
    )
