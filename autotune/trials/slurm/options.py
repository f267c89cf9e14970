"""The user's options for each Slurm job."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.errors import InvalidInput

_TIME = re.compile(r"(\d+-)?\d+(:\d+){0,2}|unlimited|infinite", re.IGNORECASE)
# Each would break the way in which a trial is laid out, followed or cancelled.
_OURS = (
    *("--job-name", "-J", "--output", "-o", "--error", "-e", "--nodes", "-N", "--ntasks", "-n"),
    *("--ntasks-per-node", "--array", "-a", "--wait", "-W", "--wrap", "--requeue", "--chdir", "-D"),
    *("--clusters", "-M", "--test-only"),
)


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    partition: str | None = None
    account: str | None = None
    time_limit: str | None = None
    extra: tuple[str, ...] = ()

    def flags(self) -> list[str]:
        named = {"partition": self.partition, "account": self.account, "time": self.time_limit}
        return [*(f"--{name}={value}" for name, value in named.items() if value), *self.extra]

    def sets(self, *flags: str) -> str | None:
        """The first of `flags` that the user has given, as `--name=x`, `--name x` or `-nx`."""
        given = {word.partition("=")[0] if word[:2] == "--" else word[:2] for word in self.extra}
        return next((flag for flag in flags if flag in given), None)


def job_options(
    partition: str | None,
    account: str | None,
    time_limit: str | int | None,
    extra: str | Sequence[str] | None,
) -> JobOptions:
    limit = None if time_limit is None else str(time_limit).strip()
    if limit and not _TIME.fullmatch(limit):
        raise InvalidInput(
            f"time_limit must be minutes, HH:MM:SS or DAYS-HH:MM:SS, not {time_limit!r:.60}."
        )
    try:
        words = shlex.split(extra) if isinstance(extra, str) else [str(w) for w in extra or ()]
    except (ValueError, TypeError) as error:
        raise InvalidInput(f"slurm_options cannot be split into options: {error}.") from None
    if words and not words[0].startswith("-"):
        raise InvalidInput(f"slurm_options must be options, such as --qos=high, not {words[0]!r}.")
    options = JobOptions(partition=partition, account=account, time_limit=limit, extra=tuple(words))
    if flag := options.sets(*_OURS):
        raise InvalidInput(f"autotune sets each trial's {flag} itself. Leave it out.")
    return options
