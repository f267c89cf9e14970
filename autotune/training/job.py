"""A training job: everything that is the user's choice and is never searched."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from autotune.errors import InvalidInput
from autotune.hardware.cluster import Cluster
from autotune.hardware.resolve import CLUSTER_KEYS, cluster_config, resolve_cluster
from autotune.inputs.values import choice, given, integer, several
from autotune.models.resolve import MODEL_KEYS, model_config, resolve_model
from autotune.models.shape import Model, Shape

ATTENTIONS = ("flash", "eager")
PRECISIONS = ("bf16", "fp16", "fp8", "fp32")
OPTIMIZERS = ("adamw", "adamw-8bit", "adafactor")
LORA_TARGETS = ("q", "k", "v", "o", "gate", "up", "down")
WEIGHT_BITS = (16, 8, 4)

WITHOUT_SDPA = ("bloom", "gemma2")  # transformers runs these with eager attention

MAX_SEQ_LEN = 2**24
MAX_GLOBAL_BATCH = 2**24
LONGEST_DEFAULT_SEQ_LEN = 4096
DEFAULT_GLOBAL_BATCH = 128

OWN_KEYS = (
    "seq_len",
    "global_batch",
    "attention",
    "precision",
    "optimizer",
    "lora_rank",
    "lora_targets",
    "weight_bits",
)
JOB_KEYS = (*MODEL_KEYS, *CLUSTER_KEYS, *OWN_KEYS)


# Jobs compare by identity, so that the formulas can cache by job at no cost.
@dataclass(frozen=True, kw_only=True, eq=False)
class Job:
    model: Model
    cluster: Cluster
    seq_len: int
    global_batch: int  # sequences in one optimizer step
    attention: str = "flash"
    precision: str = "bf16"
    optimizer: str = "adamw"
    lora_rank: int = 0  # 0 trains every weight
    lora_targets: tuple[str, ...] = ()
    weight_bits: int = 16  # of the frozen weights
    notes: tuple[str, ...] = ()  # defaults taken, for the user to see

    @property
    def shape(self) -> Shape:
        return self.model.shape

    @property
    def runs_transformers(self) -> bool:
        """LoRA means peft, whatever named the model."""
        return self.model.model_type is not None or self.lora_rank > 0

    @property
    def on_cpu(self) -> bool:
        return self.cluster.device == "cpu"

    @property
    def value_bytes(self) -> int:
        """Of one activation or working weight. fp8 training keeps both in 16 bits."""
        return 4 if self.precision == "fp32" else 2


def resolve_job(values: Mapping[str, Any], detect: bool = True) -> Job:
    """The job that `values` describe. Keys that belong to something else are left alone."""
    values = given(values)
    model = resolve_model(values)
    notes: list[str] = []
    cluster = _evenly_filled(resolve_cluster(values, detect=detect), notes)
    rank = integer("lora_rank", values.get("lora_rank", 0), low=0, high=model.shape.hidden)
    return Job(
        model=model,
        cluster=cluster,
        seq_len=_seq_len(values, model, notes),
        global_batch=_global_batch(values, model, cluster, notes),
        precision=_precision(values, cluster, notes),
        attention=_attention(values, model, cluster, notes),
        optimizer=choice("optimizer", values.get("optimizer", "adamw"), OPTIMIZERS),
        lora_rank=rank,
        lora_targets=_lora_targets(values, rank, model.shape, notes),
        weight_bits=_weight_bits(values, rank),
        notes=tuple(notes),
    )


def job_config(job: Job) -> dict[str, Any]:
    own = {key: getattr(job, key) for key in OWN_KEYS} | {"lora_targets": list(job.lora_targets)}
    return model_config(job.model) | cluster_config(job.cluster) | own


def _evenly_filled(cluster: Cluster, notes: list[str]) -> Cluster:
    """Launchers start as many ranks on every node, so 12 GPUs are 6 and 6, not 8 and 4."""
    per_node, left_over = divmod(cluster.gpus, cluster.nodes)
    if cluster.nodes == 1 or left_over or per_node == cluster.gpus_per_node:
        return cluster
    notes.append(f"{per_node} GPUs of each node are used, since launchers fill nodes evenly.")
    return replace(cluster, gpus_per_node=per_node)


def _seq_len(values: Mapping[str, Any], model: Model, notes: list[str]) -> int:
    limit = model.max_seq_len
    if "seq_len" in values:
        seq_len = integer("seq_len", values["seq_len"], high=MAX_SEQ_LEN)
        if model.lacks_positions_for(seq_len):
            raise InvalidInput(
                f"{model.name} has learned {limit} positions, so it cannot run {seq_len} tokens. "
                f"Use seq_len {limit}."
            )
        if limit and seq_len > limit:
            notes.append(f"The sequence length {seq_len} is past the model's own {limit}.")
        return seq_len
    seq_len = min(limit or LONGEST_DEFAULT_SEQ_LEN, LONGEST_DEFAULT_SEQ_LEN)
    origin = "the model's limit" if seq_len == limit else "the default"
    notes.append(f"Sequence length {seq_len}, {origin} (--seq-len).")
    return seq_len


def _global_batch(
    values: Mapping[str, Any], model: Model, cluster: Cluster, notes: list[str]
) -> int:
    if "global_batch" in values:
        return integer("global_batch", values["global_batch"], high=MAX_GLOBAL_BATCH)
    usual = model.global_batch or DEFAULT_GLOBAL_BATCH
    # A batch that every GPU cannot share would rule out plain data parallelism.
    batch = -(-usual // cluster.gpus) * cluster.gpus
    notes.append(f"Global batch {batch} sequences (--global-batch).")
    return batch


def _precision(values: Mapping[str, Any], cluster: Cluster, notes: list[str]) -> str:
    gpu = cluster.gpu
    if "precision" not in values:
        precision = "fp32" if cluster.device == "cpu" else "bf16" if gpu.bf16 else "fp16"
        notes.append(f"Precision {precision} (--precision).")
        return precision
    precision = choice("precision", values["precision"], PRECISIONS)
    if cluster.device == "cpu":
        if precision in ("fp16", "fp8"):
            raise InvalidInput(f"CPU ranks cannot train in {precision}. Use fp32 or bf16.")
    elif precision == "fp8" and not gpu.fp8_tflops:
        raise InvalidInput(f"{gpu.name} has no fp8 units. Use {'bf16' if gpu.bf16 else 'fp16'}.")
    elif precision == "bf16" and not gpu.bf16:
        raise InvalidInput(f"{gpu.name} has no bf16 tensor cores. Use fp16.")
    return precision


def _attention(values: Mapping[str, Any], model: Model, cluster: Cluster, notes: list[str]) -> str:
    if "attention" in values:
        return choice("attention", values["attention"], ATTENTIONS)
    # FlashAttention 2 needs Ampere or newer. Source: Dao-AILab/flash-attention, README.
    too_old = cluster.gpu.generation in ("volta", "turing")
    attention = "eager" if too_old or model.model_type in WITHOUT_SDPA else "flash"
    notes.append(f"{attention.capitalize()} attention (--attention).")
    return attention


def _lora_targets(
    values: Mapping[str, Any], rank: int, shape: Shape, notes: list[str]
) -> tuple[str, ...]:
    present = tuple(name for name in LORA_TARGETS if shape.gated or name != "gate")
    named = [str(name).lower() for name in several(values.get("lora_targets", []))]
    if not rank:
        if named:
            raise InvalidInput("lora_targets needs a lora_rank, such as 16.")
        return ()
    if not named:
        notes.append("LoRA on every linear layer (--lora-targets).")
    if not named or named in (["all"], ["all-linear"]):
        return present
    chosen = {choice("lora_targets", name.removesuffix("_proj"), present) for name in named}
    return tuple(name for name in present if name in chosen)


def _weight_bits(values: Mapping[str, Any], rank: int) -> int:
    bits = integer("weight_bits", values.get("weight_bits", 16))
    if bits not in WEIGHT_BITS:
        nearest = min(WEIGHT_BITS, key=lambda valid: abs(valid - bits))
        raise InvalidInput(f"weight_bits is 16, 8 or 4, not {bits}. The nearest is {nearest}.")
    if bits < 16 and not rank:
        raise InvalidInput(f"{bits}-bit weights are frozen, so they need a lora_rank, such as 16.")
    return bits
