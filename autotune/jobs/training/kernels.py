"""Seconds that one GPU computes for one micro-batch, and that its host needs to launch that."""

from dataclasses import dataclass
from functools import lru_cache
from math import log, sqrt
from statistics import fmean

from autotune.costs.constants import Rates
from autotune.costs.model import KernelCosts, total
from autotune.frameworks.profile import framework
from autotune.frameworks.software import software_of
from autotune.jobs.training.activations import loss_of
from autotune.jobs.training.caching import BLOCK_SOFTWARE, reads
from autotune.jobs.training.lengths import mean_batch, samples_of
from autotune.jobs.training.stages import GRID, attended, execution_of, share_of, tokens_of
from autotune.jobs.training.states import (
    QUANTISED_BYTES,
    STATES,
    bytes_per_parameter,
    gathered_bytes,
    wide_share,
)
from autotune.specs.models.architecture import Block
from autotune.specs.models.execution import Execution, Tokens
from autotune.specs.models.parts.linear import Linear
from autotune.specs.operations import (
    TENSOR_CORE_MULTIPLE,
    Attention,
    Elementwise,
    Experts,
    Matmul,
    Operation,
    Seconds,
    as_matmuls,
    backward_of,
)
from autotune.specs.settings.training import Job, Layout

SETTINGS = (*GRID, "cp", "micro_batch", "sequence_parallel")
CAUSES = ("matmuls", "attention", "element-wise")

# Bytes moved to narrow one value for training, beyond the one cast that a matmul's price includes.
# Every recipe also writes a transposed copy, which block scales make a cast of its own. Scaling by
# the current maximum reads the tensor once more, rowwise twice, and NVFP4 rotates the values too.
_CAST_BYTES = {"delayed": 1, "mxfp8": 3, "blockwise": 3, "tensorwise": 2, "rowwise": 7, None: 5}
_FUSED_CAST_SHARE = 0.4  # Transformer Engine casts within the norm or activation before a matmul
_WRITTEN_CAST_BYTES = 20  # uncompiled, torchao scales and clamps each value in fp32, step by step
_COMPILED_TRAFFIC = 0.7  # sums, norms and copies that follow each other become one kernel
_MOST_IMBALANCE = 2.0
# More trips of an expert's output where it is weighted in fp32, cast back and added by its index.
_WRITTEN_PERMUTE_TRIPS = 10
# About how much of a block's element-wise traffic each of Megatron's modules has.
_MODULE_TRAFFIC = {"layernorm": 0.15, "moe_act": 0.2, "mla_up_proj": 0.2, "mlp": 0.3, "moe": 0.6}

PASSES = 3  # a backward pass launches about twice what a forward pass does
_ATTENTION_SHARE = 0.3  # of a block's launches
_NARROW_LAUNCHES = 1.3  # the casts and scales around each fp8 or fp4 matmul
_UNPACKING_LAUNCHES = 0.1  # of a GPT block's, for each quantised linear layer
_EXPERT_LAUNCHES = 0.07  # likewise for each expert whose matmuls are launched one by one
_EXPERT_MODULE_LAUNCHES = 0.45  # and for each that transformers 4 finds the tokens of, and calls
_FUSED_DISPATCH_SHARE = 0.5  # of the routing's launches, where one kernel sorts and sends tokens
# What is still launched from Python where CUDA graphs replay the dense parts, or everything.
_GRAPHED = {"none": (1.0, 1.0), "partial": (0.3, 1.0), "full": (0.05, 0.05)}


@dataclass(frozen=True, slots=True)
class Passes:
    forward: Seconds
    backward: Seconds


def imbalance(job: Job, layout: Layout, costs: KernelCosts) -> float:
    """Returns the busiest expert-parallel rank's tokens over the mean, which all others wait for.

    The largest of n sums lies about sqrt(2 ln n) deviations above their mean.
    """
    if layout.ep == 1 or software_of(job, layout).routing != "learned":
        return 1.0
    held = job.architecture.experts / layout.ep
    return min(_MOST_IMBALANCE, 1 + costs.rates.routing_spread * sqrt(2 * log(layout.ep) / held))


