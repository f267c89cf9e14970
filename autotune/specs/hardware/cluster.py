"""The hardware that a job is planned for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any, Literal, get_args

from autotune.errors import InvalidInput
from autotune.specs.inputs.files import package_data
from autotune.specs.inputs.settings import declared, setting
from autotune.specs.inputs.values import fold, nearest, number

GIB = 2**30
MAX_GPUS = 2**17
_ONLY_WHERE_STATED = ("nvlink_domain", "network", "instance")
Network = Literal["infiniband", "roce", "efa", "slingshot", "tcpx", "tcpxo", "tcp"]
NETWORKS: tuple[Network, ...] = get_args(Network)
# Those of a GPU that the studies of format 1 hold.
_FIRST_FIGURES = frozenset(
    """name generation memory_gib tflops fp8_tflops bf16 multiprocessors memory_gb_per_second link
    link_gb_per_second pcie_gb_per_second""".split()  # noqa: SIM905
)
_GIB_PER_UNIT = {"k": 2**-20, "m": 2**-10, "g": 1, "t": 2**10}
_INSTANCE_PREFIXES = ("standard-", "ml.")  # Azure's and SageMaker's, for the same machines


def instances() -> dict[str, dict[str, Any]]:
    return package_data("specs/hardware", "instances.yaml")


def instance_name(value: Any) -> str:
    """Returns the name as we spell it, whatever its letter case and its kind of dash."""
    wanted = fold(str(value))
    for prefix in _INSTANCE_PREFIXES:
        wanted = wanted.removeprefix(prefix)
    for name in instances():
        if fold(name) == wanted:
            return name
    closest = nearest(wanted, instances())
    raise InvalidInput(
        f"Unknown instance {value!r:.80}. {f'Did you mean {closest}? ' if closest else ''}"
        "`autotune hardware` lists those that are known. Describe any other with --gpu, "
        "--gpus-per-node and --inter-node-gbps."
    )


def _memory_limit_gib(value: Any) -> float:
    if size := re.fullmatch(r"([\d.]+)\s*([kmgt])(i?b)?", str(value).strip().lower()):
        return number("memory_limit", size[1]) * _GIB_PER_UNIT[size[2]]
    return number("memory_limit (GiB, or with a unit, as in 512MiB)", value, high=1e5)


@dataclass(frozen=True, kw_only=True)
class Generation:
    """An entry of generations.yaml, which explains the fields."""

    vendor: str | None = None
    runs: Sequence[str] = ()
    flash_attention: str | None = None
    server_ram_gb_per_second: float | None = None


@cache
def generations() -> dict[str, Generation]:
    entries = package_data("specs/hardware", "generations.yaml")
    return {name: Generation(**entry) for name, entry in entries.items()}


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """Data-sheet figures. Rates are dense and one-way; what is reached of them is fitted."""

    name: str
    generation: str  # a key of generations.yaml
    memory_gib: float  # as nvidia-smi totals it
    tflops: float  # 16-bit matmul
    fp8_tflops: float | None = None
    bf16: bool = True
    multiprocessors: int
    memory_gb_per_second: float
    link: str  # nvlink, mesh (a link of its own to each peer) or pcie
    link_gb_per_second: float  # to all peers together
    pcie_gb_per_second: float
    fp4_tflops: float | None = None
    # The graphics chips of Ampere and Blackwell have less shared memory than the A100 and the B200
    # and lack their matmul instructions, so they run other kernels.
    graphics_chip: bool = False
    best_matmul_share: float | None = None  # of `tflops`, in the best matmul published for it
    host_link_gb_per_second: float | None = None  # Grace's NVLink-C2C, in place of PCIe
    bridge_gb_per_second: float | None = None  # of the optional NVLink bridge between two cards
    bridged: bool = False  # such bridges are fitted
    peer_to_peer: bool = True  # without it, messages between GPUs pass through the host's memory
    nvlink_domain: int | None = None  # GPUs that NVLink joins, where they are more than a node

    @property
    def capabilities(self) -> Generation:
        return generations()[self.generation]

    @property
    def host_gb_per_second(self) -> float:
        """Between the GPU and the host's memory."""
        return self.host_link_gb_per_second or self.pcie_gb_per_second


@dataclass(frozen=True, kw_only=True)
class Cluster:
    gpu: Gpu = setting(
        help="From `autotune hardware`, or a file. Default: detected.", accepts="AnyPath"
    )
    gpus: int = setting(help="GPUs in all. Default: those detected.", high=MAX_GPUS)
    gpus_per_node: int = setting(help="GPUs in each node.", high=1024)
    inter_node_gbps: float = setting(
        help="Network speed of a whole node, in Gbit/s.", low=0.001, high=1e6
    )
    node_memory_gib: float = setting(help="RAM in each node.", low=0.001, high=1e6)
    node_cores: int = setting(help="Physical cores in each node.", high=2**14)
    instance: str | None = setting(
        None,
        help="A cloud instance from `autotune hardware`. It sets the GPU, node and network.",
        read=instance_name,
    )
    network: Network | None = setting(
        None, help="The kind of network between nodes. Default: priced like InfiniBand."
    )
    nvlink_domain: int | None = setting(
        None,
        help="GPUs that NVLink joins across nodes. Default: 72 for gb200 and gb300, else a node.",
        high=MAX_GPUS,
    )
    # With cpu, each "GPU" is a gloo rank, and `gpu.memory_gib` is its limit.
    device: Literal["cuda", "cpu"] = setting("cuda", help="cpu runs the ranks as CPU processes.")
    memory_limit: float | None = setting(
        None,
        help="Memory that each rank may use, as in 20 or 512MiB.",
        read=_memory_limit_gib,
        accepts="float | str",
        metavar="GIB",
    )
    detected: bool = False  # these GPUs are this machine's own
    # A GPU that is no catalogue entry as it stands, before any memory is taken off it.
    own_gpu: Gpu | None = None
    stated_figures: tuple[str, ...] = ()  # the keys of its file
    notes: tuple[str, ...] = ()  # what was assumed of the GPUs, for the user to see
    node_note: str = ""  # and of the machines around them

    def config(self) -> dict[str, Any]:
        """Returns its part of a config."""
        values = {key: getattr(self, key) for key in declared(Cluster)} | {"gpu": self.gpu.name}
        return {k: v for k, v in values.items() if v is not None or k not in _ONLY_WHERE_STATED}

    @property
    def gpu_figures(self) -> dict[str, Any] | None:
        """What a study holds of `own_gpu`. A later figure counts only where a file states it."""
        if self.own_gpu is None:
            return None
        figures = asdict(self.own_gpu).items()
        return {k: v for k, v in figures if k in _FIRST_FIGURES or k in self.stated_figures}

    @property
    def assumptions(self) -> tuple[str, ...]:
        return (*self.notes, self.node_note) if self.node_note else self.notes

    @property
    def nodes(self) -> int:
        return -(-self.gpus // self.gpus_per_node)

    @property
    def ranks_per_node(self) -> int:
        return min(self.gpus, self.gpus_per_node)

    @property
    def gpus_per_domain(self) -> int:
        """GPUs that reach each other without the network: a node, or a rack such as an NVL72."""
        return max(self.gpus_per_node, self.nvlink_domain or self.gpu.nvlink_domain or 0)


@dataclass(frozen=True)
class Entry:
    """A GPU of the catalogue or of the user's file."""

    gpu: Gpu
    node: Mapping[str, Any]  # what to assume of the machine around it
    stated_figures: tuple[str, ...] = ()  # the keys of the user's file
