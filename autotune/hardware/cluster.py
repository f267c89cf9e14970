"""The hardware that a job is planned for."""

from dataclasses import dataclass

GIB = 2**30


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """Data-sheet figures. Rates are dense and one-way; what is reached of them is fitted."""

    name: str
    generation: str  # volta, turing, ampere, ada, hopper, blackwell, cdna3, or cpu
    memory_gib: float  # as nvidia-smi totals it
    tflops: float  # 16-bit matmul
    fp8_tflops: float | None = None
    bf16: bool = True
    multiprocessors: int
    memory_gb_per_second: float
    link: str  # nvlink, mesh (a link of its own to each peer) or pcie
    link_gb_per_second: float  # to all peers together
    pcie_gb_per_second: float


@dataclass(frozen=True, kw_only=True)
class Cluster:
    gpu: Gpu
    gpus: int
    gpus_per_node: int
    inter_node_gbps: float  # Gbit/s for a whole node
    node_memory_gib: float
    node_cores: int  # physical
    device: str = "cuda"  # cpu: each "GPU" is a gloo rank, and `gpu.memory_gib` its limit
    memory_limit: float | None = None  # GiB per rank, where the user set one
    detected: bool = False  # these GPUs are this machine's own
    # A GPU that is no catalogue entry as it stands, before any memory is taken off it.
    own_gpu: Gpu | None = None
    notes: tuple[str, ...] = ()  # what was assumed of the GPUs, for the user to see
    node_note: str = ""  # and of the machines around them

    @property
    def assumptions(self) -> tuple[str, ...]:
        return (*self.notes, self.node_note) if self.node_note else self.notes

    @property
    def nodes(self) -> int:
        return -(-self.gpus // self.gpus_per_node)

    @property
    def ranks_per_node(self) -> int:
        return min(self.gpus, self.gpus_per_node)