@reads(*SETTINGS, "zero")
def block_passes(job: Job, layout: Layout, costs: KernelCosts) -> list[Passes]:
    """Returns those of a block of each kind, apart from the summing of its gradients."""
    run, length = attended(job, execution_of(job, layout), mean_batch(job, layout.micro_batch).rows)
    return _block_passes(
        job, run, tokens_of(job, layout), length, imbalance(job, layout, costs), costs
    )


@lru_cache(maxsize=4096)
def _block_passes(
    job: Job, run: Execution, tokens: float, length: int, busiest: float, costs: KernelCosts
) -> list[Passes]:
    found = []
    for block in job.architecture.kinds:
        listed = block.operations(run, Tokens(tokens, 0, length))
        forward = [_as_trained(each, busiest) for each in listed]
        if not run.code.fused_permute:
            rows = sum(each.rows * each.hidden for each in forward if isinstance(each, Experts))
            forward.append(Elementwise(_WRITTEN_PERMUTE_TRIPS * rows * run.value_bytes))
        if run.code.compiled:
            forward = [_joined(each) for each in forward]
        backward = backward_of(forward)
        if not (run.code.fused_qkv or run.code.compiled):
            # Matmuls that read one input each make a gradient of it, which autograd adds up.
            sums = sum(len(part.linears) - len(part.fused_linears()) for part in block.parts)
            values = tokens * job.architecture.hidden / run.split.stream_parts
            backward.append(Elementwise(3 * sums * values * run.value_bytes, kernels=sums))
        if job.weight_bits < 16:  # each pass unpacks the weights
            each_weight = (QUANTISED_BYTES[job.weight_bits] + job.value_bytes) * (
                1 - wide_share(job)
            )
            unpacking = Elementwise(block.parameters_on_rank(run.split) * each_weight, "copy")
            forward.append(unpacking)
            backward.append(unpacking)
        if merged := block.merged_weights(run):
            forward.append(Elementwise(3 * merged * job.value_bytes, "copy"))
            backward.append(Elementwise(2 * merged * job.value_bytes, "copy"))
        if job.precision in ("fp8", "fp4"):
            cast = _CAST_BYTES[run.fp8_recipe] * costs.rates.cast_traffic_factor
            if run.code.saves_narrow:
                cast *= _FUSED_CAST_SHARE
            elif not run.code.compiled:
                cast += _WRITTEN_CAST_BYTES
            narrow = [e for e in as_matmuls(forward) if isinstance(e, Matmul)]
            forward.append(Elementwise(cast * sum(e.copies * e.m * e.k for e in narrow), "copy"))
            backward.append(Elementwise(cast * sum(e.copies * e.m * e.n for e in narrow), "copy"))
        found.append(Passes(costs.seconds(forward), costs.seconds(backward)))
    return found


def _joined(each: Operation) -> Operation:
    if isinstance(each, Elementwise):
        return each._replace(bytes=_COMPILED_TRAFFIC * each.bytes)
    return each


def _as_trained(each: Operation, busiest: float) -> Operation:
    if isinstance(each, Attention):
        # Transformer Engine takes cuDNN's kernel where none is named.
        return each._replace(kernel="cudnn") if each.kernel == "best" else each
    return each._replace(imbalance=busiest) if isinstance(each, Experts) else each


@reads(*GRID, *STATES)
def summing_seconds(job: Job, layout: Layout, costs: KernelCosts) -> tuple[float, ...]:
    """Returns the time to add a block's gradients to those of the step, for each kind.

    FSDP also copies its weights out of each gather's buffer.
    """
    share, found = share_of(job, layout), []
    gathers = layout.zero - 1 if layout.zero and framework(layout.framework).fsdp else 0
    for held, trained in zip(share.blocks, share.trained, strict=True):
        weights = job.value_bytes * trained + gathered_bytes(job, held, 0.0)
        copies = Elementwise(2 * gathers * weights, "copy")
        found.append(total(costs, _summing(job, layout, trained), copies))
    return tuple(found)


