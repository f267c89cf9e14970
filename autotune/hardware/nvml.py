"""Ask NVIDIA's driver which GPUs this process may use, and how they are linked."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pynvml

from autotune.hardware.cluster import GIB, Cluster

_T = TypeVar("_T")
# One way, per lane, by generation: the PCI-SIG rates less their line coding.
_PCIE_LANE_GB_PER_SECOND = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}
_BUSY_ABOVE_GIB = 1.0  # a desktop session holds a few hundred MiB


@dataclass(frozen=True, kw_only=True)
class Device:
    uuid: str  # what CUDA_VISIBLE_DEVICES takes
    name: str
    memory_gib: float
    used_gib: float
    share: float  # of the whole GPU's multiprocessors: below 1 for a MIG instance
    pcie_gb_per_second: float | None
    nvlink_peers: int  # among the visible devices

    @property
    def idle(self) -> bool:
        return self.used_gib < _BUSY_ABOVE_GIB


def visible_devices() -> list[Device]:
    """In CUDA's order. Empty where there is no driver or no GPU."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        count = pynvml.nvmlDeviceGetCount()
        found = [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
        handles = _visible([handle for handle in found if handle is not None])
        return [_describe(handle, handles) for handle in handles]
    except pynvml.NVMLError:
        return []
    finally:
        pynvml.nvmlShutdown()


def why_unavailable(cluster: Cluster) -> str | None:
    """Why trials cannot run on the cluster's GPUs here and now."""
    devices = visible_devices()
    idle = sum(device.idle for device in devices)
    if not devices:
        return "this machine has no NVIDIA GPU"
    if not cluster.detected:
        return f"this machine has {devices[0].name}, not {cluster.gpu.name}"
    if len(devices) < cluster.gpus:
        return f"the job needs {cluster.gpus} GPUs and this machine has {len(devices)}"
    if idle < cluster.gpus:
        return f"other programs are using {len(devices) - idle} of the {len(devices)} GPUs"
    return None


def _ask(query: Callable[..., _T], *arguments: Any) -> _T | None:
    """Many queries are not supported on one device or another."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _instances(handle: Any) -> list[Any]:
    """The MIG instances of a GPU that is split into them."""
    mode = _ask(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return []
    slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    found = (_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots)
    return [instance for instance in found if instance is not None]


def _visible(gpus: Sequence[Any]) -> list[Any]:
    """NVML ignores CUDA_VISIBLE_DEVICES, so this applies it as CUDA does.

    Entries are indices or prefixes of UUIDs, and the list ends at the first that names nothing.
    """
    by_index = {str(index): (_instances(gpu) or [gpu])[0] for index, gpu in enumerate(gpus)}
    variable = os.environ.get("CUDA_VISIBLE_DEVICES")
    if variable is None:
        return list(by_index.values())
    by_uuid = {
        pynvml.nvmlDeviceGetUUID(handle): handle
        for gpu in gpus
        for handle in _instances(gpu) or [gpu]
    }
    visible = {}
    for entry in map(str.strip, variable.split(",")):
        matches = [handle for uuid, handle in by_uuid.items() if entry and uuid.startswith(entry)]
        if entry in by_index:
            matches = [by_index[entry]]
        if len(matches) != 1:
            break
        if entry in visible:
            return []  # a repeated entry hides every device
        visible[entry] = matches[0]
    return list(visible.values())


def _describe(handle: Any, visible: Sequence[Any]) -> Device:
    # Version 2 of this query leaves what the driver reserves out of `used`.
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = memory or pynvml.nvmlDeviceGetMemoryInfo(handle)
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    is_instance = uuid.startswith("MIG-")
    lane = _PCIE_LANE_GB_PER_SECOND.get(
        _ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle) or 0
    )
    lanes = _ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle)
    nvlink = pynvml.NVML_P2P_CAPS_INDEX_NVLINK
    return Device(
        uuid=uuid,
        name=pynvml.nvmlDeviceGetName(handle),
        memory_gib=memory.total / GIB,
        used_gib=memory.used / GIB,
        # A GPU has seven slices to share out.
        share=pynvml.nvmlDeviceGetAttributes(handle).gpuInstanceSliceCount / 7
        if is_instance
        else 1,
        pcie_gb_per_second=lane * lanes if lane and lanes else None,
        nvlink_peers=sum(
            _ask(pynvml.nvmlDeviceGetP2PStatus, handle, peer, nvlink) == pynvml.NVML_P2P_STATUS_OK
            for peer in visible
            if peer is not handle
        ),
    )
