"""What the engines' own benchmarks share, and how the rate of generated tokens is read from them.

Each also reports a rate that counts the prompts. That one is never read.
"""

import json
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from autotune.frameworks.engines.deployment import Deployment
from autotune.frameworks.export import Export, flags

Figures = dict[str, float]
THROUGHPUT = "output_tokens_per_second"

_NUMBER = r"(\d[\d,]*(?:\.\d+)?(?:[eE][-+]?\d+)?)"
# What those benchmarks print, and our own keys for a program of the user's.
PRINTED = {
    THROUGHPUT: (
        rf"Output token throughput \(tok/s\):\s*{_NUMBER}",
        rf"{_NUMBER} output tokens/s",
        rf"Total Output Throughput \(tokens/sec\):\s*{_NUMBER}",
        rf"\b{THROUGHPUT}\"?\s*[:=]\s*{_NUMBER}",
    ),
    **{
        f"{name.lower()}_ms": (
            rf"(?:Mean {name}|Average \S+ \[{name}\]) \(ms\):\s*{_NUMBER}",
            rf"\b{name.lower()}_ms\"?\s*[:=]\s*{_NUMBER}",
        )
        for name in ("TTFT", "TPOT")
    },
}

RESULT_FILE = "result.json"
ROUNDS = 3  # requests for each place in flight, so that the start and the end count little
LOOPBACK = ["--host", "127.0.0.1", "--port", "{port}"]


class Steps(NamedTuple):
    server: list[str] | None  # it runs in the background, where the benchmark needs one
    commands: list[list[str]]


@dataclass(frozen=True)
class Benchmark:
    title: str
    program: str
    steps: Callable[[Deployment, Export, Path], Steps]  # for one replica's export, in a folder
    read: Callable[[Mapping[str, Any], Deployment], Figures]

    @property
    def installed(self) -> bool:
        return shutil.which(self.program) is not None

    def result(self, folder: Path, deployment: Deployment) -> Figures:
        """Raises ValueError, with the reason, where the run left no sound result."""
        try:
            return self.read(json.loads((folder / RESULT_FILE).read_bytes()), deployment)
        except (OSError, json.JSONDecodeError):
            raise ValueError(f"{self.title} left no readable {RESULT_FILE}") from None
        except (KeyError, TypeError) as error:
            raise ValueError(f"{RESULT_FILE} from {self.title} lacks {error}") from None


def request_count(deployment: Deployment) -> int:
    return ROUNDS * deployment.layout.concurrency


def traffic_flags(deployment: Deployment) -> list[str]:
    """Returns the flags that the clients of vLLM and SGLang have in common."""
    options = {
        "model": deployment.model,
        "random-input-len": deployment.job.input_tokens,
        "random-output-len": deployment.job.output_tokens,
        "num-prompts": request_count(deployment),
        "max-concurrency": deployment.layout.concurrency,
    }
    return [*LOOPBACK, *flags(options)]


def read_server_report(report: Mapping[str, Any], deployment: Deployment) -> Figures:
    if report["completed"] < request_count(deployment):
        raise ValueError(
            f"only {report['completed']} of {request_count(deployment)} requests completed"
        )
    return {
        THROUGHPUT: float(report["output_throughput"]),
        "ttft_ms": float(report["mean_ttft_ms"]),
        "tpot_ms": float(report["mean_tpot_ms"]),
    }


def read_printed(line: str, patterns: Mapping[str, tuple[str, ...]]) -> Figures:
    """The figures on one line of output."""
    found = {}
    for key, alternatives in patterns.items():
        for match in filter(None, (re.search(pattern, line) for pattern in alternatives)):
            try:
                found[key] = float(match[1].replace(",", ""))
            except (ValueError, AttributeError):
                continue  # the user's own pattern may also match other things
    return found
