"""A method is a way of timing layouts. Training and serving each have a few of them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal

from autotune.jobs.planning.plan import BasePlan, OptionT
from autotune.specs.hardware import nvml, topology
from autotune.specs.hardware.cluster import Cluster
from autotune.trials.command import Resources
from autotune.trials.context import Slot, TrialContext, with_limit
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome
from autotune.tuning.problem import Runner, Settings
from autotune.tuning.running import RunOptions

Ran = Literal["command", "function", "server", "builtin"]


@dataclass(frozen=True)
class Method(ABC, Generic[OptionT]):
    name: ClassVar[str]  # under which a study stores it
    ran: ClassVar[Ran]  # what the answer says has run
    finds_its_gpus: ClassVar[bool] = False  # as the user's own command or function does
    start_seconds: ClassVar[float]  # that a trial's time limit allows for its start-up

    @abstractmethod
    def measure(self, option: OptionT, launcher: Launcher, context: TrialContext) -> Outcome:
        """Runs one trial. Its value is in the metric of the search."""

    @abstractmethod
    def work_seconds(self, option: OptionT) -> float:
        """Returns how long a trial is predicted to work, once it has started."""

    @abstractmethod
    def slots(
        self, plan: BasePlan[Any, Any, OptionT], launcher: Launcher, jobs: int
    ) -> Sequence[Slot]:
        """Returns up to `jobs` shares of the hardware, on each of which a trial can run."""

    @property
    def basis(self) -> str:
        """Of its trials. It is "projected" where a part of each is predicted."""
        return "measured"

    def offer(self, cluster: Cluster) -> str:
        """Returns a sentence on another way to run trials, where this machine cannot run these."""
        return ""

    def identity(self) -> dict[str, Any]:
        """Returns what must be the same for a study to resume."""
        return {"measured_by": self.name}

    def refusal(self, option: OptionT) -> str | None:
        """Returns why this layout cannot be timed in this way."""
        return None

    def notes(self, option: OptionT) -> list[str]:
        """Returns what the user should know of how this layout was timed."""
        return []

    def check(self, cluster: Cluster, launcher: Launcher) -> None:
        """Raises InvalidInput where no trial of this method could run."""
        return

    def why_no_gpus(self, cluster: Cluster, options: RunOptions) -> str | None:
        """Returns why this machine cannot run the trials, where it is this machine that must."""
        if self.finds_its_gpus or options.launcher != "local" or cluster.device == "cpu":
            return None
        if cluster.detected and cluster.gpu.capabilities.vendor == "apple":
            return None
        return nvml.why_unavailable(cluster)

    def runner(self, plan: BasePlan[Any, Any, OptionT], options: RunOptions) -> Runner:
        """Without the user's `trial_timeout`, each trial's limit follows from its prediction."""
        launcher = options.open_launcher()
        self.check(plan.job.cluster, launcher)

        def measure(settings: Settings, context: TrialContext) -> Outcome:
            option = plan.option(settings)
            if options.trial_timeout is None:
                context = with_limit(context, self.start_seconds, self.work_seconds(option))
            return self.measure(option, launcher, context)

        return Runner(
            measure=measure,
            slots=lambda jobs: self.slots(plan, launcher, jobs),
            cancel=launcher.cancel,
            close=launcher.close,
        )


def resources_for(cluster: Cluster, launcher: Launcher, ranks: int, threads: int = 1) -> Resources:
    # Without a scheduler, CPU ranks all run here, however many nodes they stand for.
    per_node = cluster.gpus_per_node if launcher.remote or cluster.device == "cuda" else None
    return Resources(ranks=ranks, ranks_per_node=per_node, device=cluster.device, threads=threads)


def has_gpus() -> bool:
    return bool(nvml.visible_devices()) or Path("/dev/kfd").exists()  # NVML does not see AMD's


def slots_for(launcher: Launcher, jobs: int, resources: Resources) -> list[Slot]:
    """Divides this machine's idle GPUs and usable cores among trials that run side by side."""
    if launcher.remote or resources.nodes > 1:
        return launcher.slots(jobs, resources)
    devices = nvml.visible_devices() if resources.device == "cuda" else []
    # SGLang puts these into a file name, which UUIDs make too long. A MIG instance has no index.
    gpus = [d.uuid if d.uuid.startswith("MIG-") else str(d.index) for d in devices if d.idle]
    machine = topology.detect()
    cores = [core.cpus for core in machine.performance_cores][: machine.usable]
    return launcher.slots(jobs, resources, gpus if len(gpus) >= resources.ranks else (), cores)
