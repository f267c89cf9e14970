"""Seconds of the optimizer's update, and of moving state and activations to the host and back."""

from typing import NamedTuple

from autotune.costs.model import KernelCosts, total
from autotune.frameworks.profile import framework
from autotune.jobs.training.layout import cores_per_rank
from autotune.jobs.training.stages import Stage, stages_of
from autotune.jobs.training.states import MOMENT_BYTES, bytes_per_parameter, frozen_shard_bytes
from autotune.specs.operations import Elementwise, Matmul
from autotune.specs.settings.training import Job, Layout

CROWDED_SLOWDOWN = 1.3  # when ranks share cores (DeepSpeed pull request 7474)
_NEWTON_SCHULZ_MATMULS = 15  # five steps of three, for each of Muon's matrices
_GPUS_WITH_OWN_UPLINK = 4  # in a node with more, pairs of GPUs share a PCIe switch


class Update(NamedTuple):
    on_gpu: float
    on_host: float = 0.0  # in its place, for offloaded state
    # Copies between the host and the GPU:
    beside_pass: float = 0.0  # which run beside each micro-batch
    each_pass: float = 0.0  # which each micro-batch waits for
    each_step: float = 0.0


def host_bytes_per_second(job: Job, costs: KernelCosts) -> float:
    """Of one GPU's copies, while the others of its node copy too."""
    shared = job.cluster.ranks_per_node > _GPUS_WITH_OWN_UPLINK
    return costs.host_bytes_per_second * costs.rates.host_link_share / (1 + shared)


def update_of(job: Job, layout: Layout, costs: KernelCosts) -> Update:
    stage = max(stages_of(job, layout), key=lambda stage: stage.trained)
    rates, each = costs.rates, bytes_per_parameter(job, layout)
    updated = stage.trained_shard if layout.zero else stage.trained
    # Gradients are unscaled, clipped, read and cleared. The rest is read and written.
    state = max(each.master, each.weights) + MOMENT_BYTES[job.optimizer]
    per_parameter = 4 * max(each.gradients, each.step) + 2 * (state + each.step) + each.weights
    on_gpu = total(costs, Elementwise(updated * per_parameter, "update"))
    if job.optimizer == "muon":
        side = job.lora_rank or job.architecture.hidden
        on_gpu += _NEWTON_SCHULZ_MATMULS * total(costs, Matmul(updated / side, side, side, "bf16"))
    if layout.offload == "none":
        return Update(on_gpu=on_gpu)
    cores = cores_per_rank(job)
    threads = min(layout.threads, cores)
    node_share = rates.host_adam_node_rate * 1e9 / job.cluster.ranks_per_node
    on_host = updated / (threads * rates.host_adam_thread_rate * 1e9) + updated / node_share
    on_host *= CROWDED_SLOWDOWN if layout.threads > cores else 1.0
    speed = host_bytes_per_second(job, costs)
    beside_pass, each_pass, each_step = (size / speed for size in _copies(job, layout, stage))
    return Update(
        on_gpu=on_gpu,
        on_host=on_host,
        beside_pass=beside_pass,
        each_pass=each_pass,
        each_step=each_step,
    )


def _copies(job: Job, layout: Layout, stage: Stage) -> tuple[float, float, float]:
    """Returns the bytes of offloaded state that cross the host's link, as `Update` sorts them."""
    profile, each = framework(layout.framework), bytes_per_parameter(job, layout)
    updated = stage.trained_shard if layout.zero else stage.trained
    weights = (each.weights if profile.fsdp else job.value_bytes) * updated
    beside_pass = each_pass = each_step = 0.0
    if profile.fsdp:
        beside_pass = each.gradients * updated
    elif profile.runs_zero_engine and layout.zero >= 2:
        # DeepSpeed keeps the gradients' sum on the host, and fetches it for each micro-batch but
        # the first to add to. The optimizer then gets it in fp32.
        # Source: runtime/zero/stage3.py, partition_grads.
        each_pass, each_step = 2 * weights, 4 * updated - weights
    else:
        each_step = max(each.gradients, job.value_bytes) * updated
    if layout.offload == "full":
        beside_pass += max(1, layout.zero - 1) * (weights + frozen_shard_bytes(job, layout, stage))
    else:
        each_step += weights
    return beside_pass, each_pass, each_step
