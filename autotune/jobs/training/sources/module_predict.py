"""Predicts every layout of a module from a few traces of it on one rank.

The traces give what a micro-batch costs, at two sizes. ZeRO's arithmetic gives the rest (arXiv
1910.02054). This only has to find the finalists, which are then traced as they are.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from autotune.costs import collectives
from autotune.costs.constants import Constants
from autotune.costs.model import total
from autotune.errors import InvalidInput
from autotune.frameworks.deepspeed.export import BUCKET_ELEMENTS
from autotune.jobs.planning.plan import BaseOption
from autotune.jobs.training.constants import costs_for
from autotune.jobs.training.layout import cores_per_rank
from autotune.jobs.training.option import Option, predicting
from autotune.jobs.training.predict import Prediction
from autotune.jobs.training.sources.module_job import ModuleJob, UserModule, config_of
from autotune.jobs.training.traced import (
    TracedPrediction,
    prediction_from,
    settled,
    shortened,
)
from autotune.jobs.training.tracing.memory import memory_of
from autotune.jobs.training.tracing.pricing import Pricing, arithmetic_flops, last_step, overlapped
from autotune.jobs.training.tracing.process import Tracer
from autotune.jobs.training.tracing.record import NoTrace, Trace
from autotune.specs.hardware.cluster import GIB
from autotune.specs.operations import Elementwise
from autotune.specs.settings.training import Layout

_ACTIVITY = logging.getLogger("autotune.progress")
_WORKLOAD = "autotune.workloads.tracing.module"
_LARGEST_PROBE = 64  # samples, by which a kernel's fixed cost is a small part of its time
_UPDATE_BYTES = 40  # that clipping and AdamW move for each parameter
_TIME_RANGE = 1.5
_UNVALIDATED = "No measured run checks the speed predicted for a module of your own."


class ModuleOption(Option):
    __slots__ = ()

    def figures(self) -> dict[str, Any]:
        prediction = self.prediction
        own = {key: getattr(prediction, key) for key in Prediction.__slots__ if key != "tightness"}
        own |= {key: list(value) for key, value in own.items() if isinstance(value, tuple)}
        own["traced"] = isinstance(prediction, TracedPrediction)
        if isinstance(prediction, TracedPrediction):
            own["trace"] = prediction.trace | {"formulas": None}
        return own | self.rates(prediction.step_seconds)

    def rates(self, step_seconds: float) -> dict[str, float]:
        """Its FLOPs are those that the trace counted."""
        job = self.job
        assert isinstance(job, ModuleJob)
        rate, module = job.global_batch / step_seconds, job.module
        tflops = rate * module.flops_per_sample / job.cluster.gpus / 1e12
        return {
            "parameters": module.parameters,
            "trained_parameters": module.trained_parameters,
            "samples_per_second": rate,
            "tflops_per_gpu": tflops,
            **({} if job.on_cpu else {"mfu": tflops / job.cluster.gpu.tflops}),
        }

    def config(self) -> dict[str, Any]:
        return BaseOption.config(self)


@dataclass(frozen=True)
class _Pass:
    """What one micro-batch costs a rank."""

    micro_batch: int
    seconds: Mapping[str, float]  # by cause
    passing_bytes: float  # at the peak, beside the weights, gradients and optimizer


class Predictor:
    """Making one runs the user's file, in the tracing process."""

    def __init__(
        self, tracer: Tracer, job: ModuleJob, constants: Constants, layouts: Sequence[Layout]
    ) -> None:
        """`layouts` are those that will be asked about."""
        self._tracer, self._constants = tracer, constants
        least, most = (pick(each.micro_batch for each in layouts) for pick in (min, max))
        # Batch normalisation refuses a single sample, so the first trace has two where it can.
        self._sizes = sorted({min(max(least, 2), most), max(least, min(most, _LARGEST_PROBE))})
        first = self._probe(job, self._sizes[0], "none")
        flops = arithmetic_flops(first) / self._sizes[0]
        facts: dict[str, Any] = first.facts | {"block_classes": tuple(first.facts["block_classes"])}
        model = UserModule(builder=job.module.builder, flops_per_sample=flops, **facts)
        self.job = replace(job, module=model)
        self._passes = {("none", self._sizes[0]): self._pass(first, self._sizes[0])}

    def option(self, layout: Layout, profile: Any = None) -> ModuleOption:
        job, cluster = self.job, self.job.cluster
        rates = costs_for(job, layout.framework, self._constants).rates
        each = self._pass_of(layout)
        memory, host_bytes = self._memory(layout, each.passing_bytes)
        parts = {name: size / GIB for name, size in memory.items()}
        if job.on_cpu:
            parts["optimizer"] += host_bytes / GIB
        tensors = sum(parts.values())
        parts["context"] = rates.context_gib + rates.group_gib * (cluster.gpus > 1)
        parts["allocator slack"] = 0.0 if job.on_cpu else rates.fragmentation * tensors
        host_bytes = (
            0 if job.on_cpu else max(host_bytes, 4 * job.module.parameters)
        )  # as it is built
        time = self._time(layout, each.seconds)
        seconds = sum(time.values())
        prediction = settled(
            job,
            least_gib=sum(parts.values()),
            memory=parts,
            tensor_gib=tensors,
            host_gib=rates.process_gib + rates.host_slack * host_bytes / GIB,
            time=time,
            seconds_range=(seconds / _TIME_RANGE, seconds * _TIME_RANGE),
            unvalidated=(_UNVALIDATED,),
        )
        return ModuleOption(job, layout, Prediction(**prediction), None, profile)

    def traced(self, option: Option) -> Option | NoTrace:
        trace = self._trace(self.job, option.layout)
        if isinstance(trace, NoTrace):
            return trace
        prediction = prediction_from(trace, option, self._constants, "sdpa", builds_on_host=True)
        return predicting(option, prediction)

    def _trace(self, job: ModuleJob, layout: Layout) -> Trace | NoTrace:
        """It is never cached: the user's file may import others, or read anything."""
        config = config_of(job, layout) | shortened(layout)
        spec = {"config": config, "builder": job.module.builder.spec()}
        return self._tracer.trace(_WORKLOAD, spec, cached=False)

    def _probe(
        self, job: ModuleJob, micro_batch: int, recompute: Literal["none", "selective", "full"]
    ) -> Trace:
        _ACTIVITY.info("Tracing %s at micro-batch %d", job.module.name, micro_batch)
        alone = replace(job, cluster=replace(job.cluster, gpus=1), global_batch=2 * micro_batch)
        layout = Layout(
            framework="torch", micro_batch=micro_batch, accumulation=2, recompute=recompute
        )
        trace = self._trace(alone, layout)
        if isinstance(trace, NoTrace):
            raise InvalidInput(
                f"{job.module.name} does not run with a micro-batch of {micro_batch}"
                f"{'' if recompute == 'none' else ' and recomputation'}. {trace.reason}"
            )
        return trace

    def _pass(self, trace: Trace, micro_batch: int) -> _Pass:
        job = self.job
        costs = costs_for(job, "torch", self._constants)
        pricing = Pricing(cluster=job.cluster, costs=costs, precision=job.precision)
        first = (span for span in last_step(trace) if span.micro_batch == 1)
        seconds = pricing.seconds(each for span in first for each in span.operations)
        states = 4 * job.module.parameters + 12 * job.module.trained_parameters
        return _Pass(
            micro_batch, seconds, max(0.0, memory_of(trace, None).steady_gib * GIB - states)
        )

    def _pass_of(self, layout: Layout) -> _Pass:
        """On the line through the two sizes that were traced."""
        for size in self._sizes:
            if (layout.recompute, size) not in self._passes:
                trace = self._probe(self.job, size, layout.recompute)
                self._passes[layout.recompute, size] = self._pass(trace, size)
        small, large = (self._passes[layout.recompute, self._sizes[end]] for end in (0, -1))
        span = large.micro_batch - small.micro_batch
        share = (layout.micro_batch - small.micro_batch) / span if span else 0.0

        def between(low: float, high: float) -> float:
            return max(low / 2, low + share * (high - low))

        seconds = {k: between(small.seconds.get(k, 0.0), v) for k, v in large.seconds.items()}
        return _Pass(layout.micro_batch, seconds, between(small.passing_bytes, large.passing_bytes))

    def _memory(self, layout: Layout, passing: float) -> tuple[dict[str, float], float]:
        """Returns the bytes on the device by kind, and those that are offloaded."""
        model, value, ranks = self.job.module, self.job.value_bytes, layout.dp
        whole, trained, zero = model.parameters, model.trained_parameters, layout.zero
        block = max(model.blocks.values(), default=0)
        gathered = min(whole, whole - sum(model.blocks.values()) + 2 * block) if zero == 3 else 0
        if value < 4:  # the probe held a cast of each weight
            passing = max(passing / 2, passing - value * whole)
        if layout.framework == "torch":
            shards = ranks if zero else 1
            states = [4 * whole / shards, 4 * trained / shards, 8 * trained / shards]
            buffers = value * (gathered or whole * (value < 4 or zero > 0)) + 4 * block * (zero > 0)
        else:
            weights = value * whole / (ranks if zero == 3 else 1)
            states = [weights, value * trained / (ranks if zero > 1 else 1), 12 * trained / ranks]
            buffers = value * (gathered + min(BUCKET_ELEMENTS, trained) * (2 if zero == 2 else 1))
        kept = {"none": 3, "optimizer": 1, "full": 0}[layout.offload]
        on_device = [size * (place < kept) for place, size in enumerate(states)]
        parts = dict(zip(("weights", "gradients", "optimizer"), on_device, strict=True))
        return parts | {"activations": passing, "buffers": buffers}, sum(states[kept:])

    def _time(self, layout: Layout, each: Mapping[str, float]) -> dict[str, float]:
        job, cluster, zero = self.job, self.job.cluster, layout.zero
        costs = costs_for(job, layout.framework, self._constants)
        rates, trained, fsdp = (
            costs.rates,
            job.module.trained_parameters,
            layout.framework == "torch",
        )
        group = collectives.group_of(cluster, layout.dp, 1, costs.links)
        gather = collectives.all_gather_seconds(job.value_bytes * job.module.parameters, group)
        scatter = collectives.all_gather_seconds((4 if fsdp else job.value_bytes) * trained, group)
        in_pass = {2: scatter + gather * fsdp, 3: scatter + 2 * gather}.get(zero, 0.0)
        in_step = {0: 2 * scatter, 1: 2 * scatter + gather, 2: gather * (not fsdp)}.get(zero, 0.0)
        updated = trained / layout.dp if zero else trained
        moved = {"none": 0, "optimizer": 4, "full": 12}[layout.offload] * updated
        sent = {"dp communication": in_pass, "PCIe": moved / costs.host_bytes_per_second}
        hooks = (len(job.module.blocks) + 1) * {2: 2, 3: 3}.get(zero, 0) * (layout.dp > 1)
        sent["kernel launches"] = each["kernel launches"] + hooks * rates.sharding_hook_us * 1e-6
        one = overlapped({**each, **sent}, rates.exposed_reduction, job.on_cpu)
        time = {cause: layout.accumulation * seconds for cause, seconds in one.items()}
        time["dp communication"] += in_step * (1 if zero else rates.exposed_reduction)
        if layout.offload == "none" or job.on_cpu:
            time["optimizer"] = total(costs, Elementwise(_UPDATE_BYTES * updated, "copy"))
        else:
            threads = min(layout.threads, cores_per_rank(job))
            shared = cluster.ranks_per_node / rates.host_adam_node_rate
            time["CPU optimizer"] = (
                updated * (1 / (threads * rates.host_adam_thread_rate) + shared) / 1e9
            )
        return {cause: seconds for cause, seconds in time.items() if seconds > 0}
