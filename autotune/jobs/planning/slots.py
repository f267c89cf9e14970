"""This machine's idle GPUs and usable cores, divided among trials that run side by side."""

from pathlib import Path

from autotune.specs.hardware import nvml, topology
from autotune.trials.command import Resources
from autotune.trials.context import Slot
from autotune.trials.launcher import Launcher


def has_gpus() -> bool:
    return bool(nvml.visible_devices()) or Path("/dev/kfd").exists()  # NVML does not see AMD's


def slots_for(launcher: Launcher, jobs: int, resources: Resources) -> list[Slot]:
    if launcher.remote or resources.nodes > 1:
        return launcher.slots(jobs, resources)
    devices = nvml.visible_devices() if resources.device == "cuda" else []
    # SGLang puts these into a file name, which UUIDs make too long. A MIG instance has no index.
    gpus = [d.uuid if d.uuid.startswith("MIG-") else str(d.index) for d in devices if d.idle]
    machine = topology.detect()
    cores = [core.cpus for core in machine.performance_cores][: machine.usable]
    return launcher.slots(jobs, resources, gpus if len(gpus) >= resources.ranks else (), cores)
