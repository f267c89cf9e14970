"""The settings of a training job and of its layout."""

from dataclasses import dataclass, fields
from functools import cached_property
from itertools import accumulate, chain, pairwise
from math import gcd
from typing import TYPE_CHECKING, Any, Literal

from autotune.errors import InvalidInput
from autotune.specs.inputs.files import tool_names
from autotune.specs.inputs.settings import AnyPath, declared, setting
from autotune.specs.inputs.values import choice, fold, several
from autotune.specs.models.architecture import spread
from autotune.specs.models.execution import Split
from autotune.specs.settings.job import BaseJob, BaseLayout

LORA_TARGETS = ("q", "k", "v", "o", "gate", "up", "down")
_ALWAYS_STACKED = ("gpt_oss", "llama4", "llama4_text", "granitemoe", "dbrx")
_PLANNED_TASKS = {"lm": "lm", "sft": "lm", "pt": "lm", "dpo": "dpo", "grpo": "grpo"}
_ONLY_MEASURED_TASKS = """
    ppo kto rm reward orpo simpo cpo bco rloo online-dpo gkd distillation gdpo ebft prm
    verl openrlhf nemo-rl
"""


def _task(value: Any) -> str:
    if fold(str(value)) in _ONLY_MEASURED_TASKS.split():
        raise InvalidInput(
            f"A {value} job cannot be planned: only lm, dpo and grpo can. It can be measured "
            "through its own command, with no model and no task, as in: autotune search --gpus 8 "
            "--micro-batch 1,2,4 -- torchrun train.py --batch {micro_batch}"
        )
    return _PLANNED_TASKS[choice("task", value, _PLANNED_TASKS)]


def _lora_targets(value: Any) -> tuple[str, ...]:
    """Takes peft's spellings too. `all` leaves the choice to the model."""
    named = [str(name).lower().removesuffix("_proj") for name in several(value)]
    if named in (["all"], ["all-linear"]):
        return ("all",)
    return tuple(named)  # the job checks them against its model


