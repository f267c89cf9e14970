"""What the ways of measuring a serving layout share. Each gives output tokens a second in all."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from autotune.frameworks.engines.benchmark import ROUNDS
from autotune.jobs.planning import method as any_job
from autotune.jobs.serving.job import broken_limit
from autotune.jobs.serving.plan import Plan
from autotune.jobs.serving.planner import Option, at_capacity
from autotune.specs.settings.serving import Job
from autotune.trials.command import Resources
from autotune.trials.context import Slot, TrialContext
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome, Status


@dataclass(frozen=True)
class Method(any_job.Method[Option]):
    start_seconds = 1800  # an engine loads weights and compiles before it serves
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

    @abstractmethod
    def run(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome: ...

    def measure(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome:
        option = at_capacity(option)
        outcome = self.run(option, launcher, context)
        if option.job.request_rate and not self.sends_stream:
            # A steady load at capacity says nothing of the latencies at the rate that was asked.
            kept = {k: v for k, v in outcome.figures.items() if k not in ("ttft_ms", "tpot_ms")}
            return replace(outcome, figures=kept)
        if outcome.status is Status.OK and (reason := broken_limit(option.job, outcome.figures)):
            return replace(outcome, status=Status.REJECTED, reason=reason)
        return outcome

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
        return any_job.resources_for(cluster, launcher, ranks, threads)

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
