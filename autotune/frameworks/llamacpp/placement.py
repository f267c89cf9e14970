"""Where llama.cpp puts each layer, and the buffers that it then allocates on each device.

Sources: llama.cpp's src/llama-model.cpp and llama-kv-cache-iswa.cpp, and the log of llama-server.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from autotune.frameworks.engines.memory import Held, Memory, PoolRule, step_tokens
from autotune.specs.hardware.cluster import GIB
from autotune.specs.models.architecture import Block
from autotune.specs.models.execution import Execution
from autotune.specs.models.gguf import Stored
from autotune.specs.models.gguf_types import DYNAMIC, file_type
from autotune.specs.models.parts.feed_forward import FeedForward
from autotune.specs.models.parts.recurrent import Recurrent
from autotune.specs.settings.serving import Job, Sharding

CONTEXT_STEP = 256  # llama.cpp rounds every cache up to a multiple of this
_MIB = 2**20
CACHE_BYTES = {"fp32": 4, "fp8": 34 / 32, "q8_0": 34 / 32, "q4_0": 18 / 32}  # else 2
_RUNTIME_GIB = 0.25  # the CUDA context and its pool, as published runs show them beside the buffers
_USABLE_CARD_SHARE = 0.975  # the driver reserves the rest of what nvidia-smi totals. An estimate.
_USABLE_RAM_SHARE = 0.9  # the rest is left to the system
_DYNAMIC_WIDENING = 1.6  # of all but the experts, by the memory that a published UD-Q4_K_M took


class Buffers(NamedTuple):
    """The bytes on one device, by the names in llama-server's log."""

    model: float = 0.0
    kv: float = 0.0  # with the states of recurrent layers
    compute: float = 0.0
    output: float = 0.0


class Placement(NamedTuple):
    """Which weights of each layer are where. The output layer comes last."""

    on_gpu: Sequence[Stored]
    in_ram: Sequence[Stored]
    first_on_gpu: int  # earlier layers run on the CPU, and keep their cache in RAM

    @property
    def offloads(self) -> bool:
        return any(map(any, self.in_ram))


@dataclass(frozen=True, kw_only=True, slots=True)
class PlacedMemory(Memory):
    """The cache is allocated whole at the start, so this holds for one batch size only."""

    context: int  # tokens, which all the slots share
    tensor_split: tuple[int, ...]  # the layers on each GPU
    fullest: Buffers  # of the GPUs, or the host's where there is none
    host: Buffers
    ram_gib: float  # with the GPU's part, where that is the same memory
    ram_limit_gib: float

    @property
    def gpu_gib(self) -> float:
        return sum(self.fullest) / GIB + self.held.runtime

    def share_with(self, sequences: float) -> float:
        return max(self.gpu_gib / self.limit_gib, self.ram_gib / self.ram_limit_gib)

    def parts(self, sequences: float) -> dict[str, float]:
        weights, activations, runtime = self.held
        cache = self.fullest.kv / GIB
        return {
            "weights": weights,
            "kv_cache": cache,
            "activations": activations,
            "runtime": runtime,
        }

    def figures(self) -> dict[str, Any]:
        return {
            "context_tokens": self.context,
            "kv_tokens": self.context,
            "tensor_split": list(self.tensor_split),
            "gpu_memory_gib": self.gpu_gib if self.tensor_split else 0.0,
            "host_memory_gib": sum(self.host) / GIB,
            "host_buffers_mib": {name: size / _MIB for name, size in self.host._asdict().items()},
        }

    def lack(self) -> str:
        """Returns why it does not fit."""
        need = f"with a context of {self.context:,} tokens it needs"
        if self.ram_gib > self.ram_limit_gib:
            return (
                f"{need} {self.ram_gib:,.3g} GiB of RAM, and the system leaves about "
                f"{self.ram_limit_gib:,.3g}"
            )
        return f"{need} {self.gpu_gib:,.3g} GiB of a GPU's {self.limit_gib:.3g}"


def total(layers: Iterable[Stored]) -> Stored:
    return Stored(*map(sum, zip(*layers, strict=True)))


