"""Seconds that one GPU computes for one micro-batch, forward and backward."""

from dataclasses import dataclass

from autotune.costs.operations import Costs, Elementwise, Matmul, Seconds, backward_of, total
from autotune.costs.tiles import TENSOR_CORE_MULTIPLE
from autotune.frameworks.profile import framework
from autotune.models.architecture import Block
from autotune.settings.training import Job, Layout
from autotune.training.caching import reads
from autotune.training.stages import GRID, execution_of, share_of, tokens_of
from autotune.training.states import QUANTISED_BYTES, STATES, bytes_per_parameter

SETTINGS = (*GRID, "cp", "micro_batch", "sequence_parallel")


@dataclass(frozen=True, slots=True)
class Passes:
    forward: Seconds
    backward: Seconds


@reads(*SETTINGS, "unsharded")
def block_passes(job: Job, layout: Layout, costs: Costs) -> list[Passes]:
    """Returns those of a block of each kind, apart from the summing of its gradients."""
    run, tokens, found = execution_of(job, layout), tokens_of(job, layout), []
    for block, held in zip(job.architecture.kinds, share_of(job, layout).blocks, strict=True):
        forward = block.operations(run, tokens)
        backward = backward_of(forward)
        if job.weight_bits < 16:  # each pass unpacks the weights
            unpacked = held * (QUANTISED_BYTES[job.weight_bits] + job.value_bytes)
            forward.append(Elementwise(unpacked, "copy"))
            backward.append(Elementwise(unpacked, "copy"))
        found.append(Passes(costs.seconds(forward), costs.seconds(backward)))
    return found


@reads(*GRID, *STATES)
def summing_seconds(job: Job, layout: Layout, costs: Costs) -> list[float]:
    """Returns the time to add a block's gradients to those of the step, for each kind."""
    trained = share_of(job, layout).trained
    return [total(costs, _summing(job, layout, parameters)) for parameters in trained]


@reads(*SETTINGS)
def output_layer_seconds(job: Job, layout: Layout, costs: Costs) -> float:
    tokens, share = tokens_of(job, layout).count / layout.tp_depth, share_of(job, layout)
    # GPT-2's 50,257 columns, unpadded, keep cuBLAS from its fast kernels.
    aligned = share.vocab * layout.tp % TENSOR_CORE_MULTIPLE == 0
    precision = "bf16" if job.precision == "fp8" else job.precision
    head = Matmul(tokens, share.vocab, job.architecture.hidden, precision)
    head = head._replace(frozen=job.lora_rank > 0, output_layer=True, aligned=aligned)
    # Each copy of the logits that the loss holds is written once and read about twice.
    loss = Elementwise(3 * tokens * share.vocab * share.logit_bytes, "loss")
    return total(costs, head, *head.backward(), loss)


@reads(*GRID, *STATES)
def embedding_seconds(job: Job, layout: Layout, costs: Costs) -> float:
    """Each micro-batch clears, fills and adds a dense gradient as large as the table."""
    table = 0.0 if job.lora_rank else share_of(job, layout).embedding
    return total(costs, Elementwise(table * job.value_bytes, "copy"), _summing(job, layout, table))


def _summing(job: Job, layout: Layout, parameters: float) -> Elementwise:
    held = bytes_per_parameter(job, layout).gradients
    return Elementwise(parameters * (job.value_bytes + 2 * held), "summing")


@reads("framework", "recompute")
def recomputed(job: Job, layout: Layout) -> list[Seconds]:
    """Returns the shares of each kind of block's forward pass that run twice, by cause."""
    causes = ("matmuls", "attention", "element-wise")
    shares = (_recomputed(block, layout) for block in job.architecture.kinds)
    return [dict(zip(causes, each, strict=True)) for each in shares]


def _recomputed(block: Block, layout: Layout) -> tuple[float, float, float]:
    profile = framework(layout.framework)
    if layout.recompute == "none":
        return 0.0, 0.0, 0.0
    if layout.recompute == "selective" and profile.selective == "attention":
        return 0.0, 1.0, 0.0
    linears = [each for each in block.linears if each.name != "router"]
    weights = [each.experts_per_token * each.weights for each in linears]
    whole = sum(weights) + sum(e.experts_per_token * e.bias * e.outputs for e in linears)
    if layout.recompute == "selective":  # torchtitan keeps the output of every other matmul
        return sum(weights[1::2]) / whole, 0.0, 1.0
    # torch's checkpoint stops once it has what the backward pass needs: before the last matmul.
    return 1 - profile.stops_recomputing_early * weights[-1] / whole, 1.0, 1.0
