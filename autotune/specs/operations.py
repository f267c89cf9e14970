"""The operations that a model's parts list."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

TENSOR_CORE_MULTIPLE = 8

Seconds = dict[str, float]  # by cause


class Format(NamedTuple):
    """How a matmul's weights are stored, and the type that its tensor cores multiply."""

    weight_bytes: float  # with the scales
    arithmetic: Literal["fp32", "16-bit", "fp8", "int8", "fp4"]


# GPTQ and AWQ keep a 16-bit scale and a zero point for each group of 128. The MX formats keep one
# byte for each 32 values, and NVFP4 one for each 16.
_INT4_BYTES, _MXFP4_BYTES, _NVFP4_BYTES = 0.5 + 2.5 / 128, 0.5 + 1 / 32, 0.5 + 1 / 16
FORMATS = {
    "fp32": Format(4, "fp32"),
    "bf16": Format(2, "16-bit"),
    "fp16": Format(2, "16-bit"),
    "fp8": Format(1, "fp8"),  # one scale for a tensor or a row
    "fp8-block": Format(1 + 4 / 128**2, "fp8"),
    "mxfp8": Format(1 + 1 / 32, "fp8"),
    "int8": Format(1, "int8"),
    "w8a16": Format(1, "16-bit"),
    "int4": Format(_INT4_BYTES, "16-bit"),
    "w4a16": Format(_INT4_BYTES, "16-bit"),
    "nvfp4": Format(_NVFP4_BYTES, "fp4"),
    "fp4": Format(_NVFP4_BYTES, "fp4"),  # training's recipe is NVFP4
    "mxfp4": Format(_MXFP4_BYTES, "fp8"),  # as the engines run it on Blackwell
    "mxfp4-a8": Format(_MXFP4_BYTES, "fp8"),
    "mxfp4-a16": Format(_MXFP4_BYTES, "16-bit"),
}
PRECISION_BYTES = {name: each.weight_bytes for name, each in FORMATS.items()}


class Matmul(NamedTuple):
    """`copies` products of (m x k) by (k x n), in one kernel. In a forward pass, m counts tokens.

    The time of a narrow format includes quantising the input.
    """

    m: float
    n: float
    k: float
    precision: str  # of the weights: a key of FORMATS
    copies: float = 1  # of a batched or grouped product
    frozen: bool = False  # its weights need no gradient
    output_layer: bool = False
    aligned: bool = True  # to what tensor cores need
    grouped: bool = False  # the copies differ in their rows, as experts do

    @property
    def flops(self) -> float:
        return 2 * self.copies * self.m * self.n * self.k

    def backward(self) -> list["Matmul"]:
        inputs = self._replace(n=self.k, k=self.n)
        return [inputs] if self.frozen else [inputs, self._replace(m=self.k, k=self.m)]


class Experts(NamedTuple):
    """The routed experts of one layer on one rank, without the router or any communication.

    A `fused` kernel, as engines have, also sorts the tokens, applies the activation function and
    sums the results. `grouped` (one kernel for each projection) and `loop` (one for each expert and
    projection) are the matmuls alone.
    """

    tokens: float  # of all the `ep` ranks together
    hidden: float
    width: float  # of one expert on this rank, so after tensor parallelism
    experts: int  # of all the ranks together
    experts_per_token: float
    precision: str
    ep: int = 1
    gated: bool = True
    kernel: Literal["fused", "grouped", "loop"] = "grouped"
    imbalance: float = 1.0  # this rank's tokens over the mean rank's
    frozen: bool = False
    phase: Literal["forward", "backward"] = "forward"
    dispatched: bool = False  # a dispatch has brought it its own tokens, and it sees no others
    even: bool = False  # the experts take tokens in turn, as in a benchmark, and not by chance

    @property
    def rows(self) -> float:
        """The pairs of a token and an expert that this rank computes."""
        return self.tokens * self.experts_per_token / self.ep * self.imbalance

    @property
    def active(self) -> float:
        """The experts of this rank that get any token, when the router favours none."""
        if self.even:
            return min(self.experts / self.ep, max(self.rows, min(1.0, self.tokens)))
        idle = (1 - self.experts_per_token / self.experts) ** (self.tokens * self.imbalance)
        return self.experts / self.ep * (1 - idle)

    @property
    def flops(self) -> float:
        return sum(each.flops for each in self.matmuls())

    def matmuls(self) -> list[Matmul]:
        copies = self.active
        rows = self.rows / copies if copies else 0.0
        up = Matmul(rows, (1 + self.gated) * self.width, self.hidden, self.precision, copies)
        up = up._replace(frozen=self.frozen, grouped=self.kernel != "loop")
        down = up._replace(n=self.hidden, k=self.width)
        return [*up.backward(), *down.backward()] if self.phase == "backward" else [up, down]

    def backward(self) -> list["Operation"]:
        return [self._replace(phase="backward")]


class Attention(NamedTuple):
    """Each of `queries` tokens looks at `keys` others on average, after the mask and any window.

    Latent attention decodes with `kv_heads` 1, `head_dim` 576, `value_dim` 512 and `latent`.
    """

    queries: float
    keys: float
    heads: float
    head_dim: int  # of queries and keys
    phase: Literal["forward", "backward", "decode"] = "forward"
    cached_bytes: float = 0  # that decoding reads for each key, over all of the rank's KV heads
    score_bytes: float = 0  # that eager attention moves for each score; a fused kernel moves none
    kv_heads: float = 0  # 0 for as many as `heads`
    value_dim: int = 0  # 0 for `head_dim`
    # sdpa, fa2, fa3, fa4, cudnn or eager. `best` is the GPU's fastest, which engines pick.
    kernel: str = "best"
    precision: str = "bf16"  # of the keys and values: with fp8, some kernels compute in it too
    causal: bool = True
    latent: bool = False  # the values are a part of the keys

    @property
    def flops(self) -> float:
        widths = self.head_dim + (self.value_dim or self.head_dim)
        forward = 2 * self.queries * self.keys * self.heads * widths
        return 2 * forward if self.phase == "backward" else forward

    def backward(self) -> list["Operation"]:
        return [self._replace(phase="backward")]


class Elementwise(NamedTuple):
    """Work that is bound by the memory: norms, sums, activation functions, casts and copies."""

    bytes: float
    kind: Literal["layer", "loss", "summing", "update", "copy"] = "layer"
    kernels: float = 1  # each takes a few microseconds, however little it moves

    @property
    def flops(self) -> float:
        return 0.0

    def backward(self) -> list["Operation"]:
        # It reads the gradient and what was saved, where the forward pass read one input.
        return [self._replace(bytes=1.5 * self.bytes)]


Operation = Matmul | Experts | Attention | Elementwise


def backward_of(operations: Iterable[Operation]) -> list[Operation]:
    return [each for operation in operations for each in operation.backward()]


def as_matmuls(operations: Iterable[Operation]) -> list[Operation]:
    return [e for o in operations for e in (o.matmuls() if isinstance(o, Experts) else [o])]
