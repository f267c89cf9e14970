"""Why the layouts rank as they do and what would help, read off the model's own breakdowns."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

from autotune.errors import InvalidInput
from autotune.frameworks.engines.memory import step_tokens
from autotune.frameworks.engines.profile import engine
from autotune.frameworks.llamacpp.placement import placed_memory, placement, shares_ram
from autotune.jobs.serving.layout import batched, describe
from autotune.jobs.serving.local.job import ENGINE
from autotune.jobs.serving.local.space import LEAST_CONTEXT
from autotune.jobs.serving.plan import Plan, make_plan
from autotune.jobs.serving.planner import Option, Planner, at_capacity, fewest_gpus, ranked
from autotune.jobs.serving.space import read_request
from autotune.specs.models.gguf_types import file_type
from autotune.specs.settings.serving import Job, Sharding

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

_USUAL_TYPES = ("q8_0", "q6_k", "q4_k_m", "q3_k_m", "q2_k")
_NARROWER = 0.85  # of the bits, or less
_LONG_CONTEXT = 32768
_LEAST_GAIN = 1.02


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
    steps = [step_tokens(loser.job, each.sharding) for each in (ours, theirs)]
    if steps[0] != steps[1] and _name(loser) == _name(winner):
        return f"it takes {steps[0]:,} tokens in a pass, against {steps[1]:,}"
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


def why_no_answer(plan: Plan) -> str:
    nearest, job = plan.options[0], plan.job
    headline = "No layout fits."
    remedy = "Add GPUs, shorten the requests, or quantise the weights (--precision)."
    if job.gpu_memory_utilization:
        remedy = "Raise --gpu-memory-utilization, add GPUs, or shorten the requests."
    if nearest.prediction.fits:
        headline = "No layout keeps the latency limits."
        remedy = "Raise the limit, lower the concurrency, or quantise the weights."
    space, concurrency = plan.request.space, plan.group(nearest)
    enough = None if job.on_cpu else fewest_gpus(plan.planner, space, concurrency)
    if enough and enough[0] > job.cluster.gpus:
        gpus, option = enough
        remedy = f"It would take {gpus:,} GPUs, as {describe(option.layout.settings())}. {remedy}"
    if not nearest.prediction.fits and engine(job.engine).offloads:
        remedy = _what_would_fit(plan)
    elif not nearest.prediction.fits and (route := _through_llamacpp(plan)):
        remedy = f"{remedy} {route}"
    layout = describe(nearest.layout.settings())
    return f"{headline} With {layout}, the nearest, {nearest.refusal}. {remedy}"


def what_would_help(plan: Plan, option: Option) -> list[str]:
    """Each change is searched anew, since it also moves layers between the GPU and the RAM."""
    job, layout = option.job, option.layout
    memory = placed_memory(job, layout.sharding, layout.max_batch)
    changes = dict(_narrower(job)[:1]) | _shorter(job)
    if placement(job, layout.sharding).offloads and not shares_ram(job):
        faster = replace(job, ram_gb_per_second=2 * (job.ram_gb_per_second or 0))
        changes["RAM twice as fast"] = faster
    if job.longest_tokens < _LONG_CONTEXT <= (job.model.max_seq_len or 0):
        changes[f"a context of {_LONG_CONTEXT:,} tokens"] = replace(
            job, max_model_len=_LONG_CONTEXT
        )
    best = _best(plan, job, option) or option  # trials may have chosen another
    ratios = {
        name: other.value / best.value
        for name, changed in changes.items()
        if (other := _best(plan, changed, option))
    }
    told = [
        f"{ratio:.2f}x with {name}"
        for name, ratio in ratios.items()
        if ratio > _LEAST_GAIN or changes[name].longest_tokens > job.longest_tokens
    ]
    ram = f"It takes {memory.ram_gib:,.3g} GiB of RAM"
    ram += "." if shares_ram(job) else ", and more would buy no speed."
    sentences = [f"{_where(option)} {ram}"]
    return sentences + ([f"Predicted speed: {'; '.join(told)}."] if told else [])


def _what_would_fit(plan: Plan) -> str:
    """Returns the changes that would each make room, where no placement fits."""
    job, nearest = plan.job, plan.options[0]
    memory = placed_memory(job, nearest.layout.sharding, nearest.layout.max_batch)
    fitting = (each for each in _narrower(job) if _best(plan, each[1], nearest))
    changes = dict(filter(None, [next(fitting, None)])) | _shorter(job)
    if memory.ram_gib > memory.ram_limit_gib and not shares_ram(job):
        gib = ceil(memory.ram_gib / memory.ram_limit_gib * job.cluster.node_memory_gib) + 1
        gpu = replace(job.cluster.gpu, memory_gib=gib) if job.on_cpu else job.cluster.gpu
        more = replace(job.cluster, node_memory_gib=gib, gpu=gpu)
        changes[f"{gib:,} GiB of RAM"] = replace(job, cluster=more)
    ways = [
        f"with {name} ({_speed(option)})"
        for name, changed in changes.items()
        if (option := _best(plan, changed, nearest))
    ]
    if plan.request.pins.keys() & {"gpu_layers", "cpu_moe_layers"}:
        ways.append("perhaps with gpu_layers and cpu_moe_layers left to the search")
    return f"It would fit {' or '.join(ways)}." if ways else "Take a smaller model."


def _through_llamacpp(plan: Plan) -> str | None:
    """Returns how llama.cpp would serve, on the same machine, what another engine cannot."""
    job = plan.job
    narrow = job.checkpoint_precision == "mxfp4"
    precision = "mxfp4" if narrow else "q4_k_m"
    dropped = ("gpu_memory_utilization", "kv_precision", "weight_bits", "async_scheduling")
    values = {key: value for key, value in plan.request.values.items() if key not in dropped}
    values |= {key: plan.request.pins[key] for key in plan.request.pins.keys() & {"concurrency"}}
    if job.cluster.nodes > 1:
        return None
    values |= {"engine": ENGINE, "precision": precision, "gpu": job.cluster.gpu.name}
    try:
        request = read_request(values, job.cluster.detected)
        option = make_plan(request).winner()
    except InvalidInput:
        return None
    if not option:
        return None
    layout = option.layout
    ram_gib = placed_memory(option.job, layout.sharding, layout.max_batch).ram_gib
    return (
        f"llama.cpp would run it here ({describe(layout.settings())}; {ram_gib:,.3g} GiB of RAM; "
        f"{_speed(option)}): use --engine {ENGINE} --precision {precision}."
    )


def _where(option: Option) -> str:
    job, layout = option.job, option.layout
    first, blocks = placement(job, layout.sharding).first_on_gpu, job.shape.layers
    gpus = "the GPU" if layout.replica_gpus == 1 else f"{layout.replica_gpus} GPUs"
    if first >= blocks:
        return "The CPU runs every layer."
    where = f"{blocks - first} of the {blocks} layers" if first else f"All {blocks} layers"
    moved = max(0, layout.cpu_moe_layers - first)
    experts = f", but the experts of {moved} of them stay in RAM" if moved else ""
    return f"{where} are on {gpus}{experts}."


def _speed(option: Option) -> str:
    return f"about {option.value:,.3g} tokens/s"


def _narrower(job: Job) -> list[tuple[str, Job]]:
    """Experts that were trained in MXFP4 stay so in a file of any type."""
    if "mxfp4" in (job.checkpoint_precision, job.precision):
        return []
    most, model = _NARROWER * file_type(job.precision).bits, replace(job.model, gguf=None)
    return [
        (f"a {name} file", replace(job, model=model, precision=name, file_gib=None))
        for name in _USUAL_TYPES
        if file_type(name).bits <= most
    ]


def _shorter(job: Job) -> dict[str, Job]:
    context = max(LEAST_CONTEXT, job.longest_request or job.sequence_tokens)
    if context >= job.longest_tokens:
        return {}
    return {f"a context of {context:,} tokens": replace(job, max_model_len=context)}


def _best(plan: Plan, job: Job, like: Option) -> Option | None:
    """Returns the best layout of a changed job, under the load of `like`."""
    planner = Planner(job, like.constants, like.profile, job.request_rate)
    load = {} if job.request_rate else {"concurrency": [like.layout.concurrency]}
    options = ranked(planner.options(plan.request.space | load)[0])
    return next((option for option in options if option.can_win), None)
