"""How a training layout is timed: by the user's function or command, or by the built-in workload.

Each method finds the wall-clock seconds of an optimizer step. A study holds samples a second.
"""

import shlex
import sys
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import ceil
from typing import TYPE_CHECKING, Any

from autotune.errors import InvalidInput
from autotune.frameworks import builtin
from autotune.frameworks.logs import Step
from autotune.frameworks.targets import refusal_of, targets_in, write_exports
from autotune.jobs.planning import method as any_job
from autotune.jobs.training.constants import CONSTANTS
from autotune.jobs.training.plan import Option, Plan
from autotune.jobs.training.predict import predict
from autotune.jobs.training.single_rank import Place, Projection, in_whole_step
from autotune.jobs.training.step_times import StepTimes
from autotune.specs.hardware import nvml
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.settings.training import Job, Layout, Trials
from autotune.trials.classify import missing
from autotune.trials.command import Resources, Workload, names_in
from autotune.trials.context import Slot, TrialContext
from autotune.trials.function import call_function
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.running import RunOptions

if TYPE_CHECKING:
    from autotune.jobs.training.command_trials import CommandTrials

STEPS = 6
WARMUP = 2  # the first step allocates the optimizer's state
_SHORT_STEP_SECONDS = 2.0  # a shorter one would save little, and its noise would be multiplied
_LEAST_ROUNDS = 4  # of `pp` micro-batches: two to fill a pipeline, and two at its steady pace
_TOO_WIDE_TO_OVERLAP = (
    "Its threads needed the whole machine, so no trial ran beside it. "
    "Lower --threads to use --jobs."
)
_OFFER = "--single-rank runs one rank of each layout here, and predicts only the communication."


