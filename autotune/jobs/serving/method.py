"""What the ways of measuring a serving layout share. Each gives output tokens a second in all."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from autotune.frameworks.engines.benchmark import ROUNDS
from autotune.jobs.planning.slots import slots_for
from autotune.jobs.serving.job import broken_limit
from autotune.jobs.serving.plan import Plan
from autotune.jobs.serving.planner import Option, at_capacity
from autotune.specs.settings.serving import Job
from autotune.trials.command import Resources
from autotune.trials.context import TrialContext
from autotune.trials.launcher import Launcher
from autotune.trials.limit import with_limit
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Runner, Settings

_START_SECONDS = 1800  # an engine loads weights and compiles before it serves


@dataclass(frozen=True)
class Method(ABC):
    kind: ClassVar[str]  # as a study stores it
    sends_stream: ClassVar[bool] = True  # it may send the job's request rate, for all we know
    plan: Plan

    @property
    @abstractmethod
    def title(self) -> str: ...

    @property
    def stands_in_because(self) -> str | None:
        """Why it is not the job's own engine that would be measured."""
        return None

    @property
    def cannot_run_because(self) -> str | None:
        return None

    def identity(self) -> dict[str, Any]:
        """What must be the same for a study to resume."""
        return {"measured_by": self.kind}

    def notes(self, option: Option) -> list[str]:
        """What the user should know of how this layout was measured."""
        return []

    def can_measure(self, option: Option) -> bool:
        return True

    @abstractmethod
    def run(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome: ...

    def measure(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome:
        outcome = self.run(option, launcher, context)
        if option.job.request_rate and not self.sends_stream:
            # A steady load at capacity says nothing of the latencies at the rate that was asked.
            kept = {k: v for k, v in outcome.figures.items() if k not in ("ttft_ms", "tpot_ms")}
            return replace(outcome, figures=kept)
        if outcome.status is Status.OK and (reason := broken_limit(option.job, outcome.figures)):
            return replace(outcome, status=Status.REJECTED, reason=reason)
        return outcome

    def runner(self, launcher: Launcher, trial_timeout: float | None = None) -> Runner:
        """Without the user's `trial_timeout`, each trial's limit follows from its prediction."""

        def measure(settings: Settings, context: TrialContext) -> Outcome:
            option = at_capacity(self.plan.option(settings))
            if trial_timeout is None:
                tokens = (1 + ROUNDS) * option.layout.concurrency * option.job.output_tokens
                rate = option.value
                context = with_limit(context, _START_SECONDS, tokens / rate if rate else 0.0)
            return self.measure(option, launcher, context)

        most = self.resources(max(map(self.ranks, self.plan.options)), launcher)
        return Runner(
            measure=measure,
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

    def one_replica(self, option: Option) -> dict[str, Any]:
        layout = option.layout
        share = -(-layout.concurrency // layout.replicas)
        return option.config() | {"replicas": 1, "concurrency": share}


def traffic_notes(job: Job) -> list[str]:
    """Returns where the traffic of our own trials differs from the job's."""
    notes = {
        "Every request of the trials had the workload's mean lengths.": job.workload,
        "The trials had no prefix cache, so they understate the job.": job.prefix_hit_rate,
        "The trials measured mean latencies.": job.percentile and not job.request_rate,
    }
    return [note for note, applies in notes.items() if applies]
