"""The placements that are worth predicting, and the context that they are planned for."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from autotune.frameworks.llamacpp.placement import placed_memory, placement, shares_ram
from autotune.specs.settings.serving import Job, Sharding

Space = Mapping[str, Sequence[int]]

LEAST_CONTEXT = 4096  # llama.cpp's own --fit never goes below it
_USUAL_MICRO_BATCH = 512
_MICRO_BATCHES = (256, 512, 1024, 2048, 4096)
LOADS = (1, 8, 64)  # where the load is left to the search
_SPARE_GIB = 0.5  # of a GPU, for the error of the prediction
_FIT_SPARE_GIB = 1.0  # what --fit leaves, and so does a context that nobody asked for
_RAM_SHARE_FOR_CONTEXT = 0.5


def placements(job: Job, space: Space, gpus: int) -> list[Sharding]:
    """For each number of cards and each micro-batch, returns the one with the most on the GPUs.

    No published run checks llama.cpp's tensor split, so `tp` is taken only where it is asked for.
    """
    batches = space.get("max_batch") or space.get("concurrency") or LOADS
    cards = range(1, min(gpus, job.cluster.gpus_per_node, job.shape.layers) + 1)
    found = set[Sharding]()
    for tp, batch in product(space.get("tp", [1]), batches):
        for pp in space.get("pp") or (cards if tp == 1 else [1]):
            for sharding in _on_cards(job, space, Sharding(tp, pp), batch):
                threads: Sequence[int | None] = space.get("threads") or [None]
                threads = threads if placement(job, sharding).offloads else threads[-1:]
                found.update(sharding._replace(threads=count) for count in threads)
    return sorted(found)


def _on_cards(job: Job, space: Space, split: Sharding, batch: int) -> Iterator[Sharding]:
    """A larger micro-batch copies the weights in RAM less often, but takes room from the layers."""

    def filled(tokens: int) -> list[Sharding]:
        return _filled(job, space, split._replace(max_batched_tokens=tokens), batch)

    sizes = space.get("max_batched_tokens") or [_USUAL_MICRO_BATCH]
    offloads = any(placement(job, each).offloads for each in filled(_USUAL_MICRO_BATCH))
    if offloads and not job.on_cpu and "max_batched_tokens" not in space:
        longest = max(_USUAL_MICRO_BATCH, *(each.input_tokens for each in job.lengths))
        sizes = [size for size in _MICRO_BATCHES if size < 2 * longest]
    for size in sizes:
        yield from filled(size)


def _filled(
    job: Job, space: Space, split: Sharding, batch: int, spare_gib: float = _SPARE_GIB
) -> list[Sharding]:
    """Experts leave the GPUs first, since a token reads only a few of them. Whole layers follow."""
    blocks = job.model.architecture.layers
    every, experts = 0 if job.on_cpu else blocks + 1, job.shape.is_moe and not job.on_cpu

    def has_room(sharding: Sharding) -> bool:
        memory = placed_memory(job, sharding, batch)
        return memory.gpu_gib + spare_gib <= memory.limit_gib

    def fits(sharding: Sharding) -> bool:
        return placed_memory(job, sharding, batch).share_with(batch) <= 1

    found = []
    free: Sequence[int | None] = [None]
    pins = [space.get(key) or free for key in ("gpu_layers", "cpu_moe_layers")]
    for layers, moved in product(*pins):
        counts = [layers] if layers is not None else range(every, -1, -1)
        moves = [moved] if moved is not None else range(blocks + 1 if experts else 1)
        steps = [(counts[0], each) for each in moves] + [(each, moves[-1]) for each in counts[1:]]
        ordered = [split._replace(gpu_layers=n, cpu_moe_layers=m) for n, m in steps]
        chosen = ordered[min(len(ordered) - 1, bisect_left(ordered, True, key=has_room))]
        # Where that overfills the RAM, the GPU's spare room has to be used too.
        found.append(chosen if fits(chosen) else next(filter(fits, ordered), chosen))
    return found


def default_context(job: Job, most_cards: int, slots: int = 1) -> int:
    """Returns the longest that costs no speed, up to the model's own.

    It doubles while the whole model still fits on the fewest cards that hold it.
    """
    own = job.model.max_seq_len or LEAST_CONTEXT
    context = max(job.longest_tokens, min(own, LEAST_CONTEXT))

    def fits(cards: int, tokens: int) -> bool:
        memory = placed_memory(replace(job, max_model_len=tokens), Sharding(pp=cards), slots)
        if job.on_cpu or shares_ram(job):
            share = memory.kv_pool_gib / max(1e-9, memory.limit_gib - sum(memory.held))
            return memory.share_with(slots) <= 1 and share <= _RAM_SHARE_FOR_CONTEXT
        return memory.gpu_gib + _FIT_SPARE_GIB <= memory.limit_gib

    cards = next((n for n in range(1, most_cards + 1) if fits(n, context)), None)
    while cards and context < own and fits(cards, longer := min(own, 1 << context.bit_length())):
        context = longer
    return context


def as_launched(job: Job, line: Mapping[str, Any]) -> dict[str, Any]:
    """Adds what llama-server chooses for itself where a user's line leaves it out.

    It takes all the GPUs, and its --fit moves weights to RAM until a GiB of each is free.
    """
    values = {"pp": 1 if line.get("tp", 1) > 1 else job.cluster.ranks_per_node, **line}
    values.setdefault("max_batched_tokens", _USUAL_MICRO_BATCH)
    if values.keys() & {"gpu_layers", "cpu_moe_layers"}:
        return {"gpu_layers": 0 if job.on_cpu else job.shape.layers + 1} | values
    split = Sharding(
        values.get("tp", 1), values["pp"], max_batched_tokens=values["max_batched_tokens"]
    )
    (fitted,) = _filled(job, {}, split, values.get("max_batch", 1), _FIT_SPARE_GIB)
    return values | {"gpu_layers": fitted.gpu_layers, "cpu_moe_layers": fitted.cpu_moe_layers}
