"""How a serving layout is measured by the user's function or command, or the built-in decoder.

Each gives output tokens a second over all replicas.
"""

import json
import re
import shlex
import statistics
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.engine_registry import MODULES
from autotune.frameworks.engines.profile import engine
from autotune.frameworks.vllm.export import GPU_IN_USE
from autotune.jobs.planning import method as any_job
from autotune.jobs.serving.export import export_for, refusal_of
from autotune.jobs.serving.layout import uses_host
from autotune.jobs.serving.plan import METRIC, Plan
from autotune.jobs.serving.planner import Option, at_capacity
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.inputs.files import write_text
from autotune.specs.inputs.settings import declared
from autotune.specs.models.resolve import hub_name
from autotune.specs.settings.serving import QUANTISED, Layout, Sharding
from autotune.trials import command as placeholders
from autotune.trials.classify import failure, missing
from autotune.trials.command import Command, Ending, Finished, Resources, Workload
from autotune.trials.context import Headway, Slot, TrialContext
from autotune.trials.function import call_function
from autotune.trials.launcher import Launcher
from autotune.trials.load import ROUNDS, broken_limit
from autotune.trials.outcome import Outcome, Status
from autotune.trials.ranks import NODE_PLACEHOLDERS

_NUMBER = r"(\d[\d,]*(?:\.\d+)?(?:[eE][-+]?\d+)?)"
# What the engines' own benchmarks print, and our own keys for a program of the user's.
PRINTED = {
    METRIC: (
        rf"Output token throughput \(tok/s\):\s*{_NUMBER}",
        rf"{_NUMBER} output tokens/s",
        rf"Total Output Throughput \(tokens/sec\):\s*{_NUMBER}",
        rf"\b{METRIC}\"?\s*[:=]\s*{_NUMBER}",
    ),
    **{
        f"{name.lower()}_ms": (
            rf"(?:Mean {name}|Average \S+ \[{name}\]) \(ms\):\s*{_NUMBER}",
            rf"\b{name.lower()}_ms\"?\s*[:=]\s*{_NUMBER}",
        )
        for name in ("TTFT", "TPOT")
    },
}

# Each is the path of the engine's config file for one replica.
_FILE_PLACEHOLDERS = {f"{name}_config": name for name in MODULES}
# A command of the user's may start any engine.
_ENGINE_OOM = tuple(pattern for module in MODULES.values() for pattern in module.OUT_OF_MEMORY)