def shares_ram(job: Job) -> bool:
    """Returns whether the GPU's memory is the host's."""
    return job.cluster.gpu.capabilities.vendor == "apple"


def execution(job: Job) -> Execution:
    """llama.cpp's activations are in fp32, whatever the weights are."""
    cache_bytes = CACHE_BYTES.get(job.kv_precision, 2)
    return Execution(precision="fp16", value_bytes=4, cache_value_bytes=cache_bytes, trains=False)


@lru_cache(maxsize=256)
def stored(job: Job) -> tuple[Sequence[Stored], Stored]:
    """Returns the weights of each layer and of the input tables: a file's own, or its type's."""
    if file := job.model.gguf:
        return file.layers, file.tables
    model, kind = job.model.architecture, file_type(job.precision)
    bits = expert_bits = kind.bits
    if model.experts > 1 and "mxfp4" in (kind.name, job.checkpoint_precision):
        bits, expert_bits = max(bits, file_type("q8_0").bits), file_type("mxfp4").bits
    elif model.experts > 1 and job.precision.startswith(DYNAMIC):
        bits = max(bits, min(bits * _DYNAMIC_WIDENING, file_type("q8_0").bits))

    def block_weights(block: Block) -> Stored:
        experts = block.expert_parameters_on_rank(execution(job).split)
        others = block.parameters - experts
        return Stored(others, others * bits / 8, experts, experts * expert_bits / 8)

    table, by_kind = model.table_parameters, {kind: block_weights(kind) for kind in model.kinds}
    output = Stored(table, table * max(bits, kind.output_bits) / 8)
    tables = output if model.tied_embeddings else Stored(table, table * bits / 8)
    layers = [*(by_kind[block] for block in model.blocks), output]
    size = _bytes(layers) + (0 if model.tied_embeddings else tables.bytes)
    scale = job.file_gib * GIB / size if job.file_gib else 1.0
    *layers, tables = (
        each._replace(bytes=scale * each.bytes, expert_bytes=scale * each.expert_bytes)
        for each in (*layers, tables)
    )
    return layers, tables


@lru_cache(maxsize=4096)
def placement(job: Job, sharding: Sharding) -> Placement:
    """The GPUs take the output layer first, and then blocks from the last one backwards."""
    layers = stored(job)[0]
    count = len(layers) if sharding.gpu_layers is None else sharding.gpu_layers
    first = len(layers) if job.on_cpu else max(0, len(layers) - count)
    on_gpu, in_ram = [], []
    for number, layer in enumerate(layers):
        if number < first:
            shares = Stored(), layer
        elif number < sharding.cpu_moe_layers:
            shares = Stored(*layer[:2]), Stored(0, 0, *layer[2:])
        else:
            shares = layer, Stored()
        on_gpu.append(shares[0])
        in_ram.append(shares[1])
    return Placement(on_gpu, in_ram, first)


