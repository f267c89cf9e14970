"""What `autotune hardware` shows."""

from dataclasses import asdict
from typing import Any

from autotune.specs.hardware.apple import apple_chips
from autotune.specs.hardware.catalogue import catalogue, recognise
from autotune.specs.hardware.cluster import instances
from autotune.specs.hardware.host import this_host
from autotune.specs.hardware.nvml import visible_devices


def hardware() -> dict[str, Any]:
    gpus = []
    for device in visible_devices(with_display_cards=True):
        entry = recognise(device.name, device.whole_memory_gib)
        gpus.append(asdict(device) | {"idle": not device.busy, "gpu": entry and entry.gpu.name})
    return {
        "detected": {"gpus": gpus, **asdict(this_host())},
        "catalogue": [asdict(entry.gpu) for entry in catalogue().values()],
        "apple_chips": list(apple_chips()),
        "instances": [{"name": name, **entry} for name, entry in instances().items()],
    }
