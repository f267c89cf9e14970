"""Read the user's own description of a GPU and the machine around it.

The fields of `_GpuFile` are the file's keys. Without `like`, those that have no default are needed.
Rates are the data sheet's: dense, and one way.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from autotune.errors import InvalidInput
from autotune.specs.hardware.cluster import Entry, Gpu, generations
from autotune.specs.inputs.files import read_yaml, validated

_Figure = Annotated[float, Field(gt=0, lt=1e7)]
_Count = Annotated[int, Field(gt=0, lt=100_000)]
_NODE_KEYS = {"gpus_per_node", "inter_node_gbps", "node_memory_gib", "node_cores"}


class _GpuFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str | None = None  # for the reader: a config names the GPU by this file's path
    like: str | None = None  # the catalogue entry that gives every figure left out
    generation: str  # one of generations.yaml. It selects the fitted constants
    memory_gib: _Figure
    tflops: _Figure
    fp8_tflops: _Figure | None = None
    bf16: bool = True
    multiprocessors: _Count
    memory_gb_per_second: _Figure
    link: Literal["nvlink", "mesh", "pcie"]
    link_gb_per_second: _Figure  # to all peers together
    pcie_gb_per_second: _Figure  # to the host
    fp4_tflops: _Figure | None = None
    graphics_chip: bool = False  # Ampere or Blackwell, but not the A100's or the B200's chip
    # The best 16-bit matmul that you measure, over `tflops`. Left out, it is the family's usual.
    best_matmul_share: Annotated[float, Field(gt=0, le=1.5)] | None = None
    host_link_gb_per_second: _Figure | None = None  # for a link to the host that is not PCIe
    bridge_gb_per_second: _Figure | None = None
    bridged: bool = False  # NVLink bridges join pairs of PCIe cards
    peer_to_peer: bool = True  # False where messages pass through the host's RAM, as on a GeForce
    nvlink_domain: _Count | None = None
    gpus_per_node: _Count | None = None
    inter_node_gbps: _Figure = 100
    node_memory_gib: _Figure = 512
    node_cores: _Count = 48


def read_gpu_file(
    path: str, listed: Callable[[str], Entry | None], suggestion: Callable[[str], str]
) -> Entry:
    """The two functions look up the name that the file gives as `like`."""
    data: Any = read_yaml(path)
    stated: tuple[str, ...] = ()
    if isinstance(data, dict):
        data = {str(key).strip().lower().replace("-", "_"): value for key, value in data.items()}
        data |= {key: str(data[key]).lower() for key in ("generation", "link") if key in data}
        stated = tuple(data)
        if "like" in data:
            base = listed(str(data["like"]))
            if base is None:
                raise InvalidInput(
                    f"{path}: `like` names no known GPU. {suggestion(str(data['like']))}"
                )
            data = _inherited(base, data) | data
    file = validated(_GpuFile, data, path)
    known = [name for name, each in generations().items() if each.vendor in ("nvidia", "amd")]
    if file.generation not in known:
        raise InvalidInput(f"{path}: generation must be one of {', '.join(known)}.")
    gpu = Gpu(name=path, **file.model_dump(exclude=_NODE_KEYS | {"name", "like"}))
    if gpu.bridged and not (gpu.link == "pcie" and gpu.bridge_gb_per_second):
        raise InvalidInput(f"{path}: `bridged` is for a pcie card with a bridge_gb_per_second.")
    if gpu.link == "pcie":
        gpu = replace(gpu, link_gb_per_second=min(gpu.link_gb_per_second, gpu.pcie_gb_per_second))
    return Entry(gpu, file.model_dump(include=_NODE_KEYS, exclude_none=True), stated)


def _inherited(base: Entry, data: Mapping[str, Any]) -> dict[str, Any]:
    figures = asdict(base.gpu) | dict(base.node)
    if "tflops" in data and (base.gpu.best_matmul_share or 0) > 1:
        figures["best_matmul_share"] = None  # only a GeForce beats its rated peak
    return figures
