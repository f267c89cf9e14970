"""Run the user's job with other settings, and reject a trial that is no longer their job."""

import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from autotune.errors import InvalidInput
from autotune.jobs.planning.method import resources_for, slots_for
from autotune.jobs.training.method import UserCommand
from autotune.jobs.training.observation import ObservedJob, Orders, Training
from autotune.jobs.training.observed.placeholders import Placeholders, with_knobs
from autotune.jobs.training.observed.predict import longest_sample, memory_for, task_of
from autotune.jobs.training.observed.space import (
    CHANGE_THE_TRAINING,
    VARIED,
    most_workers,
    present_settings,
    variables_of,
)
from autotune.jobs.training.single_rank import Place, Projection
from autotune.specs.inputs.files import AnyPath
from autotune.trials.command import Resources, as_text
from autotune.trials.context import Slot, TrialContext, with_limit
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Run, Runner, Settings
from autotune.tuning.running import RunOptions

_FIRST_TRIAL_SECONDS = 3600  # it may have a model to download, and data to prepare
_TIMED_SECONDS = 2.0
_PREFETCHED_BY_A_WORKER = 2  # DataLoader's default
_DEGREES = ("tp", "pp", "cp", "ep")
# The losses of equal trainings differ by under 1e-6 in float32 on a CPU. They differ by up to 2e-3
# in 16 bits, and by 4e-4 where the loss is averaged for each micro-batch.
_EXACT_TOLERANCE, _ROUNDED_TOLERANCE = 1e-4, 1e-2


