"""What would help: where no layout will do, and for a model that llama.cpp keeps partly in RAM."""

from dataclasses import replace
from math import ceil

from autotune.errors import InvalidInput
from autotune.frameworks.engines.profile import engine
from autotune.frameworks.llamacpp.placement import placed_memory, placement, shares_ram
from autotune.jobs.serving.load import fewest_gpus
from autotune.jobs.serving.local.job import ENGINE
from autotune.jobs.serving.local.space import LEAST_CONTEXT
from autotune.jobs.serving.plan import Plan, make_plan
from autotune.jobs.serving.planner import Option, Planner, ranked
from autotune.jobs.serving.request import read_request
from autotune.jobs.serving.words import describe
from autotune.specs.models.gguf_types import file_type
from autotune.specs.settings.serving import Job

_USUAL_TYPES = ("q8_0", "q6_k", "q4_k_m", "q3_k_m", "q2_k")
_NARROWER = 0.85  # of the bits, or less
_LONG_CONTEXT = 32768
_LEAST_GAIN = 1.02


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