@dataclass(frozen=True, kw_only=True, eq=False)
class Job(BaseJob):
    task: Literal["lm", "dpo", "grpo"] = setting(
        "lm", help="The objective. lm is pretraining or supervised fine-tuning.", read=_task
    )
    seq_len: int = setting(help="Tokens a sequence. Default: the model's limit, at most 4096.")
    global_batch: int = setting(
        help="Sequences a step: pairs in DPO, completions in GRPO. A search compares a list, as "
        "in 8,16,128."
    )
    attention: Literal["flash", "eager"] = setting("flash", help="How attention is computed.")
    precision: Literal["bf16", "fp16", "fp8", "fp4", "fp32"] = setting(
        "bf16", help="Of the arithmetic."
    )
    optimizer: Literal[
        "adamw", "adamw-bf16-moments", "adamw-bf16", "adamw-8bit", "adafactor", "muon"
    ] = setting("adamw", help="The optimizer. Plain adamw keeps weights and moments in fp32.")
    lora_rank: int = setting(0, help="Trains LoRA adapters of this rank.", low=0)
    lora_targets: tuple[str, ...] = setting(
        (),
        help="The layers that get adapters. Default: all.",
        names=lambda: LORA_TARGETS,
        read=_lora_targets,
    )
    weight_bits: Literal[32, 16, 8, 4] = setting(16, help="Of the frozen weights; 4 is QLoRA.")
    mtp_layers: int = setting(0, help="Extra prediction layers that are trained.", low=0, high=16)
    transformers_release: Literal[4, 5] = setting(
        5, help="Of the transformers that you train with. 4 runs each expert as its own module."
    )
    target: str | None = setting(
        None,
        help="The program that must run the layout. Naming one as the framework sets it.",
        flag=False,
    )

    workload: AnyPath | None = setting(
        None, help="Real lengths: a CSV or JSON Lines file of input_tokens and output_tokens."
    )
    sample_lengths: tuple[int, ...] | None = setting(
        None, help="The samples' lengths without a file. A config holds a summary.", flag=False
    )
    completion_lengths: tuple[int, ...] | None = setting(
        None, help="In GRPO, the generated tokens among each of sample_lengths.", flag=False
    )
    longest_sample: int | None = setting(
        None,
        help="Tokens of the longest sample (in GRPO, prompt). Default: the workload's, or seq_len.",
    )
    packing: bool = setting(False, help="Samples are joined into sequences of seq_len tokens.")
    padding_free: bool = setting(False, help="A micro-batch's samples are joined, and not padded.")
    group_by_length: bool = setting(False, help="Samples of like length share a micro-batch.")
    pad_to_multiple_of: int | None = setting(
        None, help="Padding rounds a length up to this. Default: as the trainer does."
    )

    image_tokens: int = setting(0, help="The tokens of a sample that stand for images.", low=0)
    trained_parts: tuple[Literal["tower", "projector", "language"], ...] | None = setting(
        None, help="What is trained of a vision-language model. Default: all, or LoRA's adapters."
    )

    reference: Literal["online", "copy", "precomputed", "none"] | None = setting(
        None,
        help="DPO's or GRPO's reference. online is a frozen copy or, with LoRA, the model with "
        "its adapters off. Default: online for DPO, none for GRPO.",
    )
    num_generations: int | None = setting(
        None, help="GRPO's completions for each prompt. Default: 8.", low=2
    )
    generation_batch: int | None = setting(
        None, help="Completions that GRPO generates at once. Default: the global batch."
    )
    num_iterations: int | None = setting(
        None, help="Times that GRPO trains on each completion. Default: 1."
    )
    max_completion_length: int | None = setting(
        None, help="The most tokens that GRPO generates, within seq_len. Default: 512."
    )
    generation: Literal["colocate", "server", "transformers"] | None = setting(
        None,
        help="What generates for GRPO: vLLM on the same GPUs (the default), vLLM on others, or "
        "the model that is trained.",
    )

    @cached_property
    def runs_transformers(self) -> bool:
        """LoRA means peft, and DPO or GRPO means TRL, whatever named the model."""
        return self.model.model_type is not None or self.lora_rank > 0 or self.task != "lm"

    def trains(self, part: str) -> bool:
        """Whether the optimizer updates the tower, the projector or the language model."""
        if self.trained_parts:
            return part in self.trained_parts
        return part == "language" or not self.lora_rank

    @cached_property
    def frozen(self) -> bool:
        """Whether the language model's own weights stay as they are."""
        return self.lora_rank > 0 or not self.trains("language")

    @property
    def stacks_experts(self) -> bool:
        """Whether transformers holds a layer's experts in a few plain parameters."""
        return self.transformers_release > 4 or self.model.model_type in _ALWAYS_STACKED

    @property
    def joins_samples(self) -> bool:
        return self.packing or self.padding_free

    @property
    def cycle_steps(self) -> int:
        """The fewest steps after which GRPO's long and short ones repeat. Else it is 1."""
        cycle = self.generated * (self.num_iterations or 1)
        return cycle // gcd(cycle, self.global_batch)

    @property
    def generated(self) -> int:
        """The completions that GRPO generates at once."""
        return self.generation_batch or self.global_batch

    @property
    def copies_reference(self) -> bool:
        """Whether the reference is a second model."""
        return self.reference == "copy" or (self.reference == "online" and not self.lora_rank)

    @cached_property
    def scoring_passes(self) -> float:
        """The forward passes without gradients that go with each micro-batch."""
        iterations = self.num_iterations or 1
        # GRPO records the policy's own log-probabilities if it changes before a batch is used up.
        off_policy = self.global_batch % (self.generated * iterations) > 0
        return ((self.reference in ("online", "copy")) + off_policy) / iterations


