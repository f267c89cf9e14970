"""One layout's memory and step time, with how far to trust them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from math import inf
from typing import Any

from autotune.costs.constants import Constants, Rates
from autotune.frameworks.profile import framework
from autotune.jobs.training.caching import reads
from autotune.jobs.training.constants import costs_for
from autotune.jobs.training.generation import generation_of
from autotune.jobs.training.lengths import document_length, mean_batch, real_tokens
from autotune.jobs.training.memory import Memory, memory_of
from autotune.jobs.training.stages import adapter_parameters
from autotune.jobs.training.states import wide_share
from autotune.jobs.training.timing import time_of
from autotune.jobs.training.vision import trained_tower_parameters
from autotune.specs.models.architecture import weighted
from autotune.specs.models.execution import Execution, Tokens
from autotune.specs.operations import Attention
from autotune.specs.settings.training import Job, Layout

TIGHT_SHARE = 0.9  # of the host's memory, which has no range of its own

# A step's range is wider the more of it goes to what differs between sites: the network and the
# host. Runs go slower than planned more often than faster. docs/accuracy.md gives the coverage.
_STEADY_PARTS = ("matmuls", "attention", "element-wise", "recompute", "output layer")
_STEADY_SPREAD = 0.22
_SITE_SPREAD = 0.45
_SLOW_SIDE = 1.25
_EXPERT_SPREAD = 0.1  # their kernels and their routing differ more than dense layers' do
_UNVALIDATED_SPREAD = 0.08
# No published run gives enough to fit these. GRPO's time also follows what the policy writes.
_TASK_SPREAD = {"lm": 0.0, "dpo": 0.05, "grpo": 0.3}

# Weights and optimizer state are counted nearly exactly. Activations depend on the model's code.
_STATE_SPREAD = 0.04
_PASSING_SPREAD = 0.15
_MOST_CACHED = 1.2  # times what we expect the allocator to cache
_UNKNOWN_FRAMEWORK = 2.0  # times those
_CHECKED_ON_CPU = 1.25  # likewise, where no run on a GPU has checked the kind of job
_UNEVEN_ROUTING = 1.5  # times the second, where a rank may get more than its share of tokens


@dataclass(frozen=True, kw_only=True, slots=True)
class Prediction:
    fits: bool
    tight: bool  # fits, but so narrowly that our error could undo it
    tightness: float  # from 0 where the memory's range just reaches the limit, to 1 at the limit
    reason: str | None  # why it does not fit
    memory_share: float  # of the GPU or of the host, whichever is fuller; above 1 it does not fit
    step_seconds: float
    step_seconds_range: tuple[float, float]
    peak_memory_gib: float
    peak_memory_gib_range: tuple[float, float]
    tensor_memory_gib: float
    host_memory_gib: float  # of one node
    time: dict[str, float]  # seconds, summing to step_seconds
    memory: dict[str, float]  # GiB, summing to peak_memory_gib
    unvalidated: tuple[str, ...]


def predict(job: Job, layout: Layout, constants: Constants) -> Prediction:
    prediction = predict_within(job, layout, constants, inf)
    assert prediction is not None
    return prediction


def predict_within(
    job: Job, layout: Layout, constants: Constants, most_share: float
) -> Prediction | None:
    """Returns None, in a third of the time, if it needs more than this share of the memory."""
    costs = costs_for(job, layout.framework, constants, layout.implementation)
    generation = generation_of(job, layout, costs) if job.task == "grpo" else None
    memory = memory_of(job, layout, costs.rates, generation)
    capacity = job.cluster.gpu.memory_gib
    host_share = memory.host_gib / job.cluster.node_memory_gib
    share = max(memory.least_gib / capacity, host_share)
    if share > most_share:
        return None
    time = time_of(job, layout, costs, memory, generation)
    seconds = sum(time.values())
    reason = _shortage(job, memory) if share > 1 else None
    if generation and generation.shortage:
        reason, share = generation.shortage, max(share, generation.memory_share)
    unchecked = unvalidated(job, layout, constants)
    faster, slower = time_spread(job, layout, time, bool(unchecked), costs.rates)
    low, high = memory_range(job, layout, memory, costs.rates)
    tightness = max(
        (high - capacity) / (high - memory.least_gib),
        (host_share - TIGHT_SHARE) / (1 - TIGHT_SHARE),
    )
    return Prediction(
        fits=share <= 1,
        tight=share <= 1 and tightness > 0,
        tightness=min(1.0, max(0.0, tightness)),
        reason=reason,
        memory_share=share,
        step_seconds=seconds,
        step_seconds_range=(seconds / faster, seconds * slower),
        peak_memory_gib=memory.peak_gib,
        peak_memory_gib_range=(low, high),
        tensor_memory_gib=memory.tensor_gib,
        host_memory_gib=memory.host_gib,
        time=time,
        memory=memory.parts,
        unvalidated=unchecked,
    )


def figures(job: Job, layout: Layout, prediction: Prediction) -> dict[str, Any]:
    """JSON-ready."""
    own = {key: getattr(prediction, key) for key in Prediction.__slots__ if key != "tightness"}
    lists = {key: list(value) for key, value in own.items() if isinstance(value, tuple)}
    model = job.architecture
    language = model.parameters - model.tower_parameters
    trained = weighted(model.counts, adapter_parameters(job)) if job.frozen else language
    if job.sample_lengths:
        real = layout.micro_batch * real_tokens(job)
        own["padding_share"] = max(0.0, 1 - real / mean_batch(job, layout.micro_batch).tokens)
    return {
        "parameters": model.parameters,
        "trained_parameters": trained + trained_tower_parameters(job),
        **own,
        **lists,
        **throughput(job, prediction.step_seconds),
    }


def throughput(job: Job, step_seconds: float) -> dict[str, float]:
    """Of a predicted or a measured step. Padding counts for nothing."""
    tokens_per_second = job.global_batch * real_tokens(job) / step_seconds
    tflops = tokens_per_second * model_flops_per_token(job) / job.cluster.gpus / 1e12
    return {
        "samples_per_second": job.global_batch / step_seconds,
        "tokens_per_second": tokens_per_second,
        "tflops_per_gpu": tflops,
        "mfu": tflops / job.cluster.gpu.tflops,
    }


@lru_cache(maxsize=64)
def model_flops_per_token(job: Job) -> float:
    """Forward and backward, without recomputation or the masked half of causal attention."""
    model = job.architecture.with_prediction_layers(job.mtp_layers)
    token = Tokens(1, 0, document_length(job))
    operations = (block.operations(Execution(), token) for block in model.kinds)
    attention = (sum(e.flops for e in each if isinstance(e, Attention)) for each in operations)
    parts = ([part for part in block.parts if part.linears] for block in model.kinds)
    multiplied = weighted(model.counts, (sum(p.active_parameters for p in each) for each in parts))
    multiplied += (1 + job.mtp_layers) * model.table_parameters
    return (4 if job.frozen else 6) * multiplied + 3 * weighted(model.counts, attention)


def _shortage(job: Job, memory: Memory) -> str:
    cluster = job.cluster
    if memory.least_gib > cluster.gpu.memory_gib:
        place, digits = ("rank", 2) if job.on_cpu else ("GPU", 1)
        return (
            f"needs {memory.peak_gib:,.{digits}f} GiB of a {place}'s {cluster.gpu.memory_gib:.4g}"
        )
    return f"needs {memory.host_gib:,.0f} GiB of a node's {cluster.node_memory_gib:,.0f} GiB of RAM"


def time_spread(
    job: Job, layout: Layout, time: Mapping[str, float], unchecked: bool, rates: Rates
) -> tuple[float, float]:
    """Returns the factors by which a step may be faster, and slower."""
    steady = sum(map(time.get, _STEADY_PARTS, repeat(0.0)))
    site_share = 1 - steady / (sum(time.values()) - time.get("pipeline bubble", 0.0))
    spread = _STEADY_SPREAD + _SITE_SPREAD * site_share + unchecked * _UNVALIDATED_SPREAD
    spread += (job.architecture.experts > 1) * _EXPERT_SPREAD
    spread += _TASK_SPREAD[job.task]
    spread *= rates.time_range_factor
    return 1 + spread, 1 + _SLOW_SIDE * spread


def memory_range(job: Job, layout: Layout, memory: Memory, rates: Rates) -> tuple[float, float]:
    """Returns the GiB between which the peak should lie. Past the GPU's, it is tight."""
    passing = _PASSING_SPREAD * memory.passing_gib
    if layout.ep > 1 and layout.routing != "balanced":
        passing *= _UNEVEN_ROUTING
    spread = (_STATE_SPREAD * memory.least_gib + passing) * rates.memory_range_factor
    if layout.framework == "other":
        spread *= _UNKNOWN_FRAMEWORK
    elif job.task != "lm" or job.image_tokens:
        spread *= _CHECKED_ON_CPU
    # torch's own readings leave out the CUDA context.
    low = max(0.0, memory.least_gib - memory.parts["context"] - spread)
    needed = memory.least_gib + max(spread, _MOST_CACHED * memory.cached_gib)
    # The allocator may cache more than that, but only while the GPU has room.
    cached = min(memory.peak_gib + spread, job.cluster.gpu.memory_gib)
    return low, max(needed, cached)