@dataclass(frozen=True, kw_only=True)
class ObservedCommand(UserCommand):
    """Their value is the samples of a second. The first trial is the yardstick of the others."""

    asked: Mapping[str, Any]  # what the search was told of the job, as JSON
    carried: Placeholders
    knobs: Mapping[str, Sequence[Any]]  # of `--set`
    first: Run | None = None
    profile: AnyPath | None = None  # which prices the collectives of a single rank

    @cached_property
    def reference(self) -> Mapping[str, Any]:
        """The figures of the first trial."""
        return self.first.outcome.figures if self.first and self.first.outcome else {}

    @cached_property
    def job(self) -> ObservedJob:
        return ObservedJob.from_json(self.reference.get("job", {}))

    @property
    def gpus_given(self) -> bool:
        """Otherwise the command has the whole machine, and starts as many ranks as it likes."""
        counted = {"gpus", "gpus_per_node", "nodes"} & self.placeholders
        return bool(self.carried.vary_layout or "gpus" in self.asked or counted)

    @property
    def is_observed(self) -> bool:
        """A command with placeholders may have its log read instead."""
        return not (
            self.carried.vary_layout and (self.trials.log_format or self.trials.metric_regex)
        )

    @property
    def opening(self) -> Settings:
        """The settings of the first trial, as far as they are known before it."""
        filled = {name: self.knobs[name][0] for name in self.knobs if name in self.placeholders}
        return self.carried.first | filled

    @property
    def capacity_gib(self) -> float | None:
        return self.carried.job.cluster.memory_limit or self.job.gpu_memory_gib

    def runner(self, plan: object, options: RunOptions) -> Runner:
        """It needs no plan, since that comes from its first trial."""
        launcher = options.open_launcher()
        self._filled(self.opening).check(self.carried.job.cluster, launcher)
        if self.trials.single_rank:
            self._check_single_rank(options)

        def measure(settings: Settings, context: TrialContext) -> Outcome:
            if options.trial_timeout is None:
                took = self.reference.get("wall_seconds")
                start = self.start_seconds if took else _FIRST_TRIAL_SECONDS
                context = with_limit(context, start, took or 0)
            return self._measure(settings, launcher, context)

        def slots(jobs: int) -> Sequence[Slot]:
            if not self.gpus_given:
                return [Slot()]
            return slots_for(launcher, jobs, self._resources({}, launcher))

        return Runner(measure=measure, slots=slots, cancel=launcher.cancel, close=launcher.close)

    def _check_single_rank(self, options: RunOptions) -> None:
        cluster = self.carried.job.cluster
        if "gpus" not in self.asked:
            raise InvalidInput("--single-rank needs the size of the cluster, as in --gpus 64.")
        if reason := self.why_no_gpus(cluster, options):
            raise InvalidInput(f"Cannot run trials: {reason}. --device cpu runs a CPU rank.")
        if local := self.other_gpu(cluster):
            raise InvalidInput(
                f"This machine has {local.name}, not {cluster.gpu.name}, so its times would not "
                "be the cluster's. To have them predicted, give --model and use placeholders."
            )

    def global_batch(self, settings: Settings, figures: Mapping[str, Any]) -> int:
        """A job that gives no sign of its batch counts one sample a step for each rank."""
        if not self.carried.vary_layout and (seen := figures.get("global_batch")):
            return int(seen)
        return self.carried.run_of(settings)[0].global_batch

    def _filled(self, settings: Settings) -> UserCommand:
        knobs = {name: settings.get(name) for name in self.knobs}
        return UserCommand(self.trials, self.given, with_knobs(self.command, knobs))

    def _resources(self, settings: Settings, launcher: Launcher) -> Resources:
        cluster = self.carried.job.cluster
        cores = (settings.get("threads") or 1) + settings.get("dataloader_workers", 0)
        if launcher.remote and not self.carried.vary_layout:
            cores = max(1, cluster.node_cores // cluster.ranks_per_node)  # the same in each trial
        ranks = self.ranks_of(cluster) if self.gpus_given else 1
        return resources_for(cluster, launcher, ranks, cores)

    def _measure(self, settings: Settings, launcher: Launcher, context: TrialContext) -> Outcome:
        batch = self.global_batch(settings, self.reference)
        job, layout = self.carried.run_of(settings)
        job, changes = replace(job, global_batch=batch), self._changes(settings)
        trials = self._filled(settings).command_trials(launcher)
        resources = self._resources(settings, launcher)
        command = trials.command(job, layout, resources, context.folder)
        env = dict(command.env)
        if not self.carried.vary_layout:  # it runs as typed
            kept = ("PYTHONUNBUFFERED", "CUDA_VISIBLE_DEVICES" if "device" in self.asked else "")
            env = {name: value for name, value in env.items() if name in kept}
        env |= {name: value or None for name, value in variables_of(changes).items()}

        usual = self.first.outcome.samples if self.first and self.first.outcome else ()
        weights = (each / fmean(usual) for each in usual)

        def report(seconds: float) -> bool:
            seconds /= max(1.0, next(weights, 1.0))  # a step of long samples is slow in any trial
            # Steps that hold other samples cannot be compared one by one.
            comparable = not (_changes_training(changes) or self.trials.single_rank)
            return comparable and context.report(batch / max(seconds, 1e-9))

        def run(place: Place | None = None) -> Outcome:
            orders = self._orders(changes)
            return trials.run(
                replace(command, env=env),
                job,
                resources,
                replace(context, report=report),
                orders and replace(orders, single_rank=place and place._asdict()),
                checks_ranks=self.gpus_given,
                knows_batch=self.carried.vary_layout,
            )

        if self.trials.single_rank:  # only the first stage's run tells whether there are others
            first = run(Projection(job, layout, self.profile).place(0))
            seen = ObservedJob.from_json(first.figures.get("job", {})).laid_out(layout)
            outcome = Projection(job, seen, self.profile).outcome(run, first)
        else:
            outcome = run()
        return self._in_samples_per_second(self._judged(settings, changes, outcome), settings)

    def _changes(self, settings: Settings) -> Settings:
        """Returns what differs from the first trial, and no placeholder carries."""
        usual = self.first.settings if self.first else settings
        carried = {*self.carried.choices, *self.placeholders}
        return {k: v for k, v in settings.items() if v != usual.get(k) and k not in carried}

    def _orders(self, changes: Settings) -> Orders | None:
        if not self.is_observed:
            return None
        asked, cluster = self.trials, self.carried.job.cluster
        workers = most_workers(cluster.node_cores // cluster.ranks_per_node)
        return Orders(
            warmup=self.warmup,
            steps=self.steps,
            settings={key: value for key, value in changes.items() if key in VARIED},
            arguments={k: v for k, v in changes.items() if k in self.knobs and not k.isupper()},
            asked_arguments=list(self.knobs),
            window=self.reference.get("window") if self.carried.same_steps else None,
            seconds=0 if asked.steps else _TIMED_SECONDS,
            prefetched_batches=0 if asked.steps else _PREFETCHED_BY_A_WORKER * workers,
        )

    def _judged(self, settings: Settings, changes: Settings, outcome: Outcome) -> Outcome:
        """Gives the first trial its settings, and any other its verdict."""
        figures = dict(outcome.figures)
        job = ObservedJob.from_json(figures.get("job", {}))
        if self.first is None:
            if argv := figures.get("job", {}).pop("argv", None):
                last_words = "\0".join(self._filled(settings).command[-argv[0] :])
                checksum = zlib.crc32(last_words.encode(errors="replace"))
                figures["job"]["ends_the_command"] = checksum == argv[1]
            return replace(outcome, settings=self._settings_of(job, settings))
        for bulky in ("job", "lengths"):
            figures.pop(bulky, None)
        peak = figures.get("peak_memory_gib")
        if peak and self.capacity_gib:
            figures["memory_share"] = peak / self.capacity_gib
        outcome = replace(outcome, figures=figures)
        if outcome.status not in (Status.OK, Status.SLOW) or settings == self.first.settings:
            return outcome
        if reason := self._shortage(settings, figures):
            return replace(outcome, status=Status.OOM, value=None, reason=reason)
        if reason := self._ignored(job, changes) or self._difference(settings, changes, figures):
            return replace(outcome, status=Status.REJECTED, value=None, reason=reason)
        if _changes_training(changes) and "tokens_per_step" in figures.keys() & self.reference:
            scale = self.reference["tokens_per_step"] / figures["tokens_per_step"]
            return replace(outcome, value=outcome.value and outcome.value * scale)
        return outcome

    def _settings_of(self, job: ObservedJob, filled: Settings) -> Settings:
        found = present_settings(job, whole=not self.carried.vary_layout)
        if "threads" in self.asked:
            found.setdefault("threads", None)  # a job that was not observed may still follow them
        for name in self.knobs.keys() - filled.keys():
            if name.isupper():
                found[name] = os.environ.get(name)
            elif name in job.arguments:
                found[name] = job.arguments[name]
        return found | filled

    def _ignored(self, job: ObservedJob, changes: Settings) -> str | None:
        if job.driver != self.job.driver and self.job.driver != "log":
            return "the observer never reported"
        ran = present_settings(job, whole=True) | {**job.arguments}
        for key, value in changes.items():
            if key in ran and as_text(ran[key]) != as_text(value) and not key.isupper():
                return f"the job set {key} to {as_text(ran[key])} by itself"
        return None

    def _shortage(self, settings: Settings, figures: Mapping[str, Any]) -> str | None:
        """A job that ran for a few steps may still die on its longest batch, an hour later."""

        def need(settings: Settings, figures: Mapping[str, Any]) -> float:
            tokens = settings.get("micro_batch", 0) * longest_sample(self.job, self.reference)
            longest = memory_for(tokens * (2 if task_of(self.job) == "dpo" else 1), figures)
            return longest or figures.get("tensor_memory_gib") or figures.get("peak_memory_gib", 0)

        assert self.first is not None
        limit, ours = self.capacity_gib, need(settings, figures)
        # The user's own job is taken to fit, whatever this estimate says of it.
        if not limit or ours <= max(limit, need(self.first.settings, self.reference)):
            return None
        return f"its longest batch would need about {ours:.3g} GiB of {limit:.3g}"

    def _difference(
        self, settings: Settings, changes: Settings, figures: Mapping[str, Any]
    ) -> str | None:
        assert self.first is not None
        usual, job = self.first.settings, self.job
        if _changes_training(changes) or not self.carried.same_steps:
            return None
        batches = figures.get("global_batch"), self.reference.get("global_batch")
        # Model-parallel ranks share their samples, and each draws its own first weights.
        if any(settings.get(key) != usual.get(key) for key in _DEGREES):
            return None
        if all(batches) and batches[0] != batches[1]:
            return f"it changes the global batch from {batches[1]} to {batches[0]}"
        if "training" not in figures.keys() & self.reference.keys():
            return None
        ours, theirs = Training(**self.reference["training"]), Training(**figures["training"])
        if task_of(job) == "grpo":  # its losses are those of sampled completions
            ours = replace(ours, losses=[])
        same_split = settings.get("micro_batch") == usual.get("micro_batch")
        if not any(ours.checksums):  # it may draw its samples itself, a micro-batch at a time
            ours = replace(ours, draws_random=True)
        # A plain loop's precision is unknown, and in 16 bits other threads round differently.
        is_exact = job.precision == "fp32" if job.driver == "trainer" else "threads" not in changes
        is_exact = is_exact and job.device == "cpu"
        is_exact = is_exact and (same_split or job.averages_over_step) and not job.is_of("axolotl")
        tolerance = _EXACT_TOLERANCE if is_exact else _ROUNDED_TOLERANCE
        return ours.difference(theirs, tolerance, same_split)

    def _in_samples_per_second(self, outcome: Outcome, settings: Settings) -> Outcome:
        if not outcome.value:
            return outcome
        batch = self.global_batch(settings, self.reference or outcome.figures)
        figures = outcome.figures | {"step_seconds": outcome.value}
        return replace(outcome, value=batch / outcome.value, figures=figures)

    def check_knobs(self) -> None:
        """Raises InvalidInput for a knob that the first trial found no way to set."""
        assert self.first is not None
        for name in self.knobs.keys() - self.first.settings.keys():
            what = f"no argument of {self.job.arguments_class}" if self.job.classes else "not used"
            raise InvalidInput(
                f"{name} is {what}. Put {{{name}}} in the command, or name an environment "
                "variable in capitals."
            )


def _changes_training(changes: Settings) -> bool:
    return any(key in changes for key in CHANGE_THE_TRAINING)
