"""When no layout will do: say which came nearest, and what would help."""

from autotune.frameworks.engines.profile import engine
from autotune.jobs.serving.load import fewest_gpus
from autotune.jobs.serving.local.advice import through_llamacpp, what_would_fit
from autotune.jobs.serving.plan import Plan
from autotune.jobs.serving.words import describe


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
        remedy = what_would_fit(plan)
    elif not nearest.prediction.fits and (route := through_llamacpp(plan)):
        remedy = f"{remedy} {route}"
    layout = describe(nearest.layout.settings())
    return f"{headline} With {layout}, the nearest, {nearest.refusal}. {remedy}"
