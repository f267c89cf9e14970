"""Slurm's own commands. None of them needs the accounting database."""

import getpass
import os
import re
import subprocess
from dataclasses import dataclass

from autotune.trials.guardian import DETACHED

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
