"""Read the user's own description of a GPU and the machine around it."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from autotune.hardware.cluster import Entry, Gpu
from autotune.inputs.files import read_yaml, validated
from autotune.inputs.values import choice

_Figure = Annotated[float, Field(gt=0, lt=1e7)]
_Count = Annotated[int, Field(gt=0, lt=100_000)]
_NODE_KEYS = {"gpus_per_node", "inter_node_gbps", "node_memory_gib", "node_cores"}


class _GpuFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str | None = None  # for the reader: a config names the GPU by this file's path
    like: str | None = None  # the catalogue entry that gives every figure left out
    generation: Literal[
        "volta", "turing", "ampere", "ada", "hopper", "blackwell", "cdna2", "cdna3", "cdna4"
    ]
    memory_gib: _Figure
    tflops: _Figure
    fp8_tflops: _Figure | None = None
    bf16: bool = True
    multiprocessors: _Count
    memory_gb_per_second: _Figure
    link: Literal["nvlink", "mesh", "pcie"]
    link_gb_per_second: _Figure
    pcie_gb_per_second: _Figure
    fp4_tflops: _Figure | None = None
    graphics_chip: bool = False
    best_matmul_share: Annotated[float, Field(gt=0, le=1.5)] | None = None
    host_link_gb_per_second: _Figure | None = None
    bridge_gb_per_second: _Figure | None = None
    bridged: bool = False
    peer_to_peer: bool = True
    nvlink_domain: _Count | None = None
    gpus_per_node: _Count | None = None
    inter_node_gbps: _Figure = 100
    node_memory_gib: _Figure = 512
    node_cores: _Count = 48


def read_gpu_file(path: str, catalogue: Mapping[str, Entry]) -> Entry:
    data: Any = read_yaml(path)
    if isinstance(data, dict):
        data = {str(key).strip().lower().replace("-", "_"): value for key, value in data.items()}
        data |= {key: str(data[key]).lower() for key in ("generation", "link") if key in data}
        if "like" in data:
            base = catalogue[choice(f"`like` in {path}:", data["like"], catalogue)]
            data = asdict(base.gpu) | dict(base.node) | data
    file = validated(_GpuFile, data, path)
    gpu = Gpu(name=path, **file.model_dump(exclude=_NODE_KEYS | {"name", "like"}))
    if gpu.link == "pcie":
        gpu = replace(gpu, link_gb_per_second=min(gpu.link_gb_per_second, gpu.pcie_gb_per_second))
    return Entry(gpu, file.model_dump(include=_NODE_KEYS, exclude_none=True))
