"""The engines that have a module, and so can be exported to. The others have only a profile."""

from typing import Protocol

from autotune.frameworks.baseline.registry import TOOLS as REGISTERED
from autotune.frameworks.engines.benchmark import Benchmark
from autotune.frameworks.engines.deployment import Deployment
from autotune.frameworks.export import Export
from autotune.frameworks.llamacpp import export as llamacpp
from autotune.frameworks.sglang import export as sglang
from autotune.frameworks.trtllm import export as trtllm
from autotune.frameworks.vllm import export as vllm


class EngineModule(Protocol):
    @property
    def OUT_OF_MEMORY(self) -> tuple[str, ...]:
        """The patterns of the engine's own messages for a lack of memory."""

    @property
    def BENCHMARK(self) -> Benchmark | None: ...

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
