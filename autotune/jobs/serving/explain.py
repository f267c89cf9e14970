"""Why the layouts rank as they do, in words. Every figure is read off the model's own breakdown."""

from collections.abc import Sequence

from autotune.jobs.serving.layout import batched
from autotune.jobs.serving.planner import Option, Planner, at_capacity
from autotune.jobs.serving.words import describe
from autotune.specs.settings.serving import Sharding

CAUSES = {
    "prefill": "prefilling prompts",
    "weights": "reading weights",
    "ram": "the CPU's work on the weights in RAM",
    "kv_reads": "reading the KV cache",
    "matmuls": "arithmetic",
    "all_reduce": "all-reduces and exchanges",
    "hand_over": "hand-overs between stages",
    "pipeline_wait": "waiting for other stages",
    "overhead": "kernel and engine overhead",
    "queue": "queueing for a place in the batch",
}
_LINKS = {"nvlink": "NVLink", "pcie": "PCIe", "mesh": "the GPUs' direct links"}
_LITTLE_GAIN = 0.5  # of the gain that more GPUs would bring at best


def token_ms(option: Option) -> dict[str, float]:
    """A request's time by cause, spread over its output tokens."""
    tokens = option.job.output_tokens
    return {name: 1e3 * each / tokens for name, each in option.prediction.timing.parts.items()}


def against_runner_up(winner: Option, loser: Option, ratio: float, why: str) -> str:
    what = "capacity" if winner.job.request_rate else "throughput"
    return (
        f"The runner-up is {describe(loser.layout.settings())}, with {ratio:.2f}x the {what}: "
        f"{why}."
    )


def where_time_goes(option: Option, whose: str) -> str:
    parts = token_ms(option)
    total = sum(parts.values())
    first, second = sorted(parts, key=lambda name: -parts[name])[:2]
    return (
        f"{whose} takes {_ms(total)} an output token: {parts[first] / total:.0%} of it is "
        f"{CAUSES[first]} and {parts[second] / total:.0%} {CAUSES[second]}."
    )


def lesson(planner: Planner, table: Sequence[Option]) -> list[str]:
    """Says what tp and pp each do to the smallest replica that fits, with the same batch."""
    plain = [option for option in table if option.layout.attention_dp == 1]
    # Of a split with and without ep, the faster.
    by_speed = sorted((o for o in plain if o.prediction.fits), key=lambda option: option.value)
    fastest = {(option.layout.tp, option.layout.pp): option for option in by_speed}
    fitting = [option for option in plain if option in fastest.values()]
    if not fitting:
        return []
    usable = [option for option in fitting if not option.refusal] or fitting
    size = usable[0].layout.replica_gpus
    smallest = [option for option in usable if option.layout.replica_gpus == size]
    base = max(smallest, key=lambda option: option.value)
    tp, pp = base.layout.tp, base.layout.pp
    load = f"On {_name(base)} with {base.layout.concurrency:,} in flight, a request"
    sentences = [where_time_goes(base, load)]
    # Within a node if possible, since that is the comparison that people make.
    most = max(planner.job.cluster.gpus_per_node, 2 * size)
    splits = [o.layout.sharding for o in fitting if o.layout.replica_gpus <= most]
    if len(same_size := [split for split in splits if split.gpus == size]) > 1:
        widest, *rivals = (_resplit(planner, base, split) for split in same_size)
        sentences.append(_trade(widest, max(rivals, key=lambda option: option.value)))
    if wider := [split for split in splits if split.tp > tp and split.pp == pp]:
        sentences += _tensor_parallelism(base, _resplit(planner, base, max(wider)))
    if deeper := [split for split in splits if split.tp == tp and split.pp > pp]:
        sentences += _pipeline_parallelism(planner, base, max(deeper))
    return sentences


def why_slower(loser: Option, winner: Option) -> str:
    """The one thing that most sets `loser` behind."""
    if loser.refusal and not loser.overloaded:
        return loser.refusal
    ours, theirs = loser.layout, winner.layout
    if ours.gpus < theirs.gpus and loser.value / ours.gpus > winner.value / theirs.gpus:
        return f"it uses only {ours.gpus} of the GPUs"
    if (ours.sharding, ours.replicas) == (theirs.sharding, theirs.replicas):
        size = "smaller" if ours.max_batch < theirs.max_batch else "larger"
        return f"its batch is {size}, {ours.max_batch:,} against {theirs.max_batch:,}"
    if loser.job.request_rate:  # they differ in what they do at their capacity
        loser, winner = at_capacity(loser), at_capacity(winner)
    lost, won = token_ms(loser), token_ms(winner)
    flying, rival = loser.layout.concurrency, winner.layout.concurrency
    cause = max(lost, key=lambda name: lost[name] / flying - won[name] / rival)
    if flying == rival:
        return f"{_ms(lost[cause])} a token goes to {CAUSES[cause]}, against {_ms(won[cause])}"
    shares = [parts[cause] / sum(parts.values()) for parts in (lost, won)]
    return (
        f"{shares[0]:.0%} of its time goes to {CAUSES[cause]}, against {shares[1]:.0%}, "
        f"with {flying:,} sequences in flight against {rival:,}"
    )


