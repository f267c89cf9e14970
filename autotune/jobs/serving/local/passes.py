"""The time of one of llama.cpp's passes, in which the GPUs and the CPU work one after another."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from autotune.costs.collectives import all_reduce_seconds, group_of
from autotune.costs.constants import Constants
from autotune.costs.model import overlapped
from autotune.frameworks.engines.memory import step_tokens
from autotune.frameworks.llamacpp.placement import execution, placement, shares_ram, total
from autotune.jobs.serving.passes import Pass, Replica
from autotune.specs.models.execution import Tokens
from autotune.specs.models.gguf_types import file_type
from autotune.specs.operations import Attention
from autotune.specs.settings.serving import Job, Sharding

BENCHMARK_PROMPT_TOKENS = 512  # llama-bench's
_LEAST_PROMPT_TOKENS = 32  # from so many in a pass, the weights in RAM are copied to the GPU
USUAL_RAM_GB_PER_SECOND = 50  # where the share of it that is reached is `gguf_ram_share`
_OVERLAP_ORDER = 3.0  # of reading beside arithmetic
_SHARED_CORE_FACTOR = 1.1  # published runs lose a tenth with two threads on each core


class _Work(NamedTuple):
    """What one pass does with the layers that are on one side."""

    blocks: float
    routed_blocks: float
    bytes: float  # of the weights that it uses
    weights: float
    flops: float
    expert_weights: float  # among `weights`
    cache_bytes: float
    attention_flops: float


@lru_cache(maxsize=2**14)
def _work(job: Job, sharding: Sharding, tokens: Tokens, sequences: float) -> tuple[_Work, _Work]:
    """Returns that on the GPUs, and that in RAM."""
    model, place, run = job.model.architecture, placement(job, sharding), execution(job)
    chosen = job.shape.experts_per_token / job.shape.experts
    used = 1 - (1 - chosen) ** tokens.count  # the share of the experts that any token visits
    length = (tokens.first + tokens.last) / 2
    attention = {
        kind: (
            sequences * kind.cache_bytes(run, length),
            sum(e.flops for e in kind.operations(run, tokens) if isinstance(e, Attention)),
        )
        for kind in model.kinds
    }
    first, sides = place.first_on_gpu, []
    for layers, blocks in (
        (place.on_gpu, model.blocks[first:]),
        (place.in_ram, model.blocks[:first]),
    ):
        held, output = total(layers[:-1]), layers[-1]
        active = held.parameters + chosen * held.expert_parameters
        sides.append(
            _Work(
                blocks=sum(map(any, layers[:-1])),
                routed_blocks=sum(each.expert_parameters > 0 for each in layers),
                bytes=held.bytes + used * held.expert_bytes + output.bytes,
                weights=held.parameters + used * held.expert_parameters + output.parameters,
                flops=2 * (tokens.count * active + sequences * output.parameters),
                expert_weights=used * held.expert_parameters,
                cache_bytes=sum(attention[block][0] for block in blocks),
                attention_flops=sum(attention[block][1] for block in blocks),
            )
        )
    return sides[0], sides[1]


def prompt_tokens_per_second(replica: Replica) -> float:
    """Returns the rate for the job's prompt or, where that is next to none, for llama-bench's."""
    first, last = replica.traffic.prompt_span
    tokens = last - first if last - first >= _LEAST_PROMPT_TOKENS else BENCHMARK_PROMPT_TOKENS
    chunk = min(tokens, step_tokens(replica.job, replica.sharding))
    return chunk / replica.prefill(chunk, chunk, span=(first, first + tokens)).seconds


class PlacedReplica(Replica):
    def __init__(self, job: Job, sharding: Sharding, constants: Constants) -> None:
        super().__init__(job, sharding, constants)
        self.pp = 1  # its cards never work at the same time, so they are one stage

    def _through_stages(self, tokens: Tokens, total: float, sequences: float) -> Pass:
        job, rates = self.job, self.rates
        on_gpu, in_ram = _work(job, self.sharding, tokens, sequences)
        parts = dict.fromkeys(("weights", "ram", "kv_reads", "matmuls", "all_reduce"), 0.0)
        is_prompt = tokens.count >= _LEAST_PROMPT_TOKENS
        if is_prompt and not job.on_cpu:
            on_gpu = _Work(*map(sum, zip(on_gpu, in_ram, strict=True)))
            parts["ram"] = self._copy_seconds(in_ram.bytes + in_ram.cache_bytes)
        else:
            parts["ram"] = self._cpu_seconds(in_ram)
        if not job.on_cpu:
            parts |= self._gpu_seconds(on_gpu, tokens, is_prompt)
        blocks_us = on_gpu.blocks * rates.gguf_block_us + in_ram.blocks * rates.gguf_cpu_block_us
        blocks_us += on_gpu.routed_blocks * rates.gguf_routing_us
        parts["overhead"] = (blocks_us + rates.step_us + sequences * rates.sequence_us) * 1e-6
        parts["hand_over"] = (self.sharding.pp - 1) * rates.hand_over_us * 1e-6
        parts = {name: rates.site_time_factor * seconds for name, seconds in parts.items()}
        whole = sum(parts.values())
        return Pass(parts, whole, whole, parts["kv_reads"] + sequences * rates.sequence_us * 1e-6)

    def _gpu_seconds(self, work: _Work, tokens: Tokens, is_prompt: bool) -> dict[str, float]:
        job, rates, tp = self.job, self.rates, self.sharding.tp
        gpu, kind = job.cluster.gpu, file_type(job.precision)
        cores = gpu.multiprocessors
        bandwidth = 1e9 * tp * min(gpu.memory_gb_per_second, cores * rates.gguf_core_gb_per_second)
        peak = 1e12 * tp * min(gpu.tflops, cores * rates.gguf_core_tflops)
        # The K and I types have scales within scales, and take twice the work to unpack.
        unpacking = 0 if kind.bits >= 16 else 2 if "_k" in kind.name or "iq" in kind.name else 1
        flops = work.flops + unpacking * rates.gguf_unpack_flops * work.weights
        if is_prompt:  # each expert's few tokens fill only a part of its kernel's last tile
            flops += 2 * work.expert_weights * rates.gguf_expert_idle_tokens
        reads = work.bytes / (bandwidth * rates.gguf_read_share)
        matmuls = overlapped(reads, flops / (peak * rates.gguf_matmul_share), _OVERLAP_ORDER)
        attention = max(
            work.cache_bytes / bandwidth, work.attention_flops / (peak * rates.gguf_matmul_share)
        )
        all_reduce = 0.0
        if tp > 1:
            group = group_of(replace(job.cluster, gpus=tp), tp, 1, self.costs.links)
            payload = 4 * tokens.count * job.shape.hidden
            all_reduce = 2 * work.blocks * all_reduce_seconds(payload, group)
        return {
            "weights": reads,
            "matmuls": matmuls - reads,
            "kv_reads": attention / rates.gguf_attention_share,
            "all_reduce": all_reduce,
        }

    def _cpu_seconds(self, work: _Work) -> float:
        rates, cores = self.rates, self.job.cluster.node_cores
        threads = self.sharding.threads or cores
        reads = (work.bytes + work.cache_bytes) / self._ram_bytes_per_second
        flops = work.flops + work.attention_flops / rates.gguf_attention_share
        arithmetic = flops / (min(threads, cores) * rates.gguf_thread_gflops * 1e9)
        slower = _SHARED_CORE_FACTOR if threads > cores else 1.0
        return slower * overlapped(reads, arithmetic, _OVERLAP_ORDER)

    def _copy_seconds(self, size: float) -> float:
        """The driver copies the mapped file's pages to a buffer of its own, and sends that."""
        if shares_ram(self.job):
            return 0.0
        link = self.job.cluster.gpu.host_gb_per_second * 1e9 * self.rates.gguf_link_share
        return size * overlapped(1 / link, 2 / self._ram_bytes_per_second, _OVERLAP_ORDER)

    @property
    def _ram_bytes_per_second(self) -> float:
        assert self.job.ram_gb_per_second
        rated, rates = self.job.ram_gb_per_second, self.rates
        share = rates.gguf_ram_share * (USUAL_RAM_GB_PER_SECOND / rated) ** rates.gguf_ram_falloff
        return 1e9 * rated * min(1.0, share)
