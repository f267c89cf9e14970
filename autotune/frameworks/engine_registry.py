"""The engines that have a module, and so can be exported to. The others have only a profile."""

import os
import re
from collections.abc import Sequence
from itertools import dropwhile
from typing import Protocol

from autotune.frameworks.baseline.registry import PROGRAMS
from autotune.frameworks.baseline.registry import TOOLS as REGISTERED
from autotune.frameworks.engines.deployment import Deployment
from autotune.frameworks.export import Export
from autotune.frameworks.llamacpp import export as llamacpp
from autotune.frameworks.sglang import export as sglang
from autotune.frameworks.trtllm import export as trtllm
from autotune.frameworks.vllm import export as vllm

_BEFORE_A_SERVER = re.compile(r"env|\w+=.*|(.*/)?python[\d.]*|uv|run|nice|taskset|numactl|[-\d].*")


class EngineModule(Protocol):
    @property
    def OUT_OF_MEMORY(self) -> tuple[str, ...]:
        """The patterns of the engine's own messages for a lack of memory."""

    @property
    def PROGRAM(self) -> str:
        """The command that starts its server."""

    def export(self, deployment: Deployment) -> Export:
        """Raises Refusal where the engine cannot run the deployment."""


MODULES: dict[str, EngineModule] = {
    "trtllm": trtllm,
    "vllm": vllm,
    "sglang": sglang,
    "llamacpp": llamacpp,
}
# The table of each one's keys, which its reader and its export share.
TOOLS = {tool.defaults["engine"]: tool for tool in REGISTERED if tool.kind == "inference"}


def engine_started_by(argv: Sequence[str]) -> str | None:
    """Returns the engine whose server these words start, also behind `env` or `python -m`."""
    first, second, *_ = *dropwhile(_BEFORE_A_SERVER.fullmatch, argv), "", ""
    program = os.path.basename(first).removesuffix(".exe")
    tool = PROGRAMS.get(f"{program} {second}") or PROGRAMS.get(program)
    return next((name for name, own in TOOLS.items() if own is tool), None)