@dataclass(frozen=True)
class Method(any_job.Method[Option]):
    start_seconds = 900  # to import, to build or load the model, and to compile
    trials: Trials
    given: Mapping[str, str]  # the trials' settings as the user typed them

    @abstractmethod
    def time_step(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome:
        """Runs one trial. Its value, its cutoff and what it reports are the seconds of a step."""

    def measure(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome:
        """Steps of different global batches can only be compared as rates."""
        batch = option.job.global_batch
        in_seconds = replace(
            context,
            cutoff=context.cutoff and batch / context.cutoff,
            report=lambda seconds: context.report(batch / max(seconds, 1e-9)),
        )
        outcome = self.time_step(option, launcher, in_seconds)
        if not outcome.value:
            return outcome
        figures = outcome.figures | {"step_seconds": outcome.value}
        return replace(outcome, value=batch / outcome.value, figures=figures)

    @property
    def basis(self) -> str:
        return "projected" if self.trials.single_rank else "measured"

    @property
    def steps(self) -> int:
        return self.trials.steps or STEPS

    @property
    def warmup(self) -> int:
        return self.trials.warmup or WARMUP

    def work_seconds(self, option: Option) -> float:
        steps = max(self.steps, 2 * option.job.cycle_steps)
        return (self.warmup + steps) * option.prediction.step_seconds

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"command": None, "trial": dict(self.given)}

    def check(self, cluster: Cluster, launcher: Launcher) -> None:
        if self.ran != "command" and (self.trials.log_format or self.trials.metric_regex):
            raise InvalidInput(
                "log_format and metric_regex read your own command. Give it after --."
            )
        if self.ran != "builtin" and self.trials.timed_micro_batches:
            raise InvalidInput("timed_micro_batches is for the built-in workload only.")
        reads_log = self.trials.log_format or self.trials.metric_regex
        if self.trials.single_rank and (self.ran == "function" or reads_log):
            raise InvalidInput(
                "single_rank has to run inside the job, so it takes no measure, log_format or "
                "metric_regex."
            )


@dataclass(frozen=True)
class UserFunction(Method):
    name = ran = "function"
    finds_its_gpus = True
    function: Callable[[dict[str, Any]], Any]

    def check(self, cluster: Cluster, launcher: Launcher) -> None:
        super().check(cluster, launcher)
        if launcher.remote:
            raise InvalidInput("measure runs in this process, so it takes no launcher.")

    def slots(self, plan: Plan, launcher: Launcher, jobs: int) -> Sequence[Slot]:
        return [Slot()] * jobs

    def time_step(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome:
        return call_function(
            self.function, option.config(), "step_seconds", positive=True, folder=context.folder
        )


class OnRanks(Method):
    """A method whose trials start a process for each rank, or one that stands in for them all."""

    @abstractmethod
    def run(
        self,
        option: Option,
        launcher: Launcher,
        resources: Resources,
        context: TrialContext,
        place: Place | None = None,
    ) -> Outcome:
        """Given a `place`, only that rank runs, and the figures hold its collectives."""

    def ranks_of(self, cluster: Cluster) -> int:
        """Returns how many a trial starts."""
        return 1 if self.trials.single_rank else cluster.gpus

    def other_gpu(self, cluster: Cluster) -> nvml.Device | None:
        """Returns the GPU that a single rank would run on, if it is not of the cluster's kind."""
        if cluster.detected or not self.trials.single_rank:
            return None
        return min(self._idle_gpus, key=lambda device: device.memory_gib, default=None)

    @cached_property
    def _idle_gpus(self) -> list[nvml.Device]:
        return [device for device in nvml.visible_devices() if device.idle]

    def refusal(self, option: Option) -> str | None:
        local = self.other_gpu(option.job.cluster)
        if (
            local
            and option.prediction.fits
            and option.prediction.tensor_memory_gib > local.memory_gib
        ):
            return f"one rank needs more than the {local.memory_gib:.0f} GiB of this {local.name}"
        return None

    def why_no_gpus(self, cluster: Cluster, options: RunOptions) -> str | None:
        if not self.trials.single_rank:
            return super().why_no_gpus(cluster, options)
        if options.launcher != "local" or cluster.device == "cpu":
            return None
        return nvml.why_unavailable(replace(cluster, gpus=1, detected=True))

    def offer(self, cluster: Cluster) -> str:
        return _OFFER if 0 < len(self._idle_gpus) < cluster.gpus else ""

    def check(self, cluster: Cluster, launcher: Launcher) -> None:
        super().check(cluster, launcher)
        if self.trials.single_rank and launcher.remote:
            raise InvalidInput("--single-rank uses a local GPU. Run it under `srun --gpus 1`.")
        has_ranks = self.ran == "builtin" or cluster.gpus > 1
        if has_ranks and not launcher.remote and sys.platform != "linux":
            raise InvalidInput("Trials with ranks need Linux. Use --trials 0 to predict only.")

    def slots(self, plan: Plan, launcher: Launcher, jobs: int) -> Sequence[Slot]:
        cluster = plan.job.cluster
        if self._runs_elsewhere(cluster, launcher):
            return [Slot()] * jobs
        resources = any_job.resources_for(cluster, launcher, self.ranks_of(cluster))
        return any_job.slots_for(launcher, jobs, resources)

    def time_step(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome:
        cluster, layout = option.job.cluster, option.layout
        needs = any_job.resources_for(cluster, launcher, self.ranks_of(cluster), layout.threads)
        # An offloaded optimizer competes for the host's memory and its bandwidth.
        if layout.offload != "none" and cluster.device == "cuda":
            needs = replace(needs, exclusive=not self._runs_elsewhere(cluster, launcher))
        if self.trials.single_rank:
            local = self.other_gpu(cluster)
            projection = Projection(option.job, layout, option.profile, option.prediction, local)
            quiet = replace(context, report=lambda seconds: False)  # they are not whole steps yet
            outcome = projection.outcome(partial(self.run, option, launcher, needs, quiet))
        else:
            outcome = self.run(option, launcher, needs, context)
        figures, cpus = dict(outcome.figures), context.slot.cpus
        if peak_gib := figures.get("peak_memory_gib"):
            figures["memory_share"] = peak_gib / (cluster.memory_limit or cluster.gpu.memory_gib)
        if cpus and not needs.exclusive and needs.ranks * needs.threads > len(cpus):
            figures["warnings"] = [*figures.get("warnings", ()), _TOO_WIDE_TO_OVERLAP]
        return replace(outcome, figures=figures)

    def _runs_elsewhere(self, cluster: Cluster, launcher: Launcher) -> bool:
        """With no GPU on this machine, the user's command can only be reaching for another one."""
        wants_gpus = self.finds_its_gpus and cluster.device == "cuda"
        return wants_gpus and not (launcher.remote or any_job.has_gpus())


@dataclass(frozen=True)
class UserCommand(OnRanks):
    name = ran = "command"
    finds_its_gpus = True
    command: Sequence[str]

    @property
    def placeholders(self) -> set[str]:
        return names_in(self.command)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"command": self.command}

    def check(self, cluster: Cluster, launcher: Launcher) -> None:
        super().check(cluster, launcher)
        self.command_trials(launcher)  # which checks the placeholders and the way to read the log

    def refusal(self, option: Option) -> str | None:
        names = sorted(targets_in(self.placeholders))
        reasons = (refusal_of(option.job, option.layout, name) for name in names)
        return next(filter(None, reasons), None) or super().refusal(option)

    def run(
        self,
        option: Option,
        launcher: Launcher,
        resources: Resources,
        context: TrialContext,
        place: Place | None = None,
    ) -> Outcome:
        trials = self.command_trials(launcher)
        return trials.measure(option.job, option.layout, resources, context, place)

    def command_trials(self, launcher: Launcher) -> "CommandTrials":
        from autotune.jobs.training.command_trials import CommandTrials  # with the observer's parts

        return CommandTrials(self.command, launcher, self.trials, self.steps, self.warmup)


class BuiltIn(OnRanks):
    """Our own workload, which trains a model of the job's architecture on synthetic data."""

    name = "built-in"
    ran = "builtin"

    def refusal(self, option: Option) -> str | None:
        layout = option.layout
        if self.trials.single_rank and layout.pp > 1 and builtin.runs_on_deepspeed(layout):
            return "a stage of DeepSpeed's pipeline learns its inputs' shapes from another rank"
        return builtin.refusal(option.job, layout) or super().refusal(option)

    def notes(self, option: Option) -> list[str]:
        return list(filter(None, [builtin.stands_in(option.job, option.layout)]))

    def work_seconds(self, option: Option) -> float:
        timed = self.shortened(option.job, option.layout)[1].accumulation
        return super().work_seconds(option) * timed / option.layout.accumulation

    def shortened(self, job: Job, layout: Layout) -> tuple[Job, Layout]:
        """Returns the run with only as many micro-batches as are worth timing."""
        whole, pp, asked = layout.accumulation, layout.pp, self.trials.timed_micro_batches
        # With the shipped constants, so that a new profile does not change how a layout is timed.
        seconds = predict(job, layout, CONSTANTS.load(None)).step_seconds
        wanted = asked or whole * _SHORT_STEP_SECONDS / seconds
        count = pp * max(_LEAST_ROUNDS, ceil(wanted / pp))
        if count * (1 if asked else 2) > whole:
            return job, layout
        batch = layout.dp * layout.micro_batch * count
        return replace(job, global_batch=batch), replace(layout, accumulation=count)

    def workload(self, job: Job, layout: Layout, context: TrialContext) -> Workload:
        files = ["deepspeed_config"] if builtin.runs_on_deepspeed(layout) else []
        exported, _ = write_exports(job, layout, files, context.folder)
        spec = {
            "config": job.config | layout.settings(),
            "steps": self.steps,
            "warmup": self.warmup,
            "deepspeed_config": exported.get("deepspeed_config"),
            "hf_config": job.model.hf_config and dict(job.model.hf_config),
            "seed": 0,
        }
        limit_gib = job.cluster.memory_limit
        return Workload(module="autotune.workloads.train", spec=spec, memory_limit_gib=limit_gib)

    def run(
        self,
        option: Option,
        launcher: Launcher,
        resources: Resources,
        context: TrialContext,
        place: Place | None = None,
    ) -> Outcome:
        """Each step's time is scaled from the micro-batches that ran to all of the layout's."""
        job, layout = self.shortened(option.job, option.layout)
        left_out = option.layout.accumulation - layout.accumulation
        times = StepTimes(self.steps, 0, context.report)  # the workload marks its own warm-up
        summary: dict[str, Any] = {}

        def on_event(event: dict[str, Any]) -> bool:
            if "world_size" in event:
                summary.update(event)
            elif "step" in event:
                more = left_out * event["micro_batch_seconds"] if left_out else 0.0
                skipped = event.get("skipped", False)
                step = Step(number=event["step"], seconds=event["seconds"] + more, skipped=skipped)
                times.add(step, warmup=event["warmup"])
                if place:
                    summary["collectives"] = in_whole_step(event["collectives"], left_out)
            return times.too_slow

        workload, ranks = self.workload(job, layout, context), job.cluster.gpus
        if place:
            workload = replace(workload, spec=workload.spec | {"single_rank": place._asdict()})
        finished = launcher.run_workload(workload, context, resources, on_event)
        if failed := times.failure(finished):
            return failed
        if not times.seen_any:
            return missing(finished, "a step that made an update")
        if finished.ok and summary.get("world_size") != ranks:
            reason = f"the trial had a world size of {summary.get('world_size')}"
            reason += f", not {ranks}"
            return Outcome(status=Status.FAILED, reason=reason, log=finished.log)
        summary["timed_micro_batches"] = layout.accumulation if left_out else None
        return times.outcome({k: v for k, v in summary.items() if v is not None}, finished)


def read_method(values: Mapping[str, Any], measure: Any, command: Any) -> Method:
    trials = Trials(**stated(Trials, values))
    given = {key: str(values[key]) for key in declared(Trials) if key in values}
    if given.pop("single_rank", None) and trials.single_rank:
        given["single_rank"] = "true"  # however it was typed, so that the study resumes
    if measure is not None and command is not None:
        raise InvalidInput("measure runs in this process, so it takes no command.")
    if measure is not None:
        return UserFunction(trials, given, measure)
    if command is None:
        return BuiltIn(trials, given)
    try:
        words = shlex.split(command) if isinstance(command, str) else command
    except ValueError as error:
        raise InvalidInput(f"command cannot be split into words: {error}.") from None
    if not (isinstance(words, Sequence) and words):
        raise InvalidInput("command must be a program and its arguments, as a list or as text.")
    return UserCommand(trials, given, [str(word) for word in words])
