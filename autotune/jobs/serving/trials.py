"""Chooses how an inference search is measured."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.engine_registry import MODULES
from autotune.frameworks.engines.benchmark import THROUGHPUT, Benchmark
from autotune.frameworks.engines.deployment import needs_other_checkpoint
from autotune.frameworks.engines.profile import engine
from autotune.jobs.serving.builtin_trials import BuiltIn
from autotune.jobs.serving.command_trials import (
    EngineBenchmark,
    UserCommand,
    checked_command,
    checked_regex,
)
from autotune.jobs.serving.method import Method
from autotune.jobs.serving.plan import Plan
from autotune.jobs.serving.planner import Option
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.inputs.settings import stated
from autotune.specs.settings.serving import Trials
from autotune.trials.context import Slot, TrialContext
from autotune.trials.function import call_function
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome, Status


@dataclass(frozen=True)
class Function(Method):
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
            self.function, option.config(), THROUGHPUT, positive=True, folder=context.folder
        )
        for key in ("ttft_ms", "tpot_ms", "peak_memory_gib"):
            if not isinstance(value := outcome.figures.get(key, 0), int | float):
                reason = f"the function returned {value!r:.40} as {key}, not a number"
                return Outcome(status=Status.FAILED, reason=reason)
        return outcome


def choose_method(
    plan: Plan, values: Mapping[str, Any], command: Any, measure: Any, remote: bool
) -> Method:
    """The user's own function or command, else the engine's benchmark, else the built-in one."""
    job, trials = plan.job, Trials(**stated(Trials, values))
    asked, regex = trials.benchmark, trials.metric_regex
    if sum([bool(command), measure is not None, asked != "auto"]) > 1:
        raise InvalidInput("Give only one of a command, `measure` and `benchmark`.")
    if regex is not None and not command:
        raise InvalidInput("metric_regex reads a command's output. Add the command after --.")
    if measure is not None:
        if not callable(measure):
            raise InvalidInput(f"measure must be a function of the config, not {measure!r:.60}.")
        return Function(plan, measure)
    if command:
        return UserCommand(plan, checked_command(plan, command), regex and checked_regex(regex))
    benchmark = MODULES[job.engine].BENCHMARK if job.engine in MODULES else None
    refusal = _refusal(plan, benchmark, remote and asked == "engine")
    if asked == "engine" and refusal:
        raise InvalidInput(f"The engine's own benchmark cannot run: {refusal}.")
    if benchmark is None or refusal or asked == "builtin":
        return BuiltIn(plan, refusal)
    return EngineBenchmark(plan, benchmark)


def _refusal(plan: Plan, benchmark: Benchmark | None, on_other_nodes: bool) -> str | None:
    job = plan.job
    if benchmark is None:
        return f"autotune knows no benchmark of {engine(job.engine).title}"
    if not (on_other_nodes or benchmark.installed):
        return f"{benchmark.program} is not on PATH"
    if job.model.source == "shape" or not job.model.hub_name:
        return f"{benchmark.title} needs a model with weights, from the Hub or a folder"
    if needs_other_checkpoint(job):
        return f"{benchmark.title} needs a checkpoint whose weights are in {job.precision}"
    return None