@dataclass(frozen=True, kw_only=True)
class Software(BaseLayout):
    """How a layout is run. One that is left out is whatever our own export launches."""

    implementation: Literal["transformers", "native"] | None = setting(
        None, help="Whose model code runs on torch or DeepSpeed."
    )
    fused_loss: Literal["none", "cross_entropy", "linear_cross_entropy", "chunked"] | None = (
        setting(
            None,
            help="How much of the loss is one kernel. The last two never hold the logits whole, "
            "and chunked is TRL's own.",
        )
    )
    attention_kernel: Literal["sdpa", "fa2", "fa3", "fa4"] | None = setting(
        None, help="PyTorch's attention kernel, or a release of FlashAttention."
    )
    compile: bool | None = setting(None, help="Whether torch.compile fuses the blocks.")
    grad_precision: Literal["fp32", "bf16"] | None = setting(
        None, help="In which gradients are summed and reduced."
    )
    cp_mode: Literal["ring", "ulysses"] | None = setting(
        None, help="Whether context parallelism passes keys round a ring, or trades heads."
    )
    fp8_recipe: Literal["tensorwise", "delayed", "rowwise", "blockwise", "mxfp8"] | None = setting(
        None, help="How fp8 values are scaled."
    )
    cuda_graphs: Literal["none", "partial", "full"] | None = setting(
        None, help="How much of a step is replayed as CUDA graphs."
    )
    recompute_modules: tuple[str, ...] | None = setting(
        None, help="What selective recomputation repeats, by Megatron's names, or per_op."
    )
    activation_offload: bool | None = setting(
        None, help="Whether saved activations move to the host."
    )
    dispatcher: Literal["alltoall", "deepep", "hybridep"] | None = setting(
        None, help="What carries tokens to their experts."
    )
    routing: Literal["learned", "balanced"] | None = setting(
        None, help="Whether the router chooses the experts, or a benchmark spreads tokens evenly."
    )
    tp_overlap: bool | None = setting(None, help="Whether tp communication runs beside matmuls.")
    dp_overlap: bool | None = setting(None, help="Whether dp communication runs beside the passes.")
    ep_overlap: bool | None = setting(None, help="Whether ep communication runs beside the passes.")


