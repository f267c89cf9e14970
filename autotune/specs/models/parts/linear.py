"""One linear layer: what a rank holds of it, how wide its weights are, and its matmul."""

from typing import Literal, NamedTuple

from autotune.specs.models.execution import Execution, Split
from autotune.specs.operations import PRECISION_BYTES, Matmul

WIDE = "wide"  # in place of a precision: as wide as the activations
_FP8_RECIPES = {"blockwise": "fp8-block", "mxfp8": "mxfp8"}


class Linear(NamedTuple):
    """One linear layer, whole."""

    name: str  # as in `lora_targets`
    inputs: int
    outputs: int
    # Tensor parallelism cuts the first matrix of a pair by its outputs, the second by its inputs.
    cut: Literal["outputs", "inputs", "none"] = "outputs"
    bias: bool = False
    fused: str = ""  # neighbours with the same word here run as one matmul
    experts: int = 1
    experts_per_token: int = 1
    least_outputs: int = 0  # a rank keeps a whole head, even if others keep it too
    module: str = ""  # its path within a transformers block, where that was read off the model
    stored: str = ""  # its precision in a quantised checkpoint, or `WIDE`
    stored_bytes: float = 0  # of one weight there, with its share of the scales

    @property
    def weights(self) -> int:
        """Of one expert, without the bias."""
        return self.inputs * self.outputs

    def parts(self, split: Split) -> int:
        """Returns the ranks among which one copy of it is cut."""
        if self.cut == "none":
            return 1
        return split.expert_parts if self.experts > 1 else split.weight_parts

    def parameters_on_rank(self, split: Split) -> float:
        parts = self.parts(split)
        outputs = max(self.outputs / parts, self.least_outputs if split.tp_mode == "1d" else 0)
        held = self.experts / split.ep if self.experts > 1 else 1
        return held * (self.inputs * outputs + self.bias * self.outputs / parts)

    def precision(self, run: Execution) -> str:
        """Returns that of its matmul."""
        if self.stored == WIDE or self.name == "router":
            return wide_precision(run)
        if run.trains and run.precision == "fp8":
            return _FP8_RECIPES.get(run.fp8_recipe or "", "fp8")
        return self.stored or run.precision

    def bytes_on_rank(self, run: Execution) -> float:
        """Returns the size of its weights while serving, with their scales."""
        each = self.stored_bytes or PRECISION_BYTES[self.precision(run)]
        return each * self.parameters_on_rank(run.split)

    def matmul(self, run: Execution, tokens: float) -> Matmul:
        """Returns one rank's product, for the tokens of its whole tensor-parallel group."""
        split = run.split
        m: float = tokens
        n: float = self.outputs
        k: float = self.inputs
        if self.name == "router" and split.sequence_parallel:
            m /= split.tp
        side = split.grid_side
        if split.tp_mode == "3d":
            m, n, k = m / side, n / side, k / side
        elif split.tp_mode != "1d":
            m, n = m / (side * split.tp_depth), n / side
        elif self.cut == "inputs":
            k /= self.parts(split)
        else:
            n /= self.parts(split)
        return Matmul(m, n, k, self.precision(run), frozen=run.frozen)


def wide_precision(run: Execution) -> str:
    """Returns the precision of the weights that are not quantised."""
    return run.precision if run.precision in ("fp16", "fp32") else "bf16"


def routed_tokens(split: Split, tokens: float) -> float:
    """Returns the tokens that one rank sends to experts.

    The ranks that cut an expert share their tokens, and the others each route their own.
    """
    return tokens * split.expert_parts / split.weight_parts
