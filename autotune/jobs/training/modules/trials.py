"""Measures a module's layout: in the built-in trainer, or by the user's command or function."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.logs import Step
from autotune.frameworks.targets import export_placeholders
from autotune.jobs.planning.slots import slots_for
from autotune.jobs.training.command_trials import CommandTrials
from autotune.jobs.training.method import Method
from autotune.jobs.training.modules.job import ModuleJob, config_of
from autotune.jobs.training.problem import in_samples_per_second
from autotune.jobs.training.steps import StepTimes
from autotune.jobs.training.trials import STEPS, WARMUP
from autotune.specs.settings.training import Layout
from autotune.trials.classify import missing
from autotune.trials.command import Resources, Workload
from autotune.trials.context import Slot, TrialContext
from autotune.trials.function import call_function
from autotune.trials.launcher import Launcher
from autotune.trials.limit import with_limit
from autotune.trials.outcome import Outcome
from autotune.tuning.problem import Runner, Settings
from autotune.tuning.running import RunOptions

_START_SECONDS = 900  # to import, and to build the module

Planned = Callable[[Settings], tuple[Layout, float]]  # gives the layout, and a step's seconds


def held_settings(method: Method, unset: Mapping[str, Any], job: ModuleJob) -> dict[str, Any]:
    """Returns pins for what the user's command has no placeholder for."""
    if names := sorted(method.placeholders & export_placeholders().keys()):
        raise InvalidInput(
            f"{{{names[0]}}} is made for a transformer. With a module of your own, use "
            "placeholders such as {micro_batch}, {zero} and {recompute}."
        )
    reached = method.placeholders
    held = {key: values for key, values in unset.items() if key not in reached}
    if "zero" in reached and "framework" not in reached:
        held["framework"] = ["deepspeed"]
    if not reached & {"micro_batch", "accumulation"}:
        held["micro_batch"] = [job.global_batch // job.cluster.gpus]
    return held


def runner(method: Method, job: ModuleJob, options: RunOptions, planned: Planned) -> Runner:
    """Its trials give samples a second."""
    launcher, cluster, asked = options.open_launcher(), job.cluster, method.trials
    if method.is_built_in and not launcher.remote and sys.platform != "linux":
        raise InvalidInput("Trials with ranks need Linux. Use --trials 0 to predict only.")
    steps, warmup = asked.steps or STEPS, asked.warmup or WARMUP
    own = method.command and CommandTrials(method.command, launcher, asked, steps, warmup)
    per_node = cluster.gpus_per_node if launcher.remote or not job.on_cpu else None
    resources = Resources(ranks=cluster.gpus, ranks_per_node=per_node, device=cluster.device)

    def step_seconds(settings: Settings, context: TrialContext) -> Outcome:
        layout, seconds = planned(settings)
        if method.measure:
            config = job.config | layout.settings()
            return call_function(
                method.measure, config, "step_seconds", positive=True, folder=context.folder
            )
        offloads = layout.offload != "none" and not job.on_cpu
        needs = replace(resources, threads=layout.threads, exclusive=offloads)
        if options.trial_timeout is None:
            context = with_limit(context, _START_SECONDS, (warmup + steps) * seconds)
        if own:
            return own.measure(job, layout, needs, context)
        spec = {"config": config_of(job, layout), "builder": job.model.builder.spec()}
        spec |= {"steps": steps, "warmup": warmup}  # type: ignore[dict-item]
        return _built_in(launcher, spec, cluster.memory_limit, needs, context)

    runner = Runner(
        measure=step_seconds,
        slots=lambda n: [Slot()] * n if method.measure else slots_for(launcher, n, resources),
        cancel=launcher.cancel,
        close=launcher.close,
    )
    return in_samples_per_second(runner, lambda settings: job.global_batch)


def _built_in(
    launcher: Launcher,
    spec: dict[str, Any],
    limit_gib: float | None,
    resources: Resources,
    context: TrialContext,
) -> Outcome:
    times, memory = StepTimes(spec["steps"], 0, context.report), {}

    def on_event(event: dict[str, Any]) -> bool:
        if "step" in event:
            times.add(Step(number=event["step"], seconds=event["seconds"]), warmup=event["warmup"])
        elif "peak_memory_gib" in event:
            memory.update({key: gib for key, gib in event.items() if key.endswith("_gib") and gib})
        return times.too_slow

    workload = Workload(module="autotune.workloads.module", spec=spec, memory_limit_gib=limit_gib)
    finished = launcher.run_workload(workload, context, resources, on_event)
    if failed := times.failure(finished):
        return failed
    return times.outcome(memory, finished) if times.seen_any else missing(finished, "a step")
