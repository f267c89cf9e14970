"""How a training layout is measured: by the built-in workload, a command or a function.

The metric is wall-clock seconds per optimizer step.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.builtin import runs_on_deepspeed
from autotune.frameworks.logs import Step
from autotune.frameworks.targets import write_exports
from autotune.jobs.planning.slots import has_gpus, slots_for
from autotune.jobs.training.command_trials import CommandTrials
from autotune.jobs.training.constants import CONSTANTS
from autotune.jobs.training.plan import Option
from autotune.jobs.training.predict import predict
from autotune.jobs.training.steps import StepTimes
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.settings.training import Job, Layout, Trials
from autotune.trials.classify import missing
from autotune.trials.command import Resources, Workload
from autotune.trials.context import Slot, TrialContext
from autotune.trials.function import call_function
from autotune.trials.launcher import Launcher
from autotune.trials.limit import with_limit
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Runner, Settings

STEPS = 6
WARMUP = 2  # the first step allocates the optimizer's state
_START_SECONDS = 900  # to import, to build or load the model, and to compile
_SHORT_STEP_SECONDS = 2.0  # a shorter one would save little, and its noise would be multiplied
_LEAST_ROUNDS = 4  # of `pp` micro-batches: two to fill a pipeline, and two at its steady pace
_TOO_WIDE_TO_OVERLAP = (
    "Its threads needed the whole machine, so no trial ran beside it. "
    "Lower --threads to use --jobs."
)


def function_runner(
    option_of: Callable[[Settings], Option], function: Callable[[dict[str, Any]], Any]
) -> Runner:
    def run(settings: Settings, context: TrialContext) -> Outcome:
        config = option_of(settings).config()
        return call_function(function, config, "step_seconds", positive=True, folder=context.folder)

    return Runner(measure=run, slots=lambda jobs: [Slot()] * jobs)


def process_runner(
    option_of: Callable[[Settings], Option],
    cluster: Cluster,
    launcher: Launcher,
    command: Sequence[str] | None,
    asked: Trials,
    trial_timeout: float | None,
) -> Runner:
    """Without the user's `trial_timeout`, each trial's limit follows from its prediction."""
    if not launcher.remote and sys.platform != "linux" and (command is None or cluster.gpus > 1):
        raise InvalidInput("Trials with ranks need Linux. Use --trials 0 to predict only.")
    steps, warmup = asked.steps or STEPS, asked.warmup or WARMUP
    own = CommandTrials(command, launcher, asked, steps, warmup) if command else None
    built_in = _BuiltInTrials(launcher, steps, warmup)
    # Without a scheduler, CPU ranks all run here, however many nodes they stand for.
    per_node = cluster.gpus_per_node if launcher.remote or cluster.device == "cuda" else None
    resources = Resources(ranks=cluster.gpus, ranks_per_node=per_node, device=cluster.device)
    # With no GPU on this machine, the user's command can only be reaching for another one.
    elsewhere = bool(command) and cluster.device == "cuda" and not (launcher.remote or has_gpus())

    def run(settings: Settings, context: TrialContext) -> Outcome:
        option = option_of(settings)
        job, layout = option.job, option.layout
        # An offloaded optimizer competes for the host's memory and its bandwidth.
        offloads = layout.offload != "none" and cluster.device == "cuda" and not elsewhere
        needs = replace(resources, threads=layout.threads, exclusive=offloads)
        whole = layout.accumulation
        if not own:
            job, layout = _shortened(job, layout, asked.timed_micro_batches)
        if trial_timeout is None:
            seconds = (warmup + steps) * _predicted_seconds(job, layout)
            context = with_limit(context, _START_SECONDS, seconds)
        if own:
            outcome = own.measure(job, layout, needs, context)
        else:
            outcome = built_in.measure(job, layout, whole, needs, context)
        figures = dict(outcome.figures)
        if peak_gib := figures.get("peak_memory_gib"):
            figures["memory_share"] = peak_gib / (cluster.memory_limit or cluster.gpu.memory_gib)
        if (
            context.slot.cpus
            and not offloads
            and needs.ranks * needs.threads > len(context.slot.cpus)
        ):
            figures["warnings"] = [*figures.get("warnings", ()), _TOO_WIDE_TO_OVERLAP]
        return replace(outcome, figures=figures)

    return Runner(
        measure=run,
        slots=lambda jobs: [Slot()] * jobs if elsewhere else slots_for(launcher, jobs, resources),
        cancel=launcher.cancel,
        close=launcher.close,
    )


def _predicted_seconds(job: Job, layout: Layout) -> float:
    """With the shipped constants, so that a new profile does not change how a layout is timed."""
    return predict(job, layout, CONSTANTS.load(None)).step_seconds


def _shortened(job: Job, layout: Layout, asked: int | None) -> tuple[Job, Layout]:
    """Returns the run with only as many micro-batches as are worth timing."""
    whole, pp = layout.accumulation, layout.pp
    wanted = asked or whole * _SHORT_STEP_SECONDS / _predicted_seconds(job, layout)
    count = pp * max(_LEAST_ROUNDS, ceil(wanted / pp))
    if count * (1 if asked else 2) > whole:
        return job, layout
    batch = layout.dp * layout.micro_batch * count
    return replace(job, global_batch=batch), replace(layout, accumulation=count)


class _BuiltInTrials:
    def __init__(self, launcher: Launcher, steps: int, warmup: int) -> None:
        self._launcher = launcher
        self._steps = steps
        self._warmup = warmup

    def measure(
        self, job: Job, layout: Layout, whole: int, resources: Resources, context: TrialContext
    ) -> Outcome:
        """Each step's time is scaled from the layout's micro-batches to `whole` of them."""
        times = StepTimes(self._steps, 0, context.report)  # the workload marks its own warm-up
        summary: dict[str, Any] = {}
        timed = layout.accumulation

        def on_event(event: dict[str, Any]) -> bool:
            if "world_size" in event:
                summary.update(event)
            elif "step" in event:
                seconds = event["seconds"] + (whole - timed) * event["micro_batch_seconds"]
                step = Step(number=event["step"], seconds=seconds, skipped=event["skipped"])
                times.add(step, warmup=event["warmup"])
            return times.too_slow

        workload = self._workload(job, layout, context)
        finished = self._launcher.run_workload(workload, context, resources, on_event)
        if failed := times.failure(finished):
            return failed
        if not times.seen_any:
            return missing(finished, "a step that made an update")
        if finished.ok and summary.get("world_size") != resources.ranks:
            reason = f"the trial had a world size of {summary.get('world_size')}"
            reason += f", not {resources.ranks}"
            return Outcome(status=Status.FAILED, reason=reason, log=finished.log)
        summary["timed_micro_batches"] = timed if timed < whole else None
        return times.outcome({k: v for k, v in summary.items() if v is not None}, finished)

    def _workload(self, job: Job, layout: Layout, context: TrialContext) -> Workload:
        files = ["deepspeed_config"] if runs_on_deepspeed(layout) else []
        exported, _ = write_exports(job, layout, files, context.folder)
        spec = {
            "config": job.config | layout.settings(),
            "steps": self._steps,
            "warmup": self._warmup,
            "deepspeed_config": exported.get("deepspeed_config"),
            "hf_config": job.model.hf_config and dict(job.model.hf_config),
            "seed": 0,
        }
        limit_gib = job.cluster.memory_limit
        return Workload(module="autotune.workloads.train", spec=spec, memory_limit_gib=limit_gib)
