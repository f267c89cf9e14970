"""The layouts of a module that a search looks at, and the estimate of one."""

from collections import Counter
from collections.abc import Mapping
from importlib.util import find_spec
from itertools import product
from math import isqrt
from typing import Any

from autotune.errors import InvalidInput, missing_extra
from autotune.jobs.planning.plan import BasePlan
from autotune.jobs.planning.request import Reader, Request, pinned
from autotune.jobs.training import estimate as transformers
from autotune.jobs.training.constants import CONSTANTS
from autotune.jobs.training.modules.job import (
    LAYOUT_KEYS,
    STRATEGIES,
    ModuleJob,
    layout_from,
    resolve_job,
)
from autotune.jobs.training.modules.predict import Predictor
from autotune.jobs.training.option import preference
from autotune.jobs.training.plan import Plan
from autotune.jobs.training.traced import traced_plan
from autotune.jobs.training.traced_prediction import not_starting
from autotune.jobs.training.tracing.process import Tracer
from autotune.jobs.training.tracing.record import NoTrace
from autotune.jobs.training.tracing.settings import Tracing
from autotune.specs.inputs.columns import IGNORED_KEYS
from autotune.specs.inputs.files import AnyPath
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.inputs.values import reject_unknown
from autotune.specs.settings.job import Profile
from autotune.specs.settings.training import Layout

_READER = Reader(job_keys=(), layout=Layout, layout_from=layout_from)


def make_plan(job: ModuleJob, values: Mapping[str, Any], held: Mapping[str, Any]) -> Plan:
    """`held` are pins for the settings that the user's command cannot be told."""
    profile = stated(Profile, values).get("profile")
    constants, settings = CONSTANTS.load(profile), declared(Layout)
    pins = {key: pinned(settings[key], values[key]) for key in LAYOUT_KEYS if key in values}
    if "layouts" in values:
        listed, notes = _READER.listed(values["layouts"], lambda changes: [job], pins)
        layouts = [layout for _, layout in listed]
    else:
        layouts, notes = _layouts(job, {**held, **pins}), ()
    baseline = None
    if "baseline" in values:
        given = _READER.baseline(values["baseline"], ("dp", "accumulation", "threads"))
        baseline = layout_from(given, job)
    with Tracer() as tracer:
        predictor = Predictor(tracer, job, constants, layouts)
        if not predictor.job.model.blocks:  # then there is nothing to recompute
            layouts = [each for each in layouts if each.recompute == "none"] or layouts
        request: Any = Request(
            values={},
            jobs=(predictor.job,),
            pins=pins,
            space={},
            constants=constants,
            profile=profile,
            notes=notes,
        )
        plan: Plan = BasePlan(
            request=request,
            options=sorted((predictor.option(each, profile) for each in layouts), key=preference),
            invalid=Counter(),
            baseline=predictor.option(baseline, profile) if baseline else None,
        )
        if stated(Tracing, values).get("trace", True):
            return traced_plan(plan, predictor.traced, lambda job, layout: None)
        return plan


def _layouts(job: ModuleJob, pins: Mapping[str, list[Any]]) -> list[Layout]:
    each = job.global_batch // job.cluster.gpus
    small = [size for size in range(1, isqrt(each) + 1) if each % size == 0]
    sizes = pins.get("micro_batch") or sorted({*small, *(each // size for size in small)})
    names = pins.get("framework") or ["torch", *["deepspeed"] * bool(find_spec("deepspeed"))]
    if "deepspeed" in names and not find_spec("deepspeed"):
        raise InvalidInput(f"A module on DeepSpeed needs {missing_extra('deepspeed')}.")
    single = {key: values[0] for key, values in pins.items()}
    found = []
    for name, size, recompute, threads in product(
        names, sizes, ("none", "full"), pins.get("threads", [None])
    ):
        for zero, offload in STRATEGIES.get(name, ()) if each % size == 0 else ():
            # One rank has nothing to shard over, and a CPU rank nowhere to offload to.
            idle = job.cluster.gpus == 1 and zero > 0 if offload == "none" else job.on_cpu
            if idle and not pins.keys() & {"zero", "offload", "framework"}:
                continue
            chosen = {"zero": zero, "offload": offload, "recompute": recompute, "threads": threads}
            layout = layout_from(chosen | {"framework": name, "micro_batch": size}, job)
            if all(getattr(layout, key) in values for key, values in pins.items()):
                found.append(layout)
    return found or [layout_from(single, job)]  # which says why the pins allow none


def estimate(values: Mapping[str, Any], profile: AnyPath | None = None) -> dict[str, Any]:
    reject_unknown(values, (*transformers.KEYS, *IGNORED_KEYS))
    job = resolve_job(values)
    layout, warnings = layout_from(values, job), []
    with Tracer() as tracer:
        predictor = Predictor(tracer, job, CONSTANTS.load(profile), [layout])
        option: Any = predictor.option(layout, profile)
        traced = predictor.traced(option)
    if not isinstance(traced, NoTrace):
        option = traced
    elif traced.fails:
        option = not_starting(option, traced.reason)
    else:
        warnings.append(f"Only one rank could be traced, and not this layout: {traced.reason}.")
    return {
        **option.config(),
        "basis": "predicted",
        **option.figures(),
        "module": predictor.job.model.evidence(),
        "memory_limit_gib": job.cluster.gpu.memory_gib,
        "assumptions": [*job.cluster.assumptions, *job.notes],
        "warnings": warnings,
    }
