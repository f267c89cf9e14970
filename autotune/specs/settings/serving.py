"""The settings of a serving job and of its layout."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from autotune.errors import InvalidInput
from autotune.specs.inputs.files import tool_names, tool_profiles
from autotune.specs.inputs.settings import AnyPath, plain, setting
from autotune.specs.inputs.values import choice, number
from autotune.specs.models.architecture import Architecture
from autotune.specs.models.gguf_types import precision_name
from autotune.specs.settings.job import BaseJob, BaseLayout, Knobs

QUANTISED = ("fp8", "int8", "int4", "nvfp4", "mxfp4")
PRECISIONS = ("bf16", "fp16", "fp32", *QUANTISED)  # any other is a GGUF type
GGUF_CACHE_TYPES = ("q8_0", "q4_0")
PERCENTILES = (50, 90, 95, 99)


@cache
def _engines_by_any_name() -> dict[str, str]:
    return {
        spelling: name
        for name, profile in tool_profiles("engine").items()
        for spelling in (name, *profile.get("aliases", ()))
    }


def _engine(value: Any) -> str:
    return _engines_by_any_name()[choice("engine", value, _engines_by_any_name())]


def _precision(value: Any) -> str:
    return precision_name(value, PRECISIONS)


def _percentile(value: Any) -> int:
    name = str(value).strip().lower().removeprefix("p").removesuffix(".0")
    return int(choice("percentile", f"p{name}", [f"p{each}" for each in PERCENTILES])[1:])


def _prefix_hit_rate(value: Any) -> float:
    return number("prefix_hit_rate (a share, as in 0.6)", value, low=0, high=1)


def _url(value: Any) -> str:
    """Returns the server's root. A refusal does not repeat the value, which may hold a key."""
    text = str(value).strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not isinstance(value, str) or " " in text:
        raise InvalidInput("url must be a server's address, as in http://localhost:8000.")
    if "@" in text or parts.query:
        raise InvalidInput("url is stored, so it takes no key or query. Set OPENAI_API_KEY.")
    root = re.sub(r"(/v1(/models|(/chat)?/completions)?)?/*$", "", parts.path)
    return f"{parts.scheme}://{parts.netloc}{root}"


class Lengths(NamedTuple):
    """The tokens of one request."""

    input_tokens: int
    output_tokens: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Job(BaseJob):
    engine: str = setting(
        "vllm",
        help="What serves the model. Default: vllm.",
        names=lambda: tool_names("engine"),
        read=_engine,
    )
    precision: str = setting(
        help=f"Of the weights: {', '.join(PRECISIONS)}, or a GGUF type such as q4_k_m.",
        read=_precision,
    )
    kv_precision: Literal["bf16", "fp16", "fp32", "fp8", "q8_0", "q4_0"] = setting(
        help="Of the KV cache. The last two are llama.cpp's."
    )
    input_tokens: int = setting(help="Length of a prompt.")
    output_tokens: int = setting(help="Tokens generated for a request.")
    workload: AnyPath | None = setting(
        None, help="Real lengths: a CSV or JSON Lines file of input_tokens and output_tokens."
    )
    prefix_hit_rate: float = setting(
        0.0, help="The share of prompt tokens found in the prefix cache.", read=_prefix_hit_rate
    )
    distinct_prefixes: int = setting(
        1, help="How many different prefixes those tokens belong to. Each is cached once."
    )
    request_rate: float | None = setting(
        None,
        help="Requests a second, arriving at random. It also finds the fewest GPUs.",
        high=1e12,
    )
    max_ttft_ms: float | None = setting(
        None, help="Limit on the time to the first token.", high=1e12, metavar="MS"
    )
    max_tpot_ms: float | None = setting(
        None, help="Limit on a request's time for each later token.", high=1e12, metavar="MS"
    )
    percentile: int | None = setting(
        None,
        help="Apply the limits to p50, p90, p95 or p99 of the requests. Default: the mean.",
        read=_percentile,
        accepts="int | str",
    )
    gpu_memory_utilization: float | None = setting(
        None, help="The engine's own memory flag, as a share. Default: the engine's.", high=1
    )
    max_model_len: int | None = setting(
        None, help="The longest request to accept. Default: the model's own, if the cache holds it."
    )
    ram_gb_per_second: float | None = setting(
        None,
        help="llama.cpp: the RAM's rated bandwidth. Default: measured here, else assumed.",
        high=1e5,
    )
    file_gib: float | None = setting(
        None, help="llama.cpp: the size of a GGUF file that you have not downloaded.", high=1e5
    )
    async_scheduling: bool = setting(
        True, help="The engine schedules a step while the last one runs, as today's do by default."
    )
    checkpoint_precision: str | None = setting(
        None, help="How the checkpoint is quantised. It is read from the model.", flag=False
    )
    longest_request: int | None = setting(
        None, help="Tokens of the longest request. It is read from the workload.", flag=False
    )
    workload_lengths: Sequence[Lengths] = ()  # the workload's rows

    @cached_property
    def architecture(self) -> Architecture:
        """The model with each linear layer at the width that it is served in."""
        return self.model.served_in(self.precision)

    @property
    def sequence_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def longest_tokens(self) -> int:
        """Of the longest request that the server has to accept."""
        return self.max_model_len or self.longest_request or self.sequence_tokens

    @cached_property
    def lengths(self) -> Sequence[Lengths]:
        return self.workload_lengths or [Lengths(self.input_tokens, self.output_tokens)]


