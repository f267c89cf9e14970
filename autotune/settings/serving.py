"""The settings of a serving job and of its layout."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from autotune.inputs.files import package_data, package_names
from autotune.inputs.settings import setting
from autotune.inputs.values import choice
from autotune.settings.job import BaseJob, BaseLayout

QUANTISED = ("fp8", "int8", "int4")
_PROFILES = "engines/profiles"


@cache
def _engines_by_any_name() -> dict[str, str]:
    return {
        spelling: name
        for name in package_names(_PROFILES)
        for spelling in (name, *package_data(_PROFILES, f"{name}.yaml").get("aliases", ()))
    }


def _engine(value: Any) -> str:
    return _engines_by_any_name()[choice("engine", value, _engines_by_any_name())]


@dataclass(frozen=True, kw_only=True, eq=False)
class Job(BaseJob):
    engine: str = setting(
        "vllm",
        help="What serves the model. Default: vllm.",
        names=lambda: package_names(_PROFILES),
        read=_engine,
    )
    precision: Literal["bf16", "fp16", "fp32", "fp8", "int8", "int4"] = setting(
        help="Of the weights."
    )
    kv_precision: Literal["bf16", "fp16", "fp32", "fp8"] = setting(help="Of the KV cache.")
    input_tokens: int = setting(help="Length of a prompt.")
    output_tokens: int = setting(help="Tokens generated for a request.")
    max_ttft_ms: float | None = setting(
        None, help="Limit on the mean time to the first token.", high=1e12, metavar="MS"
    )
    max_tpot_ms: float | None = setting(
        None, help="Limit on the mean time for each later token.", high=1e12, metavar="MS"
    )
    request_rate: float | None = setting(
        None, help="Requests a second to hold. It also finds the fewest GPUs.", high=1e12
    )
    checkpoint_precision: str | None = setting(
        None, help="How the checkpoint is quantised. It is read from the model.", flag=False
    )

    @property
    def sequence_tokens(self) -> int:
        return self.input_tokens + self.output_tokens


@dataclass(frozen=True, kw_only=True)
class Synonyms:
    weight_bits: Literal[16, 8, 4] = setting(16, help="8 or 4 means precision int8 or int4.")


@dataclass(frozen=True, kw_only=True, slots=True)
class Layout(BaseLayout):
    tp: int = setting(1, help="GPUs that share each layer.")
    pp: int = setting(1, help="Pipeline stages.")
    replicas: int = setting(1, help="Copies of the model.")
    max_batch: int = setting(help="Sequences in flight on one replica, over all its stages.")
    concurrency: int = setting(help="Sequences in flight over all replicas. The excess waits.")

    @property
    def replica_gpus(self) -> int:
        return self.tp * self.pp

    @property
    def gpus(self) -> int:
        return self.replica_gpus * self.replicas


@dataclass(frozen=True, kw_only=True)
class Trials:
    benchmark: Literal["auto", "engine", "builtin"] = setting(
        "auto", help="What trials run. auto is the engine's benchmark, where it is installed."
    )
    metric_regex: str | None = setting(
        None, help="Finds output tokens a second in your command's output.", metavar="REGEX"
    )
