"""Stands in for the driver behind the real pynvml module. No test here runs on a GPU."""

from types import SimpleNamespace

import pynvml


def install(monkeypatch, name, count, memory_gib, *, nvlink=True, used_gib=0.0, pcie=(4, 16)):
    gpus = [SimpleNamespace(uuid=f"GPU-{index}{index}aa") for index in range(count)]

    def unsupported(*arguments):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: count,
        "nvmlDeviceGetHandleByIndex": gpus.__getitem__,
        "nvmlDeviceGetUUID": lambda gpu: gpu.uuid,
        "nvmlDeviceGetName": lambda gpu: name,
        "nvmlDeviceGetMigMode": unsupported,
        "nvmlDeviceGetMemoryInfo": lambda gpu, version=None: SimpleNamespace(
            total=int(memory_gib * 2**30), used=int(used_gib * 2**30)
        ),
        "nvmlDeviceGetMaxPcieLinkGeneration": lambda gpu: pcie[0],
        "nvmlDeviceGetMaxPcieLinkWidth": lambda gpu: pcie[1],
        "nvmlDeviceGetP2PStatus": lambda a, b, kind: (
            pynvml.NVML_P2P_STATUS_OK if nvlink else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED
        ),
    }
    for function, answer in answers.items():
        monkeypatch.setattr(pynvml, function, answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
