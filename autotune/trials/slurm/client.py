"""Slurm's own commands, and the user's options for each job. None needs the accounting database."""

import getpass
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.errors import InvalidInput
from autotune.trials.guardian import DETACHED

_TIME = re.compile(r"(\d+-)?\d+(:\d+){0,2}|unlimited|infinite", re.IGNORECASE)
# Each would break the way in which a trial is laid out, followed or cancelled.
_OURS = (
    *("--job-name", "-J", "--output", "-o", "--error", "-e", "--nodes", "-N", "--ntasks", "-n"),
    *("--ntasks-per-node", "--array", "-a", "--wait", "-W", "--wrap", "--requeue", "--chdir", "-D"),
    *("--clusters", "-M", "--test-only"),
)

_PATIENCE_SECONDS = 120
# A user's defaults for these could hide our jobs, or make sbatch block.
_UNWANTED_DEFAULTS = (
    "SQUEUE_",
    "SCANCEL_",
    "SINFO_",
    "SBATCH_WAIT",
    "SBATCH_ARRAY",
    "SBATCH_ERROR",
)
_UNREACHABLE = re.compile(
    r"Unable to contact slurm controller|Socket timed out|temporarily un|Zero Bytes were|no answer"
)
_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"),
    *("PREEMPTED", "REVOKED", "SPECIAL_EXIT", "TIMEOUT"),
}
FORGOTTEN = "FORGOTTEN"  # Slurm keeps an ended job for five minutes by default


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


class SlurmError(Exception):
    @property
    def is_passing(self) -> bool:
        return bool(_UNREACHABLE.search(str(self)))


@dataclass(frozen=True)
class JobState:
    name: str
    reason: str = ""

    @property
    def ended(self) -> bool:
        return self.name in _ENDED or self.name == FORGOTTEN


def submit(options: list[str], script: str) -> str:
    """Returns the job's id. `sbatch --wait` is no use: it reports a cancelled job as a success."""
    return _call("sbatch", "--parsable", *options, script).split()[-1].partition(";")[0]


def state_of(job_id: str) -> JobState:
    try:
        listing = _call("squeue", "--noheader", "--states=all", "--format=%T|%r", "-j", job_id)
    except SlurmError as error:
        if "Invalid job id" not in str(error):
            raise
        listing = ""
    return JobState(*listing.strip().split("|", 1)) if listing.strip() else JobState(FORGOTTEN)


def cancel_command(job_name: str) -> list[str]:
    """By name, which is random and known before submitting. An id may be reused by another job."""
    return ["scancel", f"--user={getpass.getuser()}", f"--name={job_name}"]


def cancel(job_name: str) -> None:
    _call(*cancel_command(job_name))


def most_cpus(partition: str | None) -> int | None:
    """Of any node in the partition, or else in the default one."""
    where = [f"--partition={partition}"] if partition else []
    rows = [row.split() for row in _call("sinfo", "-eh", "--format=%P %c", *where).splitlines()]
    usual = [row for row in rows if row[0].endswith("*") and not partition] or rows
    return max((int(row[1].rstrip("+")) for row in usual), default=None)


def first_address(nodes: str) -> str:
    """Where the first node of a list such as `gpu[3-6]` is reached. Its name need not resolve."""
    name = _call("scontrol", "show", "hostnames", nodes).split()[0]
    address = re.search(r"\bNodeAddr=(\S+)", _call("scontrol", "show", "node", name))
    return address[1] if address else name


def _call(*argv: str) -> str:
    env = {k: v for k, v in os.environ.items() if not k.startswith(_UNWANTED_DEFAULTS)}
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=env,
            timeout=_PATIENCE_SECONDS,
            **DETACHED,
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{argv[0]} gave no answer in {_PATIENCE_SECONDS} s") from None
    except OSError as error:
        raise SlurmError(f"cannot run {argv[0]}: {error.strerror}") from None
    if done.returncode:
        raise SlurmError("; ".join(done.stderr.strip().splitlines()[:3]) or f"{argv[0]} failed")
    return done.stdout
