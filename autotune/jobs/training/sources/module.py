"""The source for a user's own PyTorch module, whose layouts are predicted from traces of it."""

import hashlib
import os
from collections.abc import Mapping
from importlib.util import find_spec
from itertools import product
from math import isqrt
from pathlib import Path
from typing import Any

from autotune.errors import InvalidInput, missing_extra
from autotune.frameworks.export import Export
from autotune.frameworks.targets import export_placeholders
from autotune.jobs.planning.clusters import cells_of
from autotune.jobs.planning.ranking import Ranking
from autotune.jobs.planning.request import Reader, Request, digest, pinned
from autotune.jobs.training import estimate as described
from autotune.jobs.training.constants import CONSTANTS
from autotune.jobs.training.method import BuiltIn, Method, OnRanks, UserCommand
from autotune.jobs.training.option import Option, bare_prediction
from autotune.jobs.training.plan import Plan, plan_of
from autotune.jobs.training.problem import Identity
from autotune.jobs.training.search import Query, Source, Values
from autotune.jobs.training.sources.module_export import export_for
from autotune.jobs.training.sources.module_job import (
    LAYOUT_KEYS,
    STRATEGIES,
    ModuleJob,
    config_of,
    layout_from,
    read_config,
    resolve_job,
)
from autotune.jobs.training.sources.module_predict import ModuleOption, Predictor
from autotune.jobs.training.traced import not_starting, traced_plan
from autotune.jobs.training.tracing.process import Tracer
from autotune.jobs.training.tracing.record import NoTrace
from autotune.jobs.training.words import describe_layout
from autotune.specs.inputs.builder import resolve_builder
from autotune.specs.inputs.columns import IGNORED_KEYS
from autotune.specs.inputs.files import AnyPath, read_bytes
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.inputs.values import reject_unknown
from autotune.specs.settings.budget import Budget
from autotune.specs.settings.job import Profile
from autotune.specs.settings.training import Job, Layout
from autotune.trials.command import Workload
from autotune.trials.context import TrialContext
from autotune.tuning.problem import Runner, Settings
from autotune.tuning.running import RunOptions
from autotune.tuning.storage.studies import Record

_READER = Reader(job_keys=(), layout=Layout, layout_from=layout_from)
# What the user's command is taken to do about a setting that it has no placeholder for.
_UNSET: dict[str, list[Any]] = {
    "zero": [0],
    "offload": ["none"],
    "recompute": ["none"],
    "framework": ["torch"],
}


class TracedModule(Source):
    name = "module"

    def method_for(self, asked: Method) -> Method:
        return _BuiltInLoop(asked.trials, asked.given) if asked.ran == "builtin" else asked

    def plan(self, query: Query) -> Plan:
        values = query.values
        others = (key for key in ("space", "baseline_log", *declared(Budget)) if key in values)
        if other := next(others, None):
            raise InvalidInput(f"{other} does not apply to a module of your own.")
        if cells_of(values):
            raise InvalidInput("A module of your own is planned for one cluster at a time.")
        job = resolve_job(values, detect=query.options.launcher == "local")
        profile = stated(Profile, values).get("profile")
        constants, settings = CONSTANTS.load(profile), declared(Layout)
        pins = {key: pinned(settings[key], values[key]) for key in LAYOUT_KEYS if key in values}
        held = _held_settings(query.method, job)
        if "layouts" in values:
            listed, notes = _READER.listed(values["layouts"], lambda changes: [job], pins)
            layouts = [layout for _, layout in listed]
        else:
            layouts, notes = _layouts(job, held | pins), ()
        baseline = None
        if "baseline" in values:
            given = _READER.baseline(values["baseline"], ("dp", "accumulation", "threads"))
            baseline = layout_from(given, job)
        with Tracer() as tracer:
            predictor = Predictor(tracer, job, constants, layouts)
            if not predictor.job.module.blocks:  # then there is nothing to recompute
                layouts = [each for each in layouts if each.recompute == "none"] or layouts
            request = Request[Job, Layout](
                jobs=(predictor.job,), pins=pins, constants=constants, profile=profile, notes=notes
            )
            plan = plan_of(
                request,
                [predictor.option(each, profile) for each in layouts],
                predictor.option(baseline, profile) if baseline else None,
            )
            if query.trace is False:
                return plan
            return traced_plan(plan, predictor.traced, lambda job, layout: None)

    def plan_of_winner(self, config: Values, settings: Settings, detect: bool) -> Plan:
        job, layout = read_config(config)
        prediction = bare_prediction(config["evidence"]["figures"]["step_seconds"])
        request = Request[Job, Layout](jobs=(job,), constants=CONSTANTS.load(None))
        return plan_of(request, [ModuleOption(job, layout, prediction)])

    def runner_for(self, record: Record, options: RunOptions) -> tuple[Runner, Settings]:
        if record.job["measured_by"] == BuiltIn.name:  # which runs the user's file: is it there?
            builder = read_config(record.config or {})[0].module.builder
            resolve_builder(f"{builder.file}:{builder.function}")
        return super().runner_for(record, options)

    def identity(self, plan: Plan) -> Identity:
        job = _module_job(plan.job)
        builder = job.module.builder
        asked = {"source_digest": builder.digest, "pins": dict(plan.request.pins)}
        asked["layouts"] = digest(sorted(str(plan.trial_settings(o)) for o in plan.options))
        folder = Path(builder.file).parent
        files = {
            os.path.relpath(file, folder): hashlib.sha256(read_bytes(file)).hexdigest()[:12]
            for file in job.module.imported
        }
        return Identity(Path(builder.file).stem.strip("<>"), job.config | asked, files)

    def evidence(self, ranking: Ranking[Option]) -> dict[str, Any]:
        job = _module_job(ranking.plan.job)
        assumptions = [*job.cluster.assumptions, *job.notes]
        return {"module": job.module.evidence(), "assumptions": assumptions, "comparison": []}

    def why_no_answer(self, plan: Plan) -> str:
        smallest = plan.options[0]
        name, reason = describe_layout(plan.settings(smallest)), smallest.prediction.reason
        return f"No layout of {plan.job.model.name} runs. The nearest, {name}, {reason}."

    def export(self, config: Values, target: str | None) -> Export:
        return export_for(config, target)


