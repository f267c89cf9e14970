"""The operations that a model's parts list, and the interface that prices them."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, Protocol

from autotune.costs.collectives import LinkRates
from autotune.costs.constants import Rates

# 4-bit weights carry a 16-bit scale and a zero point for each group of 128, as in GPTQ and AWQ.
PRECISION_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "fp8": 1, "int8": 1, "int4": 0.5 + 2.5 / 128}

Seconds = dict[str, float]  # by cause


class Matmul(NamedTuple):
    """`copies` products of (m x k) by (k x n). In a forward pass, m counts the tokens."""

    m: float
    n: float
    k: float
    precision: str  # of the weights
    copies: float = 1  # the experts that get any token
    frozen: bool = False  # its weights need no gradient
    output_layer: bool = False
    aligned: bool = True  # to what tensor cores need

    @property
    def flops(self) -> float:
        return 2 * self.copies * self.m * self.n * self.k

    def backward(self) -> list["Operation"]:
        inputs = self._replace(n=self.k, k=self.n)
        return [inputs] if self.frozen else [inputs, self._replace(m=self.k, k=self.m)]


class Attention(NamedTuple):
    """Each of `queries` tokens looks at `keys` others on average."""

    queries: float
    keys: float
    heads: float
    head_dim: int
    phase: Literal["forward", "backward", "decode"] = "forward"
    cached_bytes: float = 0  # that decoding reads for each key
    score_bytes: float = 0  # that eager attention moves for each score; a fused kernel moves none

    @property
    def flops(self) -> float:
        forward = 4 * self.queries * self.keys * self.heads * self.head_dim
        return 2 * forward if self.phase == "backward" else forward

    def backward(self) -> list["Operation"]:
        return [self._replace(phase="backward")]


class Elementwise(NamedTuple):
    """Work that is bound by the memory: norms, sums, activation functions, casts and copies."""

    bytes: float
    kind: Literal["layer", "loss", "summing", "update", "copy"] = "layer"

    @property
    def flops(self) -> float:
        return 0.0

    def backward(self) -> list["Operation"]:
        # It reads the gradient and what was saved, where the forward pass read one input.
        return [self._replace(bytes=1.5 * self.bytes)]


Operation = Matmul | Attention | Elementwise


def backward_of(operations: Iterable[Operation]) -> list[Operation]:
    return [each for operation in operations for each in operation.backward()]


class Costs(Protocol):
    """Prices operations on one GPU. `collectives.py` prices communication from `links`."""

    rates: Rates
    links: LinkRates

    def seconds(self, operations: Iterable[Operation]) -> Seconds: ...


def total(costs: Costs, *operations: Operation) -> float:
    return sum(costs.seconds(operations).values())