@dataclass(frozen=True, kw_only=True)
class Layout(Software):
    framework: str = setting(help="What trains the model.", names=lambda: tool_names("framework"))
    dp: int = setting(1, help="Data-parallel replicas.")
    tp: int = setting(1, help="Tensor-parallel ranks.")
    tp_mode: Literal["1d", "2d", "2.5d", "3d"] = setting("1d", help="The tensor ranks' grid.")
    tp_depth: int = setting(1, help="Depth of a 2.5d grid.")
    pp: int = setting(1, help="Pipeline stages.")
    virtual_stages: int = setting(1, help="Model chunks on each pipeline rank.")
    stage_layers: tuple[int, ...] | None = setting(
        None, help="Layers on each stage where they are uneven, as in 7,9,9,7.", low=0
    )
    cp: int = setting(1, help="Context-parallel ranks.")
    ep: int = setting(1, help="Expert-parallel ranks, which are among the data-parallel ones.")
    expert_tp: int | None = setting(None, help="Tensor-parallel ranks of an expert. Default: tp.")
    micro_batch: int = setting(1, help="Sequences in one forward pass of a replica.")
    accumulation: int = setting(1, help="Micro-batches a step.")
    zero: int = setting(0, help="ZeRO stage, 0 to 3.", low=0, high=3)
    dp_shard: int | None = setting(
        None, help="Ranks that ZeRO or FSDP shards over; the rest replicate. Default: all."
    )
    offload: Literal["none", "optimizer", "full"] = setting("none", help="What moves to the host.")
    recompute: Literal["none", "selective", "full"] = setting(
        "none", help="What the backward pass computes again."
    )
    recompute_layers: int | None = setting(
        None, help="Layers of each virtual stage that full recomputation covers. Default: all."
    )
    sequence_parallel: bool = setting(False, help="Splits norms and residuals over tensor ranks.")
    threads: int = setting(1, help="CPU threads for each rank.")
    gpu_memory_utilization: float | None = setting(
        None, help="The share of each GPU that the engine takes: in GRPO, vLLM.", high=1
    )
    vllm_tp: int | None = setting(None, help="That vLLM's tensor-parallel ranks.")
    vllm_sleep: bool | None = setting(None, help="Whether it frees its memory during training.")

    if not TYPE_CHECKING:  # so type checkers see the signature that the dataclass would write

        def __init__(self, *, framework, **settings):
            """A search makes 100,000 layouts, and a frozen dataclass sets each field slowly."""
            values = {**_LAYOUT_DEFAULTS, **settings, "framework": framework}
            if len(values) > len(_LAYOUT_DEFAULTS):
                raise TypeError(f"A layout has no {values.keys() - _LAYOUT_DEFAULTS.keys()}.")
            object.__setattr__(self, "__dict__", values)

    @property
    def shards(self) -> int:
        """The ranks that compute with the same weights."""
        return self.dp * self.cp

    @property
    def zero_ranks(self) -> int:
        """Those among them over which ZeRO or FSDP shards one copy of the state."""
        return min(self.dp_shard, self.shards) if self.dp_shard else self.shards

    @property
    def unsharded(self) -> bool:
        return self.zero == 0

    @property
    def shards_weights(self) -> bool:
        """ZeRO does so at stage 3, and torch's FSDP at any stage."""
        return self.zero > (0 if self.framework == "torch" else 2)

    @property
    def accumulates(self) -> bool:
        return self.accumulation > 1

    @property
    def pipelined(self) -> bool:
        return self.pp > 1

    @property
    def split(self) -> Split:
        return Split(
            tp=self.tp,
            tp_mode=self.tp_mode,
            tp_depth=self.tp_depth,
            sequence_parallel=self.sequence_parallel,
            cp=self.cp,
            cp_mode=self.cp_mode or "ring",
            ep=self.ep,
            expert_tp=self.expert_tp,
        )

    @property
    def grid_side(self) -> int:
        return self.split.grid_side

    @property
    def tensor_grid(self) -> bool:
        """Whether tensor parallelism is 2d, 2.5d or 3d."""
        return self.tp > 1 and self.tp_mode != "1d"

    @property
    def splits_sequence(self) -> bool:
        return self.sequence_parallel and self.tp > 1 and not self.tensor_grid

    @property
    def chunks_per_rank(self) -> int:
        return self.virtual_stages if self.pp > 1 else 1

    def is_even(self, layers: int) -> bool:
        """Whether every virtual stage has as many of a model's layers as the others."""
        return len({len(chunk) for chunk in self.chunk_layers(layers)}) == 1

    def rank_layers(self, layers: int) -> list[int]:
        """Returns how many of a model's layers each pipeline rank has."""
        return list(self.stage_layers or spread(layers, self.pp))

    def chunk_layers(self, layers: int) -> list[range]:
        """Returns the layers of each virtual stage, in order. Chunk i runs on rank i % pp."""
        by_rank = [spread(count, self.chunks_per_rank) for count in self.rank_layers(layers)]
        counts = chain.from_iterable(zip(*by_rank, strict=True))
        return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]


_LAYOUT_DEFAULTS = {each.name: each.default for each in fields(Layout)}


@dataclass(frozen=True, kw_only=True)
class Loading:
    dataloader_workers: int | None = setting(
        None, help="Processes that load each rank's data, in a job that is observed.", low=0
    )


@dataclass(frozen=True, kw_only=True)
class Trials:
    steps: int | None = setting(None, help="Steps timed in each trial.", high=10_000)
    warmup: int | None = setting(None, help="Steps before the timing.", high=10_000)
    timed_micro_batches: int | None = setting(
        None, help="Micro-batches timed; the step is scaled from them."
    )
    single_rank: bool | None = setting(
        None,
        help="Runs one rank of each layout on one local GPU, and predicts only its communication.",
        switch=True,
    )
    log_format: str | None = setting(
        None, help="megatron, megatron-bridge, nemo, deepspeed, torchtitan or transformers."
    )
    metric_regex: str | None = setting(
        None, help="Finds a step's seconds in your command's output.", metavar="REGEX"
    )


# A trial's `settings` hold these, but its Optuna parameters cannot.
LIST_SETTINGS = {name for name, each in declared(Job, Layout).items() if each.is_list}


@dataclass(frozen=True, kw_only=True)
class Tracing:
    trace: bool | None = setting(
        None,
        help="Runs the real code on this CPU, with no arithmetic, for its memory and operations. "
        "Default: only before built-in trials on GPUs.",
        switch=True,
    )
