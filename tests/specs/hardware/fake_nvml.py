"""Stands in for the driver behind the real pynvml module. No test here runs on a GPU."""

from types import SimpleNamespace

import pynvml


def card(name, memory_gib, *, used_gib=0.0, computing=(), drawing=(), instances=(), slices=7):
    """`computing` and `drawing` are process ids, and `instances` are cards: its MIG instances."""
    return SimpleNamespace(**locals())


def install(monkeypatch, name, count, memory_gib, *, nvlink=True, used_gib=0.0, pcie=(4, 16)):
    gpus = [card(name, memory_gib, used_gib=used_gib) for _ in range(count)]
    install_cards(monkeypatch, *gpus, nvlink=nvlink, pcie=pcie)


def install_cards(monkeypatch, *gpus, nvlink=True, pcie=(4, 16)):
    for index, gpu in enumerate(gpus):
        gpu.uuid = f"GPU-{index}{index}aa"
        for slot, instance in enumerate(gpu.instances):
            instance.uuid = f"MIG-{index}{slot}aa"

    def mig_mode(gpu):
        if not gpu.instances:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [pynvml.NVML_DEVICE_MIG_ENABLE] * 2

    def memory(gpu, version=None):
        if gpu.memory_gib is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return pynvml.c_nvmlMemory_v2_t(
            total=int(gpu.memory_gib * 2**30), used=int(gpu.used_gib * 2**30)
        )

    def processes(pids):
        return [pynvml.c_nvmlProcessInfo_v3_t(pid=pid, usedGpuMemory=2**29) for pid in pids]

    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(gpus),
        "nvmlDeviceGetHandleByIndex": gpus.__getitem__,
        "nvmlDeviceGetUUID": lambda gpu: gpu.uuid,
        "nvmlDeviceGetName": lambda gpu: gpu.name,
        "nvmlDeviceGetMigMode": mig_mode,
        "nvmlDeviceGetMaxMigDeviceCount": lambda gpu: len(gpu.instances),
        "nvmlDeviceGetMigDeviceHandleByIndex": lambda gpu, slot: gpu.instances[slot],
        "nvmlDeviceGetAttributes": lambda gpu: pynvml.c_nvmlDeviceAttributes(
            gpuInstanceSliceCount=gpu.slices
        ),
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetComputeRunningProcesses": lambda gpu: processes(gpu.computing),
        "nvmlDeviceGetGraphicsRunningProcesses": lambda gpu: processes(gpu.drawing),
        "nvmlDeviceGetMaxPcieLinkGeneration": lambda gpu: pcie[0],
        "nvmlDeviceGetMaxPcieLinkWidth": lambda gpu: pcie[1],
        "nvmlDeviceGetP2PStatus": lambda a, b, kind: (
            pynvml.NVML_P2P_STATUS_OK if nvlink else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED
        ),
    }
    for function, answer in answers.items():
        monkeypatch.setattr(pynvml, function, answer)
    for variable in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "AUTOTUNE_SHARE_GPUS"):
        monkeypatch.delenv(variable, raising=False)
