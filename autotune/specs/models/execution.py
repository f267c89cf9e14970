"""How a model is run: the split over ranks, the habits of its code, and the tokens of a pass."""

from dataclasses import dataclass, field
from math import isqrt


@dataclass(frozen=True, kw_only=True, slots=True)
class Split:
    """The ranks that share each block."""

    tp: int = 1
    tp_mode: str = "1d"
    tp_depth: int = 1
    sequence_parallel: bool = False
    cp: int = 1
    cp_mode: str = "ring"  # passes keys and values round; `ulysses` trades tokens for heads
    ep: int = 1
    expert_tp: int | None = None  # ranks that cut one routed expert; None for the same as `tp`

    @property
    def expert_parts(self) -> int:
        """Ranks over which one routed expert's weights are cut."""
        return self.expert_tp or self.weight_parts

    @property
    def weight_parts(self) -> int:
        """A 2.5d grid repeats the weights at each depth."""
        return self.tp // self.tp_depth

    @property
    def stream_parts(self) -> int:
        """Ranks over which the residual stream is split. Plain 1d repeats it on every one."""
        return self.tp if self.sequence_parallel or self.tp_mode != "1d" else 1

    @property
    def grid_side(self) -> int:
        """The q of a 2d (q x q), 2.5d (depth x q x q) or 3d (q x q x q) tensor grid."""
        if self.tp_mode == "3d":
            return round(self.tp ** (1 / 3))
        return max(1, isqrt(self.weight_parts))


@dataclass(frozen=True, kw_only=True)
class ModelCode:
    """What a model's code keeps and moves beyond what the mathematics needs."""

    # `fused` is one kernel. `written` keeps an fp32 copy of its input and the normalised values.
    # `composite`, which is torch's on CPU, keeps both in fp32.
    rms_norm: str = "fused"
    in_transformers: bool = False  # its blocks are transformers' own, with the copies they keep
    compiled: bool = False  # torch.compile joins neighbouring element-wise operators
    fused_gate: bool = False  # SwiGLU is one kernel; written out, it keeps the SiLU's output too
    fused_rotary: bool = False  # rotary positions are one kernel
    fused_qkv: bool = True  # q, k and v are one matmul, and so are gate and up
    looped_experts: bool = False  # each expert is its own matmul, not one grouped kernel
    fused_permute: bool = False  # the router's weights are applied before the experts' last matmul
    fused_softmax: bool = False  # eager attention's softmax keeps no fp32 copy
    keeps_unrotated: bool = False  # the values are a view of one q, k and v tensor, and keep it all
    written_gelu: bool = False  # GELU is several operators, each of which keeps its input
    dropout: bool = False  # out of the residual stream, which keeps the masks
    attention_dropout: bool = False  # likewise out of the attention scores
    regathers: bool = False  # under sequence parallelism a linear layer keeps only its input shard
    autocast: bool = False  # with fp32 weights the stream is fp32, and each layer casts its input
    casts_by_layer: bool = (
        False  # fp32 weights are cast as FSDP does it, even where none is sharded
    )
    saves_narrow: bool = False  # in fp8 or fp4, a linear layer keeps its input in that format
    tables_in_root: bool = False  # FSDP gathers the embedding and output layer for the whole pass
    logit_bytes: float = 12  # at the peak of the loss; 12 is fp32 log-softmax and two gradients
    split_logit_bytes: float | None = None  # the same where tp splits the vocabulary, if it does
    fused_logit_bytes: float = 4  # the same with a fused cross-entropy
    operators: float = 1  # that the host runs for a block, over those of plain PyTorch modules


@dataclass(frozen=True, kw_only=True, slots=True)
class Execution:
    split: Split = Split()
    code: ModelCode = field(default_factory=ModelCode)
    precision: str = "bf16"  # of the blocks' matmuls
    value_bytes: int = 2  # of one activation
    cache_value_bytes: float = 2
    trains: bool = True
    flash: bool = True
    attention_kernel: str | None = None  # sdpa, fa2, fa3 or fa4; None for the GPU's best
    fp8_recipe: str | None = None
    on_cpu: bool = False
    autocasts: bool = False
    masked: bool = False  # padding, or the borders of packed samples, need an attention mask
    frozen: bool = False  # the blocks' own weights get no gradients
    lora_rank: int = 0
    lora_targets: tuple[str, ...] = ()
    stacked_experts: bool = True  # otherwise each has linear modules of its own, and their adapters
    gate_up_ranks: int = 1  # the rank of stacked experts' adapter for gate and up, over lora_rank

    @property
    def stream_bytes(self) -> int:
        """Under autocast the embedding stays fp32, and with it every residual sum."""
        return 4 if self.autocasts and not self.frozen else self.value_bytes

    @property
    def mask_bytes(self) -> int:
        return self.value_bytes if self.on_cpu else 1

    def input_bytes(self, width: int) -> float:
        """Returns the size of a norm's output, as the linear layers after it keep it."""
        sharded = self.code.regathers or self.split.tp_mode != "1d"
        return self.value_bytes * width / (self.split.stream_parts if sharded else 1)

    def copies_kept(self, *readers: str) -> int:
        """Returns the copies of one input that these layers keep. A frozen one keeps none."""
        trained = sum(not self.frozen or name in self.lora_targets for name in readers)
        return trained if self.autocasts else min(trained, 1)


@dataclass(frozen=True, slots=True)
class Tokens:
    """The tokens of one pass on one rank. They lie evenly between two positions of a sequence."""

    count: float
    first: int
    last: int
    decoding: bool = False

    def mean_attended(self, window: int) -> float:
        """Returns how many tokens each looks back at. A window of 0 holds them all."""
        first, last = self.first, self.last
        window = window or last
        if window <= first:
            return window
        growing = min(window, last) - first
        area = (first + growing / 2) * growing + window * (last - first - growing)
        return area / (last - first)