SOURCE = TracedModule()


class _BuiltInLoop(BuiltIn):
    """Our own training loop around the user's module. It runs every layout, in whole steps."""

    def refusal(self, option: Option) -> str | None:
        return OnRanks.refusal(self, option)

    def notes(self, option: Option) -> list[str]:
        return []

    def shortened(self, job: Job, layout: Layout) -> tuple[Job, Layout]:
        return job, layout

    def workload(self, job: Job, layout: Layout, context: TrialContext) -> Workload:
        job = _module_job(job)
        spec = {
            "config": config_of(job, layout),
            "builder": job.module.builder.spec(),
            "steps": self.steps,
            "warmup": self.warmup,
        }
        limit_gib = job.cluster.memory_limit
        return Workload(module="autotune.workloads.module", spec=spec, memory_limit_gib=limit_gib)


def _module_job(job: Job) -> ModuleJob:
    assert isinstance(job, ModuleJob)
    return job


def _held_settings(method: Method, job: ModuleJob) -> dict[str, list[Any]]:
    """Returns pins for what the user's command has no placeholder for."""
    if not isinstance(method, UserCommand):
        return {}
    reached = method.placeholders
    if names := sorted(reached & export_placeholders().keys()):
        raise InvalidInput(
            f"{{{names[0]}}} is made for a transformer. With a module of your own, use "
            "placeholders such as {micro_batch}, {zero} and {recompute}."
        )
    held = {key: values for key, values in _UNSET.items() if key not in reached}
    if "zero" in reached and "framework" not in reached:
        held["framework"] = ["deepspeed"]
    if not reached & {"micro_batch", "accumulation"}:
        held["micro_batch"] = [job.global_batch // job.cluster.gpus]
    return held


def _layouts(job: ModuleJob, pins: Mapping[str, list[Any]]) -> list[Layout]:
    each = job.global_batch // job.cluster.gpus
    small = [size for size in range(1, isqrt(each) + 1) if each % size == 0]
    sizes = pins.get("micro_batch") or sorted({*small, *(each // size for size in small)})
    names = pins.get("framework") or (
        ["torch", "deepspeed"] if find_spec("deepspeed") else ["torch"]
    )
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
    reject_unknown(values, (*described.KEYS, *IGNORED_KEYS))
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
        "module": predictor.job.module.evidence(),
        "memory_limit_gib": job.cluster.gpu.memory_gib,
        "assumptions": [*job.cluster.assumptions, *job.notes],
        "warnings": warnings,
    }
