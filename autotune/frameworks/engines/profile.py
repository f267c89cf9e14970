"""The inference engines, by how each schedules and stores. A file in profiles/ describes each.

What an engine's work costs is in serving/constants.yaml.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from autotune.specs.inputs.files import tool_profiles


@dataclass(frozen=True, kw_only=True)
class Engine:
    name: str
    title: str
    aliases: Sequence[str] = ()  # other spellings that --engine takes
    continuous: bool = True  # requests join a running batch; otherwise one batch runs to its end
    paged: bool = True  # requests wait while the KV cache is full; otherwise the batch must fit
    fp8_kv: bool = False  # it keeps an fp8 KV cache where the checkpoint has scales for one
    whole_prefill: bool = False  # without a pipeline, a batch's prompts go through in one pass
    tp_with_pp: bool = True  # one replica may use both
    micro_batches: bool = True  # a pipeline's stages decode different parts of the batch at once
    batch_per_stage: bool = False  # max_batch is shared out between the micro-batches beforehand
    mixed_steps: bool = True  # a pass that carries prompts also decodes the running sequences
    # How it sizes its KV cache: a key of `POOL_RULES` in memory.py.
    kv_pool: str = "share_of_free"
    # What `ep` and `attention_dp` may be: `none` (only 1), `all` (1 or tp) or `any` divisor of tp.
    ep: str = "none"
    attention_dp: str = "none"
    custom_all_reduce: bool = False  # it has a kernel of its own for small all-reduces
    step_tokens: int = 8192  # its default `max_batched_tokens`, unless memory.py has one by GPU
    step_choices: Sequence[int] = ()  # the others that a search tries
    offloads: bool = False  # it can keep weights in RAM, and is planned by jobs/serving/local
    most_batch: int = 1024  # that a search proposes for each copy of attention
    mpi: bool = False  # a replica that spans nodes is started as one MPI rank for each GPU
    worker_flag: str | None = None  # or as one server a node, of which all but the first get this
    on_by_default: str = "(?!)"  # matches the switches that only their --no- form turns off
    nvidia_only: bool = False
    quantises: Sequence[str] = ()  # the precisions that it makes from 16 bits as it loads


@cache
def engines() -> dict[str, Engine]:
    """Returns every engine by its name."""
    return {name: Engine(name=name, **profile) for name, profile in tool_profiles("engine").items()}


def engine(name: str) -> Engine:
    return engines()[name]