@dataclass(frozen=True)
class Method(any_job.Method[Option]):
    start_seconds = 1800  # an engine loads weights and compiles before it serves
    plan: Plan

    @property
    @abstractmethod
    def title(self) -> str: ...

    def why_unable(self, launcher: str) -> str | None:
        """Returns why it can measure no layout of this job."""
        return None

    def their_line(self, option: Option) -> list[str] | None:
        """Returns the user's own server line with this layout in it, if that is what runs."""
        return None

    def work_seconds(self, option: Option) -> float:
        option = at_capacity(option)
        tokens = (1 + ROUNDS) * option.layout.concurrency * option.job.output_tokens
        return tokens / option.value if option.value else 0.0

    def slots(self, plan: Any, launcher: Launcher, jobs: int) -> Sequence[Slot]:
        most = self.resources(max(map(self.ranks, plan.options)), launcher)
        return any_job.slots_for(launcher, jobs, most)

    def ranks(self, option: Option) -> int:
        """That a trial occupies."""
        layout = option.layout
        return layout.replica_gpus * min(layout.replicas, layout.concurrency)

    def resources(self, ranks: int, launcher: Launcher) -> Resources:
        cluster = self.plan.job.cluster
        threads = max(1, cluster.node_cores // cluster.ranks_per_node)
        needs = any_job.resources_for(cluster, launcher, ranks, threads)
        # Servers that keep weights in RAM would compete for its bandwidth.
        return replace(
            needs, exclusive=uses_host(self.plan.job, self.plan.options[0].layout.sharding)
        )

    def one_replica(self, option: Option) -> dict[str, Any]:
        layout = option.layout
        share = -(-layout.concurrency // layout.replicas)
        return option.exportable() | {"replicas": 1, "concurrency": share}


@dataclass(frozen=True)
class SteadyMethod(Method):
    """It sends no stream of its own. For a request rate it gets the load of the full capacity."""

    @abstractmethod
    def run(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome: ...

    def measure(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome:
        outcome = self.run(at_capacity(option), launcher, context)
        if outcome.status is Status.OK and (reason := broken_limit(option.job, outcome.figures)):
            return replace(outcome, status=Status.REJECTED, reason=reason)
        return outcome


@dataclass(frozen=True)
class Function(SteadyMethod):
    name = ran = "function"
    finds_its_gpus = True
    function: Callable[[dict[str, Any]], Any]

    @property
    def title(self) -> str:
        return "your function"

    def check(self, cluster: Cluster, launcher: Launcher) -> None:
        if launcher.remote:
            raise InvalidInput("measure runs in this process, so it takes no launcher.")

    def slots(self, plan: Any, launcher: Launcher, jobs: int) -> Sequence[Slot]:
        return [Slot()] * jobs

    def run(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome:
        outcome = call_function(
            self.function, option.config(), METRIC, positive=True, folder=context.folder
        )
        for key in ("ttft_ms", "tpot_ms", "peak_memory_gib"):
            if not isinstance(value := outcome.figures.get(key, 0), int | float):
                reason = f"the function returned {value!r:.40} as {key}, not a number"
                return Outcome(status=Status.FAILED, reason=reason)
        return outcome


@dataclass(frozen=True)
class UserCommand(SteadyMethod):
    name = ran = "command"
    finds_its_gpus = True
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
        return scaled_note(option) if self._runs_one_replica else []

    def ranks(self, option: Option) -> int:
        return option.layout.replica_gpus if self._runs_one_replica else option.layout.gpus

    def refusal(self, option: Option) -> str | None:
        """A split that the command cannot be told of is held at the one that it must be running."""
        names, layout = self._names, option.layout
        if engines := [_FILE_PLACEHOLDERS[name] for name in names & _FILE_PLACEHOLDERS.keys()]:
            reasons = (refusal_of(self.one_replica(option), engine) for engine in engines)
            return next(filter(None, reasons), None)
        usual, job = Sharding(), option.job
        if (profile := engine(job.engine)).offloads:  # on the GPUs alone, and with all the cores
            threads = max(self.plan.request.space.get("threads") or [0]) or None
            layers = 0 if job.on_cpu else job.shape.layers + 1
            usual = Sharding(
                max_batched_tokens=profile.step_tokens, gpu_layers=layers, threads=threads
            )
        for key in () if "config" in names else Sharding._fields:
            running = self.plan.request.pins.get(key, [getattr(usual, key)])
            if key not in names and running not in ([getattr(layout, key)], [option.config()[key]]):
                return f"your command has no {{{key}}}"
        return None

    def run(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome:
        layout, folder = option.layout, context.folder.resolve()
        config = self.one_replica(option) if self._runs_one_replica else option.config()
        config.pop("evidence", None)
        resources = self.resources(self.ranks(option), launcher)
        folder.mkdir(parents=True, exist_ok=True)
        values = config | NODE_PLACEHOLDERS | {"nodes": resources.nodes, "folder": folder}
        values["model"] = hub_name(config["model"]) or option.job.model.name
        if not self._names & {"concurrency", "config"}:  # so its batch is all that sets its load
            share = -(-config["concurrency"] // config["replicas"])
            values["max_batch"] = min(layout.max_batch, share)
        if "config" in self._names:
            values["config"] = write_text(folder / "config.json", json.dumps(config, indent=2))
        for name in self._names & _FILE_PLACEHOLDERS.keys():
            files = export_for(self.one_replica(option), _FILE_PLACEHOLDERS[name]).files
            (values[name],) = [write_text(folder / file, text) for file, text in files.items()]
        patterns = PRINTED | ({METRIC: (self.regex,)} if self.regex else {})
        found: dict[str, float] = {}
        finished = launcher.run_command(
            Command(placeholders.fill_all(self.argv, values), distributed=True),
            context,
            resources,
            lambda line, stream: found.update(read_printed(line, patterns)),
            [pattern for alternatives in patterns.values() for pattern in alternatives],
        )
        if failed := engine_failure(finished):
            return failed
        if not 0 < found.get(METRIC, 0) < float("inf"):
            return missing(finished, self.regex or f"a line such as `{METRIC}: 1234`")
        value = found.pop(METRIC) * layout.concurrency / config["concurrency"]
        return Outcome(
            status=Status.OK, value=value, samples=(value,), figures=found, log=finished.log
        )


def words_of(command: Any) -> list[str]:
    try:
        return shlex.split(command) if isinstance(command, str) else [str(w) for w in command]
    except (ValueError, TypeError) as error:
        raise InvalidInput(f"The command cannot be split into words: {error}.") from None


def checked_command(plan: Plan, argv: Sequence[str]) -> Sequence[str]:
    own = {*declared(Layout), *_FILE_PLACEHOLDERS, "config"}
    placeholders.check(argv, {*plan.job.config, *own, *NODE_PLACEHOLDERS, "nodes", "folder"})
    names = placeholders.names_in(argv)
    batch_is_fixed = any(
        len(plan.request.space.get(key, ())) == 1 for key in ("max_batch", "concurrency")
    )
    if not batch_is_fixed and not names & (own - {*Sharding._fields, "replicas"}):
        raise InvalidInput(
            "The command is not told the batch. Give it {max_batch} or {concurrency}, or pin the "
            "one that it uses with --max-batch or --concurrency."
        )
    return argv


def checked_regex(regex: str) -> str:
    try:
        groups = re.compile(regex).groups
    except (re.error, TypeError) as error:
        raise InvalidInput(f"metric_regex is not a regular expression: {error}.") from None
    if not groups:
        raise InvalidInput(r"metric_regex needs a group for the number, as in '([\d.]+) tok/s'.")
    return regex


def engine_failure(finished: Finished) -> Outcome | None:
    outcome = failure(finished, _ENGINE_OOM)
    if outcome and GPU_IN_USE in finished.output:
        reason = "another process is using the GPU's memory"
        return replace(outcome, status=Status.TRANSIENT, reason=reason)
    return outcome


def scaled_note(option: Option) -> list[str]:
    count = option.layout.replicas
    note = f"One replica was measured, and its throughput multiplied for the {count} of them."
    return [note] if count > 1 else []


def read_printed(line: str, patterns: Mapping[str, tuple[str, ...]]) -> dict[str, float]:
    """The figures on one line of output."""
    found = {}
    for key, alternatives in patterns.items():
        for match in filter(None, (re.search(pattern, line) for pattern in alternatives)):
            try:
                found[key] = float(match[1].replace(",", ""))
            except (ValueError, AttributeError):
                continue  # the user's own pattern may also match other things
    return found


@dataclass(frozen=True)
class BuiltIn(SteadyMethod):
    name = ran = "builtin"

    def why_unable(self, launcher: str) -> str | None:
        model = self.plan.job.model
        if model.is_plain:
            return None
        return (
            f"the built-in decoder has only plain layers, and {model.short_name} has others; "
            "install the engine, or give your own command after --"
        )

    def refusal(self, option: Option) -> str | None:
        if option.layout.ep == option.layout.attention_dp == 1:
            return None
        return "the built-in decoder has no ep or attention_dp"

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
        job = option.job
        differences = {
            "Every request of the trials had the workload's mean lengths.": job.workload,
            "The trials had no prefix cache, so they understate the job.": job.prefix_hit_rate,
            "The trials measured mean latencies.": job.percentile,
        }
        notes = [note for note, applies in differences.items() if applies]
        if job.engine != "builtin":
            notes.append(
                f"The built-in torch decoder stood in for {engine(job.engine).title}. It has no "
                "CUDA graphs or fused kernels, so the engine will be faster and gain more from tp."
            )
        if {job.precision, job.kv_precision} != {self._dtype}:
            notes.append(f"The built-in decoder kept its weights and KV cache in {self._dtype}.")
        return notes

    def run(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome:
        job, layout = option.job, option.layout
        replicas = min(layout.replicas, layout.concurrency)
        most = layout.max_batch
        if engine(job.engine).paged and option.prediction.fits:  # it would make the others wait
            most = min(most, option.prediction.memory.kv_capacity)
        batches = [min(most, (layout.concurrency + n) // replicas) for n in range(replicas)]
        spec = {
            "config": option.config(),
            "dtype": self._dtype,
            "batches": batches,
            "step_tokens": engine("builtin").step_tokens,
            "rounds": ROUNDS,
        }
        rounds: list[dict[str, float]] = []
        figures: dict[str, Any] = {}
        headway = Headway("round")

        def rate(seconds: float) -> float:
            return sum(batches) * job.output_tokens / seconds

        def on_event(event: dict[str, Any]) -> bool:
            if "seconds" not in event:
                figures.update(event)
                return False
            rounds.append(event)
            headway.advance()
            return context.report(rate(event["seconds"]))

        workload = Workload(
            module="autotune.workloads.decoder_trial",
            spec=spec,
            memory_limit_gib=job.cluster.memory_limit,
        )
        resources = self.resources(self.ranks(option), launcher)
        finished = launcher.run_workload(workload, context, resources, on_event)
        if failed := headway.failure(finished, has_timing=bool(rounds)):
            return failed
        if not rounds:
            return missing(finished, "a timed round")
        seconds, first = (
            statistics.median(each[key] for each in rounds)
            for key in ("seconds", "first_token_seconds")
        )
        # Those in flight without a place in the batch wait for whole rounds.
        # Under a stream they would not all come at once, so that wait would say nothing.
        if not job.request_rate:
            figures["ttft_ms"] = 1e3 * (first + seconds * (layout.concurrency / sum(batches) - 1))
        if job.output_tokens > 1:
            figures["tpot_ms"] = 1e3 * (seconds - first) / (job.output_tokens - 1)
        if warnings := headway.warnings(finished):
            figures["warnings"] = warnings
        stopped = finished.ending is Ending.STOPPED
        return Outcome(
            status=Status.SLOW if stopped else Status.OK,
            value=rate(seconds),
            samples=tuple(rate(each["seconds"]) for each in rounds),
            figures=figures,
            reason="its first rounds showed that it could not win" if stopped else "",
            log=finished.log,
        )