@reads(*SETTINGS)
def output_layer_seconds(job: Job, layout: Layout, costs: KernelCosts) -> float:
    """With those of the prediction layers, each of which runs it once more."""
    tokens = tokens_of(job, layout)
    if job.task == "grpo":  # only the completions are scored
        tokens = layout.micro_batch * fmean(sample.rest for sample in samples_of(job))
    loss, share = loss_of(job, layout, tokens), share_of(job, layout)
    # GPT-2's 50,257 columns, unpadded, keep cuBLAS from its fast kernels.
    aligned = round(share.vocab * layout.tp) % TENSOR_CORE_MULTIPLE == 0
    precision = "bf16" if job.precision in ("fp8", "fp4") else job.precision
    head = Matmul(loss.tokens / loss.chunks, share.vocab, job.architecture.hidden, precision)
    head = head._replace(frozen=job.frozen, output_layer=True, aligned=aligned)
    # Each chunk after the first adds its weight gradient to the sum.
    summed = 0.0 if job.frozen else (loss.chunks - 1) * 3 * job.value_bytes * share.head
    traffic = total(costs, Elementwise(loss.moved_bytes, "loss"), Elementwise(summed, "copy"))
    matmuls = total(costs, head, *head.backward())
    if repeats := loss.recomputed + job.scoring_passes:
        matmuls += repeats * total(costs, head)
    return (1 + job.mtp_layers) * (loss.chunks * matmuls + traffic)


@reads(*GRID, *STATES)
def embedding_seconds(job: Job, layout: Layout, costs: KernelCosts) -> float:
    """Each micro-batch clears, fills and adds a dense gradient as large as the table."""
    table = 0.0 if job.frozen else share_of(job, layout).embedding
    return total(costs, Elementwise(table * job.value_bytes, "copy"), _summing(job, layout, table))


def _summing(job: Job, layout: Layout, parameters: float) -> Elementwise:
    held = bytes_per_parameter(job, layout).gradients
    return Elementwise(parameters * (job.value_bytes + 2 * held), "summing")


@reads("framework", "recompute_modules")
def recomputed(job: Job, layout: Layout, recompute: str) -> list[Seconds]:
    """Returns the shares of each kind of block's forward pass that run twice, by cause."""
    shares = (_recomputed(job, layout, block, recompute) for block in job.architecture.kinds)
    return [dict(zip(CAUSES, each, strict=True)) for each in shares]


def _recomputed(
    job: Job, layout: Layout, block: Block, recompute: str
) -> tuple[float, float, float]:
    if recompute == "none":
        return 0.0, 0.0, 0.0
    linears = [each for each in block.linears if each.name != "router"]
    weights = [each.experts_per_token * each.weights for each in linears]
    whole = sum(weights) + sum(e.experts_per_token * e.bias * e.outputs for e in linears)
    if recompute == "full":
        # torch's checkpoint stops once it has what the backward pass needs: before the last matmul.
        stops_early = framework(layout.framework).stops_recomputing_early
        return 1 - stops_early * weights[-1] / whole, 1.0, 1.0
    modules = software_of(job, layout).recompute_modules or ()
    if "per_op" in modules:  # torchtitan keeps the output of every other matmul
        return sum(weights[1::2]) / whole, 0.0, 1.0
    again = sum(w for e, w in zip(linears, weights, strict=True) if _module_of(e, block) in modules)
    traffic = sum(_MODULE_TRAFFIC.get(name, 0.0) for name in modules)
    return again / whole, float("core_attn" in modules), min(1.0, traffic)


def _module_of(linear: Linear, block: Block) -> str | None:
    """Returns Megatron's name for the module that holds a linear layer, if it can recompute it."""
    names = [each.name for each in block.linears]
    if linear.name in ("gate", "up", "down"):
        return "moe" if any(each.experts > 1 for each in block.linears) else "mlp"
    return (
        "mla_up_proj"
        if linear.name == "kv_up" or (linear.name == "q" and "kv_up" in names)
        else None
    )