@lru_cache(maxsize=4096)
def placed_memory(job: Job, sharding: Sharding, max_batch: int) -> PlacedMemory:
    model, cluster, place = job.model.architecture, job.cluster, placement(job, sharding)
    context = _rounded(max(max_batch * job.sequence_tokens, job.longest_tokens))
    tokens, first = min(context, step_tokens(job, sharding)), place.first_on_gpu
    by_kind = {kind: _cache_bytes(job, kind, context, max_batch, tokens) for kind in model.kinds}
    caches = [*(by_kind[block] for block in model.blocks), 0.0]
    passing, logits = _compute_bytes(job, context, tokens)

    shared_table = model.tied_embeddings and first == len(caches)
    host = Buffers(
        model=_bytes(place.in_ram) + stored(job)[1].bytes - shared_table * place.in_ram[-1].bytes,
        kv=sum(caches[:first]),
        # Beside a GPU, it holds only a pass's inputs and its mask.
        compute=max(passing, logits) if job.on_cpu else 4 * tokens * (context + 2 * model.hidden),
        output=4 * max_batch * model.vocab,
    )
    split, fullest, runtime = list[int](), host, 0.0
    if not job.on_cpu:
        # For a prompt, the first GPU also borrows the weights in RAM, a tensor or two at a time.
        borrowed = max(_bytes([each]) for each in place.in_ram[:-1]) * 2 / 3
        computes = [passing] * sharding.pp
        computes[0] += borrowed
        output_gpu = -1 if first < len(caches) else 0
        computes[output_gpu] = max(computes[output_gpu], logits + place.in_ram[-1].bytes)
        weights = [_bytes([each]) / sharding.tp for each in place.on_gpu[first:]]
        cached = [each / sharding.tp for each in caches[first:]]
        split = _even_split([w + c for w, c in zip(weights, cached, strict=True)], computes)
        spans = [slice(*ends) for ends in pairwise(accumulate(split, initial=0))]
        gpus = (
            Buffers(sum(weights[span]), sum(cached[span]), compute)
            for span, compute in zip(spans, computes, strict=True)
        )
        fullest, runtime = max(gpus, key=sum), 0.0 if shares_ram(job) else _RUNTIME_GIB
    # The pool is the whole cache, wherever its layers are.
    pool, limit = max(1.0, sum(caches)) / GIB, cluster.gpu.memory_gib
    if not (job.on_cpu or shares_ram(job) or cluster.memory_limit):
        limit *= _USABLE_CARD_SHARE
    return PlacedMemory(
        held=Held(fullest.model / GIB, (fullest.compute + fullest.output) / GIB, runtime),
        rule=PoolRule(limit, 0.0, pool, pool),
        room_gib=pool,
        sequence_gib=pool * job.sequence_tokens / (context + 0.5),
        longest_gib=pool,
        limit_gib=limit,
        copies=1,
        context=context,
        tensor_split=tuple(split),
        fullest=fullest,
        host=host,
        ram_gib=(sum(host) + (sum(fullest) if shares_ram(job) else 0)) / GIB,
        ram_limit_gib=_USABLE_RAM_SHARE * cluster.node_memory_gib,
    )


def _bytes(layers: Iterable[Stored]) -> float:
    return sum(each.bytes + each.expert_bytes for each in layers)


def _rounded(tokens: int) -> int:
    return tokens + -tokens % CONTEXT_STEP


def _cache_bytes(job: Job, block: Block, context: int, slots: int, tokens: int) -> float:
    """A sliding window's cache holds each slot's window and one micro-batch."""
    run, size = execution(job), 0.0
    for part in block.parts:
        if isinstance(part, Recurrent):
            size += slots * replace(part, state_value_bytes=4).cache_bytes(run, context)
        else:
            window = getattr(part, "window", 0)
            cells = min(context, _rounded(slots * window + tokens)) if window else context
            size += part.cache_bytes(run, cells, paged=False)
    return size


def _compute_bytes(job: Job, context: int, tokens: int) -> tuple[float, float]:
    """Returns the peak of a micro-batch within the blocks, and that in the output layer.

    The mask is made in fp32, and kept in 16 bits. Room is set aside for every token's logits.
    """
    model = job.model.architecture
    mlps = (part for kind in model.kinds for part in kind.parts if isinstance(part, FeedForward))
    inner = max(
        (e.experts_per_token * (3 * e.width + model.hidden * (e.experts > 1)) for e in mlps),
        default=0,
    )
    passing = max(1.5 * context, inner + 0.5 * context) + 5 * model.hidden
    return 4 * tokens * passing, 4 * tokens * (model.vocab + 2 * model.hidden)


def _even_split(layers: Sequence[float], beside: Sequence[float]) -> list[int]:
    """Returns how many consecutive layers each GPU takes, so that the fullest holds the least."""
    if len(beside) == 1:
        return [len(layers)]
    ends = list(accumulate(layers, initial=0.0))

    def filled_to(mib: int) -> list[int]:
        cuts = [0]
        for other in beside:
            room = max(1.0, mib * _MIB - other)
            cuts.append(bisect_left(ends, ends[cuts[-1]] + room) - 1)
        return [stop - start for start, stop in pairwise(cuts)]

    sizes = range(int((ends[-1] + max(beside)) / _MIB) + 2)
    return filled_to(bisect_left(sizes, len(layers), key=lambda mib: sum(filled_to(mib))))