@dataclass(frozen=True, kw_only=True)
class Synonyms:
    weight_bits: Literal[16, 8, 4] = setting(16, help="8 or 4 means precision int8 or int4.")
    gguf_type: str | None = setting(
        None, help="A precision that implies llama.cpp.", read=_precision, flag=False
    )
    context_tokens: int | None = setting(None, help="The same as max_model_len.", flag=False)
    ram: str | None = setting(
        None, help='llama.cpp: the RAM\'s kind, channels or size, as in "DDR5-6000 x2, 64 GB".'
    )


class Sharding(NamedTuple):
    """How one replica is laid over its GPUs and its host, and how large its passes are."""

    tp: int = 1
    pp: int = 1
    ep: int = 1
    attention_dp: int = 1
    max_batched_tokens: int | None = None
    gpu_layers: int | None = None
    cpu_moe_layers: int = 0
    threads: int | None = None

    @property
    def gpus(self) -> int:
        return self.tp * self.pp

    @property
    def attention_tp(self) -> int:
        """The GPUs of one copy of attention, and of all else but the routed experts."""
        return self.tp // self.attention_dp

    @property
    def expert_tp(self) -> int:
        """The GPUs among which one expert is cut."""
        return self.tp // self.ep


@dataclass(frozen=True, kw_only=True, slots=True)
class Layout(BaseLayout):
    tp: int = setting(1, help="GPUs that share each layer.")
    pp: int = setting(1, help="Pipeline stages.")
    ep: int = setting(1, help="Groups of the tp GPUs that each hold their own experts.")
    attention_dp: int = setting(
        1, help="Groups of the tp GPUs that each run attention for their own requests."
    )
    max_batched_tokens: int | None = setting(
        None, help="The most tokens in one pass: llama.cpp's micro-batch. Default: the engine's."
    )
    gpu_layers: int | None = setting(
        None, help="llama.cpp: layers on the GPUs, counting the output layer. Default: all.", low=0
    )
    cpu_moe_layers: int = setting(
        0, help="llama.cpp: the first so many layers keep their experts in RAM.", low=0
    )
    threads: int | None = setting(
        None, help="llama.cpp: CPU threads. Default: one for each core.", high=2**14
    )
    replicas: int = setting(1, help="Copies of the model.")
    max_batch: int = setting(help="The most sequences that one replica runs, over all its GPUs.")
    concurrency: int = setting(help="Sequences in flight over all replicas. The excess waits.")
    knobs: tuple[tuple[str, Any], ...] = ()  # further flags of the engine, from `set`

    def settings(self) -> dict[str, Any]:
        return plain(self) | ({"set": dict(self.knobs)} if self.knobs else {})

    @property
    def sharding(self) -> Sharding:
        return Sharding(*(getattr(self, key) for key in Sharding._fields))

    @property
    def replica_gpus(self) -> int:
        return self.tp * self.pp

    @property
    def gpus(self) -> int:
        return self.replica_gpus * self.replicas


@dataclass(frozen=True, kw_only=True)
class Trials(Knobs):
    benchmark: Literal["auto", "engine", "builtin"] = setting(
        "auto", help="What trials run. auto is the job's engine, and builtin our torch decoder."
    )
    url: str | None = setting(
        None,
        help="Measure the server that runs there, and start nothing. Its key is read from "
        "OPENAI_API_KEY.",
        read=_url,
        metavar="URL",
    )
    metric_regex: str | None = setting(
        None, help="Finds output tokens a second in your command's output.", metavar="REGEX"
    )