def queueing(option: Option) -> str | None:
    """Says so where the KV cache holds fewer sequences than are in flight."""
    layout, capacity = option.layout, option.prediction.memory.kv_capacity
    waiting = layout.concurrency - layout.replicas * capacity
    if waiting <= 0 or capacity > layout.max_batch:
        return None
    return (
        f"The KV cache of a replica holds {capacity:,} sequences, so {waiting:,} of the "
        f"{layout.concurrency:,} in flight wait. That lengthens the time to a first token."
    )


def _resplit(planner: Planner, base: Option, sharding: Sharding, scale: int = 1) -> Option:
    return planner.option(batched(sharding, 1, None, base.layout.concurrency * scale))


def _name(option: Option) -> str:
    return describe(option.layout.settings())


def _tensor_parallelism(base: Option, wider: Option) -> list[str]:
    before, after = token_ms(base), token_ms(wider)
    cause = max(("weights", "kv_reads", "prefill", "matmuls"), key=lambda name: before[name])
    link = _LINKS[wider.job.cluster.gpu.link] if not wider.job.on_cpu else "gloo"
    if wider.layout.tp > wider.job.cluster.gpus_per_node:
        link = "the network"
    return [
        f"Tensor parallelism splits each layer between GPUs that work at the same time. At "
        f"{_name(wider)}, {CAUSES[cause]} falls from {_ms(before[cause])} to "
        f"{_ms(after[cause])}, all-reduces over {link} take {_ms(after['all_reduce'])}, and "
        f"{_ms(after['overhead'])} of overhead remains: {_gain(wider, base)} the throughput."
    ]


def _pipeline_parallelism(planner: Planner, base: Option, sharding: Sharding) -> list[str]:
    times = sharding.pp // base.layout.pp
    deeper, fuller = _resplit(planner, base, sharding), _resplit(planner, base, sharding, times)
    before, after = token_ms(base), token_ms(deeper)
    opening = (
        "Pipeline parallelism splits the layers between GPUs that work one after another, so a "
        f"token still passes through all the weights. At {_name(deeper)}, "
        "reading them takes "
        f"{_ms(after['weights'])} against {_ms(before['weights'])}, and hand-overs "
        f"{_ms(after['hand_over'])}: {_gain(deeper, base)} the throughput"
    )
    if deeper.value / base.value - 1 > _LITTLE_GAIN * (times - 1):
        cause = max(before, key=lambda name: before[name] - after[name])
        because = (
            f"each stage works on its own part of the batch, and {CAUSES[cause]} falls from "
            f"{_ms(before[cause])} to {_ms(after[cause])}"
        )
        if cause == "queue":
            because = "more GPUs have room for the KV cache of more sequences"
        opening += f", because {because}"
    sentences = [f"{opening}."]
    if fuller.prediction.fits and times > 1:
        sentences.append(
            "Throughput is sequences in flight over the time for a token, so a pipeline pays when "
            f"it is given more sequences: with {fuller.layout.concurrency:,} in flight, "
            f"{_name(fuller)} reaches {fuller.value:,.0f} tokens/s, {_gain(fuller, base)} as many."
        )
    return sentences


def _trade(wide: Option, deep: Option) -> str:
    """On a given number of GPUs, more stages mean less tensor parallelism."""
    before, after = token_ms(wide), token_ms(deep)
    return (
        f"On as many GPUs, {_name(deep)} has {_gain(deep, wide)} the "
        f"throughput of {_name(wide)}: its all-reduces take "
        f"{_ms(after['all_reduce'])} against {_ms(before['all_reduce'])}, but its stages work one "
        f"after another, so reading weights takes {_ms(after['weights'])} against "
        f"{_ms(before['weights'])}."
    )


def _gain(option: Option, base: Option) -> str:
    return f"{option.value / base.value:.2f}x"


def _ms(value: float) -> str:
    return (
        f"{value:,.0f} ms"
        if value >= 100
        else f"{value:.1f} ms"
        if value >= 1
        else f"{value:.2g} ms"
    )
