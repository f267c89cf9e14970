"""What to run, the `{name}` placeholders in its words, and how it ended.

Only a plain name in braces is a placeholder, so JSON, `${VARIABLE}` and `{}` need no escaping.
`{{name}}` gives a literal `{name}`. A value is never split, quoted or filled in turn.
"""

import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

from autotune.errors import InvalidInput
from autotune.specs.inputs.values import nearest

_NAME = r"[A-Za-z_][A-Za-z0-9_]*(?:-[A-Za-z0-9_]+)*"
_BRACES = re.compile(rf"\{{\{{(?P<literal>{_NAME})\}}\}}|(?<!\$)\{{(?P<name>{_NAME})\}}")


class Line(str):
    """A line of output, without its ending."""

    at: float  # when it began to arrive, in seconds on the clock of the node that printed it


Stream = Literal["stdout", "stderr", "reports"]
# Both callbacks stop the run by returning something true.
OnLine = Callable[[Line, Stream], object]
OnEvent = Callable[[dict[str, Any]], object]

_QUOTED_LINE_CHARACTERS = 300


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]  # never given to a shell
    env: Mapping[str, str | None] = field(default_factory=dict)  # None removes a variable
    cwd: Path | str | None = None
    cpus: Sequence[int] | None = None  # takes the place of the slot's
    log_name: str = "output.log"  # in the trial's folder
    # It starts ranks of its own, so it is told where they meet, and they are counted.
    distributed: bool = False
    # A folder whose files its processes append lines to, which no redirection of theirs can hide.
    # Those lines arrive as the stream "reports", and are not logged.
    reports: Path | str | None = None


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A module with `run(spec, emit)`, to be called on every rank of a process group."""

    module: str
    spec: dict[str, Any]
    memory_limit_gib: float | None = None  # for each rank
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What one trial occupies."""

    ranks: int = 1
    ranks_per_node: int | None = None  # None puts them all on one node
    device: str = "cpu"  # on "cuda", each rank has a GPU
    threads: int = 1  # for each rank
    exclusive: bool = False  # whole nodes, for a timing that a neighbour would disturb

    @property
    def local_ranks(self) -> int:
        """The ranks on the fullest node."""
        return min(self.ranks, self.ranks_per_node or self.ranks)

    @property
    def nodes(self) -> int:
        return -(-self.ranks // self.local_ranks)


ONE_PROCESS = Resources()


class Ending(StrEnum):
    EXITED = "exited"
    STOPPED = "stopped"  # by the caller's callback
    TIMED_OUT = "timed out"
    NOT_STARTED = "not started"
    LOST = "lost"  # with its node, or to pre-emption
    OUT_OF_MEMORY = "out of memory"  # killed for it by the kernel or the scheduler


@dataclass(frozen=True, kw_only=True)
class Finished:
    ending: Ending
    exit_code: int | None = None  # negative for a signal
    wall_seconds: float = 0.0
    cpu_seconds: float | None = None  # of the whole tree; None where the system does not tell
    output: str = ""  # both streams; the middle of a long output is left out
    stdout_digest: str = ""  # equal for equal bytes on stdout, however many
    world_size: int | None = None  # that the ranks of a distributed command were seen to have
    log: str | None = None
    detail: str = ""  # a sentence on any ending but a plain exit or a stop

    @property
    def ok(self) -> bool:
        return self.ending is Ending.EXITED and self.exit_code == 0

    def last_lines(self, count: int = 5) -> list[str]:
        lines = [line.rstrip() for line in self.output.splitlines() if line.strip()]
        return [shortened(line) for line in lines[-count:]]


def shortened(line: str, limit: int = _QUOTED_LINE_CHARACTERS) -> str:
    if len(line) <= limit:
        return line
    return f"{line[: limit * 2 // 3]} ... {line[-limit // 3 :]}"


def python_module(module: str, *arguments: str) -> list[str]:
    """Runs `module` on this interpreter. -P keeps the user's own files from shadowing others."""
    return [sys.executable, "-P", "-m", module, *arguments]


def names_in(texts: Iterable[str]) -> set[str]:
    return {match["name"] for text in texts for match in _BRACES.finditer(text) if match["name"]}


def check(texts: Iterable[str], known: Collection[str]) -> None:
    for name in sorted(names_in(texts) - set(known)):
        closest = nearest(name, known)
        advice = (
            f"Did you mean {{{closest}}}?"
            if closest
            else f"The placeholders are: {', '.join(sorted(known)) or 'none'}."
        )
        raise InvalidInput(
            f"The command has an unknown placeholder, {{{name}}}. {advice} "
            f"For literal braces, write {{{{{name}}}}}."
        )


def fill(text: str, values: Mapping[str, Any]) -> str:
    check([text], values)

    def replacement(match: re.Match[str]) -> str:
        return as_text(values[match["name"]]) if match["name"] else f"{{{match['literal']}}}"

    return _BRACES.sub(replacement, text)


def fill_all(argv: Iterable[str], values: Mapping[str, Any]) -> list[str]:
    return [fill(argument, values) for argument in argv]


def as_text(value: Any) -> str:
    """A setting as command lines spell it: true, false, 1,2,3, and nothing for None."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return ",".join(map(as_text, value))
    return "" if value is None else str(value)