@reads(*GRID, *BLOCK_SOFTWARE, "zero", "pipelined", "offload")
def launch_seconds(job: Job, layout: Layout, rates: Rates, recompute: str) -> tuple[float, ...]:
    """Returns those of a block of each kind, apart from its calls to collectives."""
    kinds = zip(job.architecture.kinds, recomputed(job, layout, recompute), strict=True)
    return tuple(_block_launch_seconds(job, layout, rates, block, again) for block, again in kinds)


def has_expert_modules(job: Job, layout: Layout) -> bool:
    """Whether the model's code loops over a module for each expert, as transformers 4 does."""
    return not job.stacks_experts and software_of(job, layout).implementation == "transformers"


def graphed_share(job: Job, layout: Layout) -> float:
    """Returns the share of a block's dense launches that CUDA graphs leave to the host."""
    return _GRAPHED[software_of(job, layout).cuda_graphs or "none"][0]


def waits_for_routing(job: Job, layout: Layout, block: Block) -> bool:
    """Whether the host has to read the experts' token counts before it can launch on."""
    software, routed = software_of(job, layout), any(each.experts > 1 for each in block.linears)
    # With ep_overlap the GPU has another micro-batch to work on meanwhile.
    return routed and software.cuda_graphs != "full" and not software.ep_overlap


def _block_launch_seconds(
    job: Job, layout: Layout, rates: Rates, block: Block, again: Seconds
) -> float:
    run, profile = execution_of(job, layout), framework(layout.framework)
    dense = run.code.operators * sum(part.launches(run) for part in block.parts)
    if job.weight_bits < 16:
        dense += _UNPACKING_LAUNCHES * len(block.linears)
    routing = 0.0
    if (experts := max((each.experts for each in block.linears), default=1)) > 1:
        # Transformer Engine's grouped matmul is a loop over cuBLAS calls. torch's is one kernel.
        looped = run.code.looped_experts or not profile.runs_transformers_models
        fused = software_of(job, layout).dispatcher in ("deepep", "hybridep")
        routing = rates.routing_launches * (_FUSED_DISPATCH_SHARE if fused else 1.0)
        if has_expert_modules(job, layout):
            routing += _EXPERT_MODULE_LAUNCHES * experts
        else:
            routing += looped * _EXPERT_LAUNCHES * experts / layout.ep
    dense_left, routing_left = _GRAPHED[software_of(job, layout).cuda_graphs or "none"]
    launches = dense * dense_left + routing * routing_left
    if job.precision in ("fp8", "fp4"):
        launches *= _NARROW_LAUNCHES
    repeated = max(again["element-wise"], _ATTENTION_SHARE * again["attention"])
    # torch's non-reentrant checkpoint runs a Python hook for every tensor that it drops.
    passes = PASSES + job.scoring_passes + repeated * (1 + profile.stops_recomputing_early)
    hooks = dense_left * _sharding_hooks(job, layout, rates, block, repeated)
    return 1e-6 * (rates.launch_us * launches * passes + hooks)


def _sharding_hooks(job: Job, layout: Layout, rates: Rates, block: Block, repeated: float) -> float:
    """Returns the microseconds of the hooks that gather a block's weights and reduce gradients."""
    profile = framework(layout.framework)
    if layout.zero < 2:
        return 0.0
    if not profile.runs_zero_engine:  # a block is one unit, with hooks before and after each pass
        return 4 * rates.sharding_hook_us
    apart = has_expert_modules(job, layout)
    linears = [(each.name, each.experts if apart else 1) for each in block.linears]
    adapters = 2 * sum(count for name, count in linears if name in job.lora_targets)
    modules = sum(count for _, count in linears) + len(block.parts) / 2 + adapters
    # DeepSpeed reduces each trained tensor from a hook, and ZeRO-3 hooks every module's passes too.
    fetches = (2 + repeated + job.scoring_passes) * modules if layout.zero == 3 else 0.0
    return rates.sharding_hook_us * (fetches + 0.5 * (adapters or modules))
