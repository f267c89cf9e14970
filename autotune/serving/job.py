"""A serving job: everything that is the user's choice and is never searched."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from autotune.errors import InvalidInput
from autotune.hardware.cluster import Cluster
from autotune.hardware.resolve import CLUSTER_KEYS, cluster_config, resolve_cluster
from autotune.inputs.values import choice, given, integer, number
from autotune.models.resolve import MODEL_KEYS, model_config, resolve_model
from autotune.models.shape import Model, Shape
from autotune.serving.engines import Engine, find_engine

# 4-bit weights carry a 16-bit scale and a zero point for each group of 128, as in GPTQ and AWQ.
WEIGHT_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "fp8": 1, "int8": 1, "int4": 0.5 + 2.5 / 128}
KV_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "fp8": 1}
QUANTISED = ("fp8", "int8", "int4")
MAX_TOKENS = 2**24
DEFAULT_TOKENS = {"input_tokens": 1024, "output_tokens": 256}

LIMIT_KEYS = ("max_ttft_ms", "max_tpot_ms")
_STORED_KEYS = (
    "precision",
    "kv_precision",
    "input_tokens",
    "output_tokens",
    *LIMIT_KEYS,
    "request_rate",
)
# checkpoint_precision is in every config, so it may be passed back; it is not read.
JOB_KEYS = (
    *MODEL_KEYS,
    *CLUSTER_KEYS,
    "engine",
    "weight_bits",
    "checkpoint_precision",
    *_STORED_KEYS,
)


# Jobs compare by identity, so that the formulas can cache by job at no cost.
@dataclass(frozen=True, kw_only=True, eq=False)
class Job:
    model: Model
    cluster: Cluster
    engine: Engine
    precision: str  # of the weights
    kv_precision: str
    input_tokens: int
    output_tokens: int
    max_ttft_ms: float | None = None
    max_tpot_ms: float | None = None
    request_rate: float | None = None  # a second, over all replicas
    notes: tuple[str, ...] = ()  # defaults taken, for the user to see

    @property
    def shape(self) -> Shape:
        return self.model.shape

    @property
    def on_cpu(self) -> bool:
        return self.cluster.device == "cpu"

    @property
    def value_bytes(self) -> int:
        """Of one activation. Embeddings and the output head keep this size when quantised."""
        return 4 if self.precision == "fp32" else 2

    @property
    def sequence_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def length_warning(self) -> str | None:
        limit = self.model.max_seq_len
        if not limit or self.sequence_tokens <= limit:
            return None
        return (
            f"A request's {self.sequence_tokens:,} tokens are past the model's own limit of "
            f"{limit:,}, which engines refuse unless they are told to extend it."
        )


def resolve_job(values: Mapping[str, Any], detect: bool = True) -> Job:
    """The job that `values` describe. Keys that belong to something else are left alone."""
    values = given(values)
    model = resolve_model(values)
    cluster = resolve_cluster(values, detect=detect)
    notes: list[str] = []
    engine = find_engine(values.get("engine", "builtin" if cluster.device == "cpu" else "vllm"))
    if engine.nvidia_only and cluster.gpu.generation.startswith("cdna"):
        raise InvalidInput(
            f"{engine.title} runs on NVIDIA GPUs only, and {cluster.gpu.name} is AMD's. "
            "Use --engine vllm or sglang."
        )
    precision = _precision(values, model, cluster, notes)
    kv_precision = _kv_precision(values, precision, engine, cluster)
    tokens = _tokens(values, model)
    defaults = {"engine": engine.name, **tokens}
    if not _asked_precision(values):
        origin = " (its quantization_config)" if model.weight_precision else ""
        defaults["precision"] = precision + origin
    if precision in QUANTISED:
        defaults["kv_precision"] = kv_precision
    if taken := [f"{key} {value}" for key, value in defaults.items() if key not in values]:
        notes.insert(0, f"Defaults: {', '.join(taken)}.")
    limits = {
        key: number(key, values[key], high=1e12) if key in values else None
        for key in (*LIMIT_KEYS, "request_rate")
    }
    return Job(
        model=model,
        cluster=cluster,
        engine=engine,
        precision=precision,
        kv_precision=kv_precision,
        input_tokens=tokens["input_tokens"],
        output_tokens=tokens["output_tokens"],
        max_ttft_ms=limits["max_ttft_ms"],
        max_tpot_ms=limits["max_tpot_ms"],
        request_rate=limits["request_rate"],
        notes=tuple(notes),
    )


def job_config(job: Job) -> dict[str, Any]:
    own = {"checkpoint_precision": job.model.weight_precision, "engine": job.engine.name}
    own |= {key: getattr(job, key) for key in _STORED_KEYS}
    return model_config(job.model) | cluster_config(job.cluster) | own


def needs_other_checkpoint(job: Job, stored: str | None) -> bool:
    """Whether the engine cannot make the job's weights from those `stored` (None: unquantised)."""
    if stored:
        return stored != job.precision
    return job.precision in QUANTISED and job.precision not in job.engine.quantises


