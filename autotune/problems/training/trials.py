"""How a training layout is measured: by the built-in workload, a command or a function.

The metric is wall-clock seconds per optimizer step.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import ceil
from typing import Any

from autotune.errors import InvalidInput
from autotune.exporters.builtin import runs_on_deepspeed
from autotune.exporters.placeholders import write_exports
from autotune.exporters.run import TrainingRun
from autotune.hardware.cluster import Cluster
from autotune.inputs.values import integer
from autotune.models.shape import Model
from autotune.problems.slots import has_gpus, slots_for
from autotune.problems.training.logs import Step
from autotune.problems.training.steps import StepTimes
from autotune.problems.training.trials_command import CommandTrials
from autotune.training.constants import load_constants
from autotune.training.job import OWN_KEYS, Job
from autotune.training.layout import layout_from
from autotune.training.predict import predict
from autotune.trials.classify import missing
from autotune.trials.command import Resources, Workload
from autotune.trials.context import Slot, TrialContext
from autotune.trials.function import call_function
from autotune.trials.launcher import Launcher
from autotune.trials.limit import with_limit
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Runner, Settings

Config = dict[str, Any]

STEPS = 6
WARMUP = 2
_MAX_STEPS = 10_000
_START_SECONDS = 900  # to import, to build or load the model, and to compile
_SHORT_STEP_SECONDS = 2.0  # a shorter one would save little, and its noise would be multiplied
_LEAST_ROUNDS = 4  # of `pp` micro-batches: two to fill a pipeline, and two at its steady pace
_TOO_WIDE_TO_OVERLAP = (
    "Its threads needed the whole machine, so no trial ran beside it. "
    "Lower --threads to use --jobs."
)


def training_runner(
    config_of: Callable[[Settings], Config],
    model: Model,
    cluster: Cluster,
    launcher: Launcher,
    *,
    command: Sequence[str] | None = None,
    measure: Callable[[Config], Any] | None = None,
    log_format: str | None = None,
    metric_regex: str | None = None,
    steps: Any = None,
    warmup: Any = None,
    timed_micro_batches: Any = None,
    trial_timeout: float | None = None,
) -> Runner:
    """Without the user's `trial_timeout`, each trial's limit follows from its prediction."""
    steps = integer("steps", STEPS if steps is None else steps, high=_MAX_STEPS)
    # At least one, since the first step allocates the optimizer's state.
    warmup = integer("warmup", WARMUP if warmup is None else warmup, high=_MAX_STEPS)
    if command is None and (log_format or metric_regex):
        raise InvalidInput("log_format and metric_regex read your own command. Give it after --.")
    if timed_micro_batches is not None:
        if command is not None or measure is not None:
            raise InvalidInput("timed_micro_batches is for the built-in workload only.")
        timed_micro_batches = integer("timed_micro_batches", timed_micro_batches)
    if measure is not None:
        return _function_runner(config_of, measure, command, launcher)
    if not launcher.remote and sys.platform != "linux" and (command is None or cluster.gpus > 1):
        raise InvalidInput("Trials with ranks need Linux. Use --trials 0 to predict only.")

    trials: CommandTrials | _BuiltInTrials
    if command is not None:
        trials = CommandTrials(
            command,
            launcher,
            log_format=log_format,
            metric_regex=metric_regex,
            steps=steps,
            warmup=warmup,
        )
    else:
        trials = _BuiltInTrials(model, launcher, steps, warmup)
    # Without a scheduler, CPU ranks all run here, however many nodes they stand for.
    per_node = cluster.gpus_per_node if launcher.remote or cluster.device == "cuda" else None
    resources = Resources(ranks=cluster.gpus, ranks_per_node=per_node, device=cluster.device)
    # With no GPU on this machine, the user's command can only be reaching for another one.
    elsewhere = bool(command) and cluster.device == "cuda" and not (launcher.remote or has_gpus())

    def run(settings: Settings, context: TrialContext) -> Outcome:
        config = config_of(settings)
        # An offloaded optimizer competes for the host's memory and its bandwidth.
        offloads = config["offload"] != "none" and cluster.device == "cuda" and not elsewhere
        needs = replace(resources, threads=config["threads"], exclusive=offloads)
        seconds = _predicted_seconds(config, model, cluster)
        if isinstance(trials, _BuiltInTrials):
            count = _micro_batches_to_time(config, seconds, timed_micro_batches)
            seconds = _predicted_seconds(_with_accumulation(config, count), model, cluster)
            config = config | {"timed_micro_batches": count}
        if trial_timeout is None:
            context = with_limit(context, _START_SECONDS, (warmup + steps) * seconds)
        outcome = trials.measure(config, needs, context)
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


def _predicted_seconds(config: Config, model: Model, cluster: Cluster) -> float:
    """With the shipped constants, so that a new profile does not change how a layout is timed."""
    job = Job(model=model, cluster=cluster, **{key: config[key] for key in OWN_KEYS})
    job = replace(job, lora_targets=tuple(job.lora_targets))
    return predict(job, layout_from(config, job), load_constants()).step_seconds


def _micro_batches_to_time(config: Config, step_seconds: float, asked: int | None) -> int:
    whole, pp = config["accumulation"], config["pp"]
    wanted = asked or whole * _SHORT_STEP_SECONDS / step_seconds
    count = pp * max(_LEAST_ROUNDS, ceil(wanted / pp))
    return min(count, whole) if asked or 2 * count <= whole else whole


def _with_accumulation(config: Mapping[str, Any], count: int) -> Config:
    batch = config["dp"] * config["micro_batch"] * count
    return {**config, "accumulation": count, "global_batch": batch}


def _function_runner(
    config_of: Callable[[Settings], Config],
    function: Callable[[Config], Any],
    command: Sequence[str] | None,
    launcher: Launcher,
) -> Runner:
    if not callable(function):
        raise InvalidInput(f"measure must be a function of a config, not {function!r:.60}.")
    if command is not None or launcher.remote:
        raise InvalidInput("measure runs in this process, so it takes no command and no launcher.")

    def run(settings: Settings, context: TrialContext) -> Outcome:
        config = config_of(settings)
        return call_function(function, config, "step_seconds", positive=True, folder=context.folder)

    return Runner(measure=run, slots=lambda jobs: [Slot()] * jobs)


class _BuiltInTrials:
    def __init__(self, model: Model, launcher: Launcher, steps: int, warmup: int) -> None:
        self._hf_config = None if model.hf_config is None else dict(model.hf_config)
        self._launcher = launcher
        self._steps = steps
        self._warmup = warmup

    def measure(
        self, config: Mapping[str, Any], resources: Resources, context: TrialContext
    ) -> Outcome:
        times = StepTimes(self._steps, 0, context.report)  # the workload marks its own warm-up
        summary: dict[str, Any] = {}
        whole, timed = config["accumulation"], config["timed_micro_batches"]

        def on_event(event: dict[str, Any]) -> bool:
            if "world_size" in event:
                summary.update(event)
            elif "step" in event:
                seconds = event["seconds"] + (whole - timed) * event["micro_batch_seconds"]
                step = Step(number=event["step"], seconds=seconds, skipped=event["skipped"])
                times.add(step, warmup=event["warmup"])
            return times.too_slow

        workload = self._workload(_with_accumulation(config, timed), context)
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

    def _workload(self, config: Mapping[str, Any], context: TrialContext) -> Workload:
        files = ["deepspeed_config"] if runs_on_deepspeed(TrainingRun.of(config)) else []
        exported, _ = write_exports(config, files, context.folder)
        spec = {
            "config": {key: value for key, value in config.items() if key != "evidence"},
            "steps": self._steps,
            "warmup": self._warmup,
            "deepspeed_config": exported.get("deepspeed_config"),
            "hf_config": self._hf_config,
            "seed": 0,
        }
        limit_gib = config.get("memory_limit")
        return Workload(module="autotune.workloads.train", spec=spec, memory_limit_gib=limit_gib)
