"""The keys of a table's row, or of a config, that no prediction reads."""

import difflib
import re
from collections.abc import Callable, Collection, Sequence
from functools import cache

from autotune.errors import InvalidInput
from autotune.specs.inputs.files import AnyPath
from autotune.specs.inputs.tables import Row

LABELS = ("source", "sweep", "name", "year", "software", "engine_version", "requests", "cpu")
_OUTCOMES = (
    "status",
    "step_seconds",
    "peak_memory_gib",
    "memory_kind",
    "output_tokens_per_second",
    "ttft_ms",
    "tpot_ms",
    "prompt_tokens_per_second",
    "gpu_memory_gib",
)
# With these ignored, a row of measured runs or an earlier answer may be handed back whole.
IGNORED_KEYS = (*LABELS, *_OUTCOMES, "evidence")

# Words that other programs put around a name, as in num_layers, zero_stage and tp_size.
_FILLER = re.compile(
    r"n|num|number|of|count|size|degree|stage|level|use|enabled?|type|name|parallel(ism)?|s|sec"
)
# What Megatron, DeepSpeed, transformers and the engines call our columns, less those words.
_OTHER_NAMES = {
    "tp": "tensor tensor_model",
    "pp": "pipeline pipeline_model",
    "dp": "data",
    "cp": "context",
    "ep": "expert_model",
    "virtual_stages": "vp vpp virtual_pipeline virtual_pipeline_model",
    "micro_batch": "mb mbs per_device_batch per_device_train_batch train_micro_batch_per_gpu",
    "global_batch": "gbs batch bs train_batch",
    "max_batch": "batch bs max_seqs",
    "accumulation": "gas grad_accum accumulation_steps gradient_accumulation_steps",
    "seq_len": "seq seq_length sequence_length max_seq_len max_seq_length context_length",
    "sequence_parallel": "sp",
    "zero": "zero_optimization",
    "offload": "cpu_offload offload_optimizer",
    "recompute": "gradient_checkpointing activation_checkpointing recompute_granularity",
    "attention": "flash_attention flash_attn",
    "precision": "dtype torch_dtype mixed_precision",
    "kv_precision": "kv_dtype kv_cache_dtype",
    "lora_rank": "lora_r",
    "weight_bits": "quantization_bit quantization_bits",
    "compile": "torch_compile",
    "expert_tp": "etp expert_tensor",
    "gpus": "world",
    "layers": "hidden_layers",
    "heads": "attention_heads",
    "kv_heads": "key_value_heads query_groups",
    "ffn_hidden": "intermediate",
    "input_tokens": "isl input_len input_length prompt_tokens",
    "output_tokens": "osl output_len output_length",
    "step_seconds": "step_time step_ms step_time_ms iteration_time",
    "peak_memory_gib": "peak_memory memory_gib",
    "ttft_ms": "ttft",
    "tpot_ms": "tpot",
}
_TYPO_LIKENESS = 0.85


def check_columns(
    path: AnyPath,
    rows: Sequence[Row],
    read: tuple[str, ...],
    warn: Callable[[str], None],
    ignored: Collection[str] = (),
) -> None:
    """Names the columns that are not read, and refuses one that seems meant for one that is."""
    unread: dict[str, None] = {}
    for row in rows:
        for column in (each for each in row if each not in read and each not in ignored):
            meant = _meant_by(column, read)
            if meant and not any(each in row for each in meant):
                raise InvalidInput(
                    f"{path}: the column {column!r:.60} is not read. Did you mean {meant[0]}? "
                    "Rename it, to that or to something unlike it."
                )
            unread[column] = None
    if unread:
        warn(f"These columns of {path} are not read: {', '.join(sorted(unread))}.")


@cache
def _meant_by(column: str, read: tuple[str, ...]) -> list[str]:
    stem = _stem(column[:100])
    by_stem = {_stem(each): each for each in read}
    named = [each for each in read if stem in map(_stem, _OTHER_NAMES.get(each, "").split())]
    mistyped = difflib.get_close_matches(stem, by_stem, cutoff=_TYPO_LIKENESS)
    shuffled = [each for each in by_stem if sorted(each) == sorted(stem)]
    return named + [by_stem[each] for each in mistyped + shuffled]


def _stem(name: str) -> str:
    words = re.findall(r"[^\W_]+", name)
    return "".join(word for word in words if not _FILLER.fullmatch(word))