def broken_limit(job: Job, figures: Mapping[str, Any]) -> str | None:
    """The latency limit that predicted or measured figures break, if any."""
    for limit, key, what in (
        (job.max_ttft_ms, "ttft_ms", "the first token"),
        (job.max_tpot_ms, "tpot_ms", "each later token"),
    ):
        if limit is not None and figures.get(key, 0) > limit:
            return f"{what} takes {figures[key]:,.1f} ms, over the limit of {limit:,g} ms"
    return None


def _tokens(values: Mapping[str, Any], model: Model) -> dict[str, int]:
    limit = model.max_seq_len or 2 * MAX_TOKENS
    tokens = {
        key: integer(key, values.get(key, min(usual, limit // 2)), high=MAX_TOKENS)
        for key, usual in DEFAULT_TOKENS.items()
    }
    if model.lacks_positions_for(total := sum(tokens.values())):
        raise InvalidInput(
            f"{model.name} has learned {limit} positions, so it cannot run a request of {total} "
            "tokens. Lower input_tokens or output_tokens."
        )
    return tokens


def _unquantised(cluster: Cluster) -> str:
    return "fp32" if cluster.device == "cpu" else "bf16" if cluster.gpu.bf16 else "fp16"


def _precision(values: Mapping[str, Any], model: Model, cluster: Cluster, notes: list[str]) -> str:
    gpu, stored = cluster.gpu, model.weight_precision
    asked = _asked_precision(values)
    precision = asked or stored or _unquantised(cluster)
    if asked and stored and asked != stored:
        notes.append(f"{model.name} is stored in {stored}, so {asked} needs another checkpoint.")
    if precision == "bf16" and not gpu.bf16:
        raise InvalidInput(f"{gpu.name} has no bf16 tensor cores. Use fp16.")
    if precision == "fp8" and not gpu.fp8_tflops:
        notes.append(f"{gpu.name} has no fp8 units, so fp8 saves memory but multiplies in 16 bits.")
    return precision


def _asked_precision(values: Mapping[str, Any]) -> str | None:
    """`weight_bits`, training's word, is another way to ask for int8 or int4."""
    asked = None
    if "precision" in values:
        asked = choice("precision", values["precision"], WEIGHT_BYTES)
    bits = integer("weight_bits", values.get("weight_bits", 16))
    if bits not in (16, 8, 4):
        raise InvalidInput(f"weight_bits is 16, 8 or 4, not {bits}.")
    if bits == 16:
        return asked
    if asked not in QUANTISED:
        return f"int{bits}"
    if not str(asked).endswith(str(bits)):
        raise InvalidInput(f"weight_bits {bits} contradicts precision {asked}. Leave one out.")
    return asked


def _kv_precision(
    values: Mapping[str, Any], precision: str, engine: Engine, cluster: Cluster
) -> str:
    if "kv_precision" in values:
        return choice("kv_precision", values["kv_precision"], KV_BYTES)
    if precision not in QUANTISED:
        return precision
    fp8 = precision == "fp8" and engine.fp8_kv and cluster.gpu.fp8_tflops
    return "fp8" if fp8 else _unquantised(cluster)
