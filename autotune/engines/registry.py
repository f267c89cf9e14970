"""The engines that have a module, and so can be exported to. The others have only a profile."""

from typing import Protocol

from autotune.engines import llamacpp, sglang, trtllm, vllm
from autotune.engines.benchmark import Benchmark
from autotune.engines.deployment import Deployment
from autotune.launch.export import Export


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
