"""The ways to measure a serving layout. Each gives output tokens a second over all replicas."""

import json
import re
import shlex
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autotune.errors import InvalidInput
from autotune.exporters.engines.deployment import Deployment
from autotune.exporters.targets import ENGINE_TARGETS, export_for, refusal_of
from autotune.inputs.files import write_text
from autotune.inputs.values import choice
from autotune.models.resolve import hub_name
from autotune.problems.inference_benchmarks import (
    BENCHMARKS,
    ENGINE_OOM,
    GPU_IN_USE,
    PRINTED,
    RESULT_FILE,
    THROUGHPUT,
    Benchmark,
    Figures,
    read_printed,
)
from autotune.problems.inference_plan import Plan
from autotune.problems.slots import slots_for
from autotune.serving.job import QUANTISED, broken_limit, job_config, needs_other_checkpoint
from autotune.serving.layout import LAYOUT_KEYS
from autotune.serving.memory import STEP_TOKENS
from autotune.serving.planning import Option
from autotune.trials import placeholders
from autotune.trials.classify import failure, missing
from autotune.trials.command import Command, Finished, Resources, Workload, python_module
from autotune.trials.context import Slot, TrialContext
from autotune.trials.function import call_function
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome, Status
from autotune.trials.rendezvous import NODE_PLACEHOLDERS
from autotune.tuning.problem import Runner

TRIAL_KEYS = ("benchmark", "metric_regex")
_ROUNDS = 3
# Each is the path of the engine's config file for one replica.
_FILE_PLACEHOLDERS = {f"{engine}_config": engine for engine in ENGINE_TARGETS}