@reads("framework", "tp_mode", "offload")
def unvalidated(job: Job, layout: Layout, constants: Constants) -> tuple[str, ...]:
    gpu = job.cluster.gpu
    generations = {pair.partition("/")[0] for pair in constants.fitted_on}
    software = {pair.partition("/")[2] for pair in constants.fitted_on}
    title, offloads = framework(layout.framework).title, layout.offload != "none"
    has_quantised_experts = job.weight_bits < 16 and job.architecture.experts > 1
    sentences = {
        f"No published GPU run checks {job.task.upper()}, so the range is wider.": job.task != "lm",
        "No published GPU run checks the time of a vision tower.": job.image_tokens > 0,
        f"Few measured runs check {layout.tp_mode} tensor parallelism.": layout.tp_mode != "1d",
        "Few measured runs check offload, whose speed depends on the host.": offloads,
        "No measured run checks fp32 on a GPU.": job.precision == "fp32" and not job.on_cpu,
        "The experts are taken to be quantised, but transformers 5 with bitsandbytes "
        "holds them in 16 bits.": has_quantised_experts
        and job.stacks_experts
        and not wide_share(job),
        "The experts stay in 16 bits, as transformers 5 with bitsandbytes leaves them.": (
            has_quantised_experts and wide_share(job) > 0
        ),
        "8-bit weights are unvalidated, in memory and time.": job.weight_bits == 8,
        f"The memory and time of {job.optimizer} are unvalidated.": (
            job.optimizer in ("adamw-8bit", "adafactor")
        ),
        f"No run on {gpu.generation} hardware was fitted. `autotune calibrate` measures yours.": (
            gpu.generation not in generations
        ),
        f"No run of {title} was fitted.": layout.framework not in software and not job.on_cpu,
        "How fast GPUs talk over PCIe depends on the host. `autotune calibrate` measures yours.": (
            gpu.link == "pcie" and job.cluster.gpus > 1 and not job.on_cpu
        ),
    }
    return tuple(sentence for sentence, holds in sentences.items() if holds)
