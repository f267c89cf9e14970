"""Ask NVIDIA's driver which GPUs this process may use, and how they are linked."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pynvml

from autotune.specs.hardware.catalogue import MIG_SLICES, recognise
from autotune.specs.hardware.cluster import GIB, Cluster
from autotune.specs.inputs.values import boolean

_T = TypeVar("_T")
# Newer releases of pynvml raise this, which is no NVMLError, for a query that the driver lacks.
_OldDriverError = getattr(pynvml, "NVMLLibraryMismatchError", pynvml.NVMLError)
# One way, per lane, by generation: the PCI-SIG rates less their line coding.
_PCIE_LANE_GB_PER_SECOND = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}
SHARE_VARIABLE = "AUTOTUNE_SHARE_GPUS"
# In a container NVML lists no process from outside it. More than this, with no owner, is a job.
_MOST_UNOWNED_GIB = 4.0
_DISPLAY_CARD_MEMORY = 0.55  # at most, of the largest GPU's
# The eighths of a GPU's memory that a MIG instance of so many compute slices usually has.
_MIG_EIGHTHS = {3: 4, 7: 8}


@dataclass(frozen=True, kw_only=True)
class Device:
    uuid: str  # what CUDA_VISIBLE_DEVICES takes
    index: int  # what it also takes, for a whole GPU, under CUDA_DEVICE_ORDER=PCI_BUS_ID
    name: str
    memory_gib: float
    whole_memory_gib: float  # of the GPU that a MIG instance is part of
    used_gib: float  # by other processes
    busy: bool  # another program computes on it, which a desktop does not
    display: bool  # a small card that only drives the screens
    share: float  # of the whole GPU's multiprocessors: below 1 for a MIG instance
    pcie_gb_per_second: float | None
    nvlink_peers: int  # among the visible devices

    @property
    def idle(self) -> bool:
        """Trials may run on it: it is not busy, or the user lets them share it."""
        return not self.busy or boolean(SHARE_VARIABLE, os.environ.get(SHARE_VARIABLE) or False)


@dataclass(frozen=True, eq=False)
class _Found:
    handle: Any  # of a GPU, or of one of its MIG instances
    gpu: Any
    index: int


def visible_devices(*, with_display_cards: bool = False) -> list[Device]:
    """In CUDA's order. Empty where there is no driver or no GPU."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        count = pynvml.nvmlDeviceGetCount()
        handles = [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
        gpus = [
            [_Found(handle, gpu, index) for handle in _instances(gpu) or [gpu]]
            for index, gpu in enumerate(handles)
            if gpu is not None
        ]
        if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
            # NVML counts along the bus, but CUDA puts the fastest first.
            firsts = [gpu[0] for gpu in gpus]
            gpus.sort(key=lambda gpu: _is_display_card(gpu[0], firsts))
        visible = _visible(gpus)
        devices = [_describe(found, visible) for found in visible]
        return [device for device in devices if with_display_cards or not device.display]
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
        return (
            f"other programs are using {len(devices) - idle} of the {len(devices)} GPUs "
            f"({SHARE_VARIABLE}=1 runs beside them, which disturbs the timings)"
        )
    return None


def _ask(query: Callable[..., _T], *arguments: Any) -> _T | None:
    """Many queries are not supported on one device or another, or by an older driver."""
    try:
        return query(*arguments)
    except (pynvml.NVMLError, _OldDriverError):
        return None


def _instances(handle: Any) -> list[Any]:
    """The MIG instances of a GPU that is split into them."""
    mode = _ask(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return []
    slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    found = (_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots)
    return [instance for instance in found if instance is not None]


def _visible(gpus: Sequence[Sequence[_Found]]) -> list[_Found]:
    """NVML ignores CUDA_VISIBLE_DEVICES, so this applies it as CUDA does.

    Entries are indices or prefixes of UUIDs, and the list ends at the first that names nothing.
    """
    by_index = {str(index): gpu[0] for index, gpu in enumerate(gpus)}
    variable = os.environ.get("CUDA_VISIBLE_DEVICES")
    if variable is None:
        return list(by_index.values())
    by_uuid = {pynvml.nvmlDeviceGetUUID(found.handle): found for gpu in gpus for found in gpu}
    visible = {}
    for entry in map(str.strip, variable.split(",")):
        matches = [found for uuid, found in by_uuid.items() if entry and uuid.startswith(entry)]
        if entry in by_index:
            matches = [by_index[entry]]
        if len(matches) != 1:
            break
        if entry in visible:
            return []  # a repeated entry hides every device
        visible[entry] = matches[0]
    return list(visible.values())


def _memory(handle: Any) -> Any:
    # Version 2 of this query leaves what the driver reserves out of `used`.
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    return memory or pynvml.nvmlDeviceGetMemoryInfo(handle)


def _is_display_card(found: _Found, others: Sequence[_Found]) -> bool:
    """One that the catalogue lacks, beside a GPU of about twice its memory or more."""
    memories = (_ask(_memory, each.handle) for each in (found, *others))
    own, *totals = (memory.total if memory else 0 for memory in memories)
    small = own < _DISPLAY_CARD_MEMORY * max(totals)
    return small and not recognise(pynvml.nvmlDeviceGetName(found.handle), own / GIB)


def _use_by_others(handle: Any) -> tuple[float, bool]:
    """The GiB that other processes hold, and whether one of them computes."""
    computing = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    # A compositor or a browser may be in both lists, and on Windows most programs are.
    drawing = {p.pid for p in _ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []}
    own = sum(p.usedGpuMemory or 0 for p in computing if p.pid == os.getpid())
    used_gib = max(0, _memory(handle).used - own) / GIB
    jobs = {process.pid for process in computing} - drawing - {os.getpid()}
    return used_gib, bool(jobs) or (not drawing and used_gib > _MOST_UNOWNED_GIB)


def _describe(found: _Found, visible: Sequence[_Found]) -> Device:
    handle = found.handle
    total = whole = _memory(handle).total
    slices = MIG_SLICES
    if handle is not found.gpu:
        slices = pynvml.nvmlDeviceGetAttributes(handle).gpuInstanceSliceCount
        parent = _ask(_memory, found.gpu)  # which takes privileges that a container may lack
        whole = parent.total if parent else total * 8 / _MIG_EIGHTHS.get(slices, slices)
    used_gib, busy = _use_by_others(handle)
    lane = _PCIE_LANE_GB_PER_SECOND.get(
        _ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, found.gpu) or 0
    )
    lanes = _ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth, found.gpu)
    nvlink = pynvml.NVML_P2P_CAPS_INDEX_NVLINK
    return Device(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        index=found.index,
        name=pynvml.nvmlDeviceGetName(handle),
        memory_gib=total / GIB,
        whole_memory_gib=whole / GIB,
        used_gib=used_gib,
        busy=busy,
        display=_is_display_card(found, visible),
        share=slices / MIG_SLICES,
        pcie_gb_per_second=lane * lanes if lane and lanes else None,
        nvlink_peers=sum(
            _ask(pynvml.nvmlDeviceGetP2PStatus, handle, peer.handle, nvlink)
            == pynvml.NVML_P2P_STATUS_OK
            for peer in visible
            if peer is not found
        ),
    )