@dataclass(frozen=True)
class Method:
    plan: Plan

    @property
    def title(self) -> str:
        raise NotImplementedError

    @property
    def stands_in_because(self) -> str | None:
        """Why it is not the job's own engine that would be measured."""
        return None

    def identity(self) -> dict[str, Any]:
        """What must be the same for a study to resume."""
        return {"measured_with": self.title}

    def notes(self, option: Option) -> list[str]:
        """What the user should know of how this layout was measured."""
        return []

    def can_measure(self, option: Option) -> bool:
        return True

    def run(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome:
        raise NotImplementedError

    def measure(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome:
        outcome = self.run(option, launcher, context)
        if outcome.status is Status.OK and (reason := broken_limit(option.job, outcome.figures)):
            return replace(outcome, status=Status.REJECTED, reason=reason)
        return outcome

    def runner(self, launcher: Launcher) -> Runner:
        most = self.resources(max(map(self.ranks, self.plan.options)), launcher)
        return Runner(
            measure=lambda settings, context: self.measure(
                self.plan.option(settings), launcher, context
            ),
            slots=lambda jobs: slots_for(launcher, jobs, most),
            cancel=launcher.cancel,
            close=launcher.close,
        )

    def ranks(self, option: Option) -> int:
        """That a trial occupies."""
        layout = option.layout
        return layout.replica_gpus * min(layout.replicas, layout.concurrency)

    def resources(self, ranks: int, launcher: Launcher) -> Resources:
        cluster = self.plan.job.cluster
        # Without a scheduler, CPU ranks all run here, however many nodes they stand for.
        on_nodes = launcher.remote or cluster.device == "cuda"
        return Resources(
            ranks=ranks,
            ranks_per_node=cluster.gpus_per_node if on_nodes else None,
            device=cluster.device,
            threads=max(1, cluster.node_cores // cluster.ranks_per_node),
        )

    def config(self, option: Option) -> dict[str, Any]:
        return self.plan.config(option.layout.settings())

    def one_replica(self, option: Option) -> dict[str, Any]:
        layout = option.layout
        share = -(-layout.concurrency // layout.replicas)
        return self.config(option) | {"replicas": 1, "concurrency": share}


@dataclass(frozen=True)
class Function(Method):
    function: Callable[[dict[str, Any]], Any]

    @property
    def title(self) -> str:
        return "your function"

    def runner(self, launcher: Launcher) -> Runner:
        if launcher.remote:
            raise InvalidInput("measure runs in this process, so it takes no launcher.")
        return replace(super().runner(launcher), slots=lambda jobs: [Slot()] * jobs)

    def run(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome:
        outcome = call_function(
            self.function, self.config(option), THROUGHPUT, positive=True, folder=context.folder
        )
        for key in ("ttft_ms", "tpot_ms", "peak_memory_gib"):
            if not isinstance(value := outcome.figures.get(key, 0), int | float):
                reason = f"the function returned {value!r:.40} as {key}, not a number"
                return Outcome(status=Status.FAILED, reason=reason)
        return outcome


@dataclass(frozen=True)
class UserCommand(Method):
    argv: Sequence[str]
    regex: str | None

    @property
    def title(self) -> str:
        return "your command"

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"command": list(self.argv), "metric_regex": self.regex}

    @property
    def _names(self) -> set[str]:
        return placeholders.names_in(self.argv)

    @property
    def _runs_one_replica(self) -> bool:
        return not self._names & {"replicas", "config"}

    def notes(self, option: Option) -> list[str]:
        return _scaled_note(option) if self._runs_one_replica else []

    def ranks(self, option: Option) -> int:
        return option.layout.replica_gpus if self._runs_one_replica else option.layout.gpus

    def can_measure(self, option: Option) -> bool:
        """A split that the command cannot be told of is held at the one that it must be running."""
        names, layout = self._names, option.layout
        if engines := [_FILE_PLACEHOLDERS[name] for name in names & _FILE_PLACEHOLDERS.keys()]:
            return not any(refusal_of(self.one_replica(option), engine) for engine in engines)
        return "config" in names or all(
            key in names or self.plan.space.get(key, [1]) == [getattr(layout, key)]
            for key in ("tp", "pp")
        )

    def run(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome:
        layout, folder = option.layout, context.folder.resolve()
        config = self.one_replica(option) if self._runs_one_replica else self.config(option)
        resources = self.resources(self.ranks(option), launcher)
        folder.mkdir(parents=True, exist_ok=True)
        values = config | NODE_PLACEHOLDERS | {"nodes": resources.nodes, "folder": folder}
        values["model"] = hub_name(config["model"]) or config["model"]
        if "config" in self._names:
            values["config"] = write_text(folder / "config.json", json.dumps(config, indent=2))
        for name in self._names & _FILE_PLACEHOLDERS.keys():
            files = export_for(self.one_replica(option), _FILE_PLACEHOLDERS[name]).files
            (values[name],) = [write_text(folder / file, text) for file, text in files.items()]
        patterns = PRINTED | ({THROUGHPUT: (self.regex,)} if self.regex else {})
        found: Figures = {}
        finished = launcher.run_command(
            Command(placeholders.fill_all(self.argv, values), distributed=True),
            context,
            resources,
            lambda line, stream: found.update(read_printed(line, patterns)),
            [pattern for alternatives in patterns.values() for pattern in alternatives],
        )
        if failed := _engine_failure(finished):
            return failed
        if not 0 < found.get(THROUGHPUT, 0) < float("inf"):
            return missing(finished, self.regex or f"a line such as `{THROUGHPUT}: 1234`")
        return _scaled(found, layout.concurrency / config["concurrency"], finished)


@dataclass(frozen=True)
class EngineBenchmark(Method):
    benchmark: Benchmark

    @property
    def title(self) -> str:
        return self.benchmark.title

    def notes(self, option: Option) -> list[str]:
        return _scaled_note(option)

    def ranks(self, option: Option) -> int:
        return option.layout.replica_gpus

    def can_measure(self, option: Option) -> bool:
        job = option.job
        in_a_node = option.layout.replica_gpus <= job.cluster.gpus_per_node
        return in_a_node and not refusal_of(self.one_replica(option), job.engine.name)

    def run(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome:
        config, folder = self.one_replica(option), context.folder.resolve()
        deployment = Deployment.of(config, config["engine"])
        export = export_for(config).at(folder)
        for name, text in export.files.items():
            write_text(folder / name, text)
        (folder / RESULT_FILE).unlink(missing_ok=True)
        server, commands = self.benchmark.plan(deployment, export, folder)
        steps = write_text(
            folder / "plan.json", json.dumps({"server": server, "commands": commands})
        )
        finished = launcher.run_command(
            Command(python_module("autotune.workloads.engine_benchmark", str(steps))),
            context,
            self.resources(self.ranks(option), launcher),
        )
        if failed := _engine_failure(finished):
            return failed
        try:
            found = self.benchmark.result(folder, deployment)
        except ValueError as error:
            # A server that runs out of memory under load may only fail its requests.
            cause = _engine_failure(replace(finished, exit_code=1))
            if cause and cause.status is Status.OOM:
                return cause
            return Outcome(status=Status.FAILED, reason=str(error), log=finished.log)
        return _scaled(found, option.layout.concurrency / config["concurrency"], finished)


@dataclass(frozen=True)
class BuiltIn(Method):
    obstacle: str | None  # to the engine's own benchmark

    @property
    def stands_in_because(self) -> str | None:
        if self.plan.job.engine.name == "builtin":
            return None
        return f"{self.obstacle}; with --trials, the built-in decoder stands in"

    @property
    def title(self) -> str:
        return "the built-in decoder"

    @property
    def _dtype(self) -> str:
        job = self.plan.job
        if job.precision not in QUANTISED:
            return job.precision
        return "fp32" if job.on_cpu else "bf16" if job.cluster.gpu.bf16 else "fp16"

    def notes(self, option: Option) -> list[str]:
        job, notes = option.job, []
        if job.engine.name != "builtin":
            notes.append(
                f"The built-in torch decoder stood in for {job.engine.title}. It has no CUDA "
                "graphs or fused kernels, so the engine will be faster and gain more from tp."
            )
        if {job.precision, job.kv_precision} != {self._dtype}:
            notes.append(f"The built-in decoder kept its weights and KV cache in {self._dtype}.")
        return notes

    def run(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome:
        job, layout = option.job, option.layout
        replicas = min(layout.replicas, layout.concurrency)
        most = layout.max_batch
        if job.engine.paged and option.prediction.fits:  # it would make the others wait
            most = min(most, int(option.prediction.memory.kv_capacity))
        batches = [min(most, (layout.concurrency + n) // replicas) for n in range(replicas)]
        spec = {
            "config": self.config(option),
            "dtype": self._dtype,
            "batches": batches,
            "step_tokens": STEP_TOKENS,
            "rounds": _ROUNDS,
        }
        rounds: list[dict[str, float]] = []
        figures: Figures = {}

        def rate(seconds: float) -> float:
            return sum(batches) * job.output_tokens / seconds

        def on_event(event: dict[str, Any]) -> bool:
            if "seconds" not in event:
                figures.update(event)
                return False
            rounds.append(event)
            return context.report(rate(event["seconds"]))

        workload = Workload(
            module="autotune.workloads.decoder_trial",
            spec=spec,
            memory_limit_gib=job.cluster.memory_limit,
        )
        resources = self.resources(self.ranks(option), launcher)
        finished = launcher.run_workload(workload, context, resources, on_event)
        if failed := failure(finished):
            return failed
        if not rounds:
            return missing(finished, "a timed round")
        seconds, first = (
            statistics.median(each[key] for each in rounds)
            for key in ("seconds", "first_token_seconds")
        )
        # Those in flight without a place in the batch wait for whole rounds.
        figures["ttft_ms"] = 1e3 * (first + seconds * (layout.concurrency / sum(batches) - 1))
        if job.output_tokens > 1:
            figures["tpot_ms"] = 1e3 * (seconds - first) / (job.output_tokens - 1)
        return Outcome(
            status=Status.OK if finished.ok else Status.SLOW,
            value=rate(seconds),
            samples=tuple(rate(each["seconds"]) for each in rounds),
            figures=figures,
            reason="" if finished.ok else "its first rounds showed that it could not win",
            log=finished.log,
        )


def choose_method(
    plan: Plan, values: Mapping[str, Any], command: Any, measure: Any, remote: bool
) -> Method:
    """The user's own function or command, else the engine's benchmark, else the built-in one."""
    job, regex = plan.job, values.get("metric_regex")
    asked = choice("benchmark", values.get("benchmark", "auto"), ("auto", "engine", "builtin"))
    if sum([bool(command), measure is not None, asked != "auto"]) > 1:
        raise InvalidInput("Give only one of a command, `measure` and `benchmark`.")
    if regex is not None and not command:
        raise InvalidInput("metric_regex reads a command's output. Add the command after --.")
    if measure is not None:
        if not callable(measure):
            raise InvalidInput(f"measure must be a function of the config, not {measure!r:.60}.")
        return Function(plan, measure)
    if command:
        return UserCommand(plan, _checked_command(plan, command), regex and _checked_regex(regex))
    benchmark = BENCHMARKS.get(job.engine.name)
    obstacle = _obstacle(plan, benchmark, remote and asked == "engine")
    if asked == "engine" and obstacle:
        raise InvalidInput(f"The engine's own benchmark cannot run: {obstacle}.")
    if benchmark is None or obstacle or asked == "builtin":
        return BuiltIn(plan, obstacle)
    return EngineBenchmark(plan, benchmark)


def _obstacle(plan: Plan, benchmark: Benchmark | None, on_other_nodes: bool) -> str | None:
    job = plan.job
    if benchmark is None:
        return f"autotune knows no benchmark of {job.engine.title}"
    if not (on_other_nodes or benchmark.installed):
        return f"{benchmark.program} is not on PATH"
    if job.model.source == "shape" or not job.model.hub_name:
        return f"{benchmark.title} needs a model with weights, from the Hub or a folder"
    if needs_other_checkpoint(job, job.model.weight_precision):
        return f"{benchmark.title} needs a checkpoint whose weights are in {job.precision}"
    return None


def _checked_command(plan: Plan, command: Any) -> list[str]:
    try:
        argv = shlex.split(command) if isinstance(command, str) else [str(w) for w in command]
    except (ValueError, TypeError) as error:
        raise InvalidInput(f"The command cannot be split into words: {error}.") from None
    own = {*LAYOUT_KEYS, *_FILE_PLACEHOLDERS, "config"}
    placeholders.check(argv, {*job_config(plan.job), *own, *NODE_PLACEHOLDERS, "nodes", "folder"})
    names = placeholders.names_in(argv)
    batch_is_fixed = any(len(plan.space.get(key, ())) == 1 for key in ("max_batch", "concurrency"))
    if not batch_is_fixed and not names & (own - {"tp", "pp", "replicas"}):
        raise InvalidInput(
            "The command is not told the batch. Give it {max_batch} or {concurrency}, or pin the "
            "one that it uses with --max-batch or --concurrency."
        )
    return argv


def _checked_regex(regex: str) -> str:
    try:
        groups = re.compile(regex).groups
    except (re.error, TypeError) as error:
        raise InvalidInput(f"metric_regex is not a regular expression: {error}.") from None
    if not groups:
        raise InvalidInput(r"metric_regex needs a group for the number, as in '([\d.]+) tok/s'.")
    return regex


def _engine_failure(finished: Finished) -> Outcome | None:
    outcome = failure(finished, ENGINE_OOM)
    if outcome and GPU_IN_USE in finished.output:
        reason = "another process is using the GPU's memory"
        return replace(outcome, status=Status.TRANSIENT, reason=reason)
    return outcome


def _scaled(found: Figures, times: float, finished: Finished) -> Outcome:
    value = found[THROUGHPUT] * times
    figures = {key: each for key, each in found.items() if key != THROUGHPUT}
    return Outcome(
        status=Status.OK, value=value, samples=(value,), figures=figures, log=finished.log
    )


def _scaled_note(option: Option) -> list[str]:
    count = option.layout.replicas
    note = f"One replica was measured, and its throughput multiplied for the {count} of them."
    return [note] if count > 1 else []
