"""The time of one forward pass: a decode step of running sequences, or a chunk of prompts.

It is that of its kernels, and what a whole engine adds to them.
"""

from dataclasses import dataclass
from math import expm1, log1p

from autotune.costs.constants import Constants
from autotune.costs.model import overlapped
from autotune.jobs.serving.constants import kernel_costs, rates_for
from autotune.jobs.serving.kernels import Work, pass_work
from autotune.jobs.serving.stages import stage_counts
from autotune.jobs.serving.workload import traffic_of
from autotune.specs.models.architecture import weighted
from autotune.specs.models.execution import Tokens
from autotune.specs.operations import Seconds
from autotune.specs.settings.serving import Job, Sharding

_HOST_ORDER = 4.0  # of the host's time beside the GPU's, by the published runs


@dataclass(frozen=True, slots=True)
class Pass:
    parts: Seconds  # from entering the first stage to leaving the last
    seconds: float  # their sum
    stage_seconds: float  # on the slowest stage, which sets the pace of a full pipeline
    own_seconds: float  # what its sequences would still cost in a pass that carries prompts


def beside_host(gpu_seconds: float, host_seconds: float) -> float:
    """Returns what the host adds to GPU work that it runs beside."""
    return overlapped(gpu_seconds, host_seconds, _HOST_ORDER) - gpu_seconds


def _active_share(visits: float, skew: float) -> float:
    """Returns the experts that get any token from a real router, over those from an even one.

    Their popularity is taken to be gamma-distributed, with `skew` as its variance.
    """
    return expm1(-log1p(skew * visits) / skew) / expm1(-visits)


class Replica:
    """One copy of the model on its GPUs."""

    def __init__(self, job: Job, sharding: Sharding, constants: Constants) -> None:
        self.job, self.sharding, self.pp = job, sharding, sharding.pp
        self.costs, self.rates = kernel_costs(job, constants), rates_for(job, constants)
        self.traffic = traffic_of(job)

    def decode(self, sequences: float) -> Pass:
        """Returns one more token for each sequence, at the mean length that they run through."""
        busiest = max(1.0, sequences / self.sharding.attention_dp)
        tokens = Tokens(busiest, *self.traffic.decode_span, decoding=True)
        return self._through_stages(tokens, sequences, busiest)

    def prefill(
        self,
        tokens: float,
        busiest: float,
        decoding: float = 0.0,
        span: tuple[int, int] | None = None,
    ) -> Pass:
        """Returns a pass of so many prompt tokens, of which one copy of attention has `busiest`.

        The tokens of `decoding` sequences share its matmuls. Their other costs are not in it.
        """
        first, last = span or self.traffic.prompt_span
        count = busiest + decoding / self.sharding.attention_dp
        sampled = max(1.0, busiest / (last - first))
        return self._through_stages(Tokens(count, first, last), tokens + decoding, sampled)

    def _block(self, work: Work, decoding: bool) -> Seconds:
        rates, routed = self.rates, work.expert_reads > 0
        speed = rates.sustained_clock * rates.matmul_share
        reading = rates.sustained_reads
        active = _active_share(work.visits, rates.expert_skew) if routed else 0.0
        share = rates.unpacked_expert_share if work.unpacks else rates.expert_share
        arithmetic = work.arithmetic + active * work.expert_arithmetic / share
        kernels = rates.layer_kernels + rates.routing_kernels * routed
        floors = work.floors + work.helper_floors * rates.helper_share
        floors += kernels * self.costs.kernel_seconds
        parts = {
            "weights": (work.weight_reads + active * work.expert_reads)
            / (reading * rates.read_share),
            "matmuls": arithmetic / speed + work.traffic * rates.activation_passes,
            "kv_reads": 0.0,
            "all_reduce": work.collectives / rates.collective_share,
            "overhead": floors * rates.floor_factor * rates.gpu_floor_factor,
        }
        if self.sharding.attention_dp > 1:  # the copies meet at each layer, and wait for the last
            work = work._replace(attention=work.attention * rates.lockstep_factor)
            parts["all_reduce"] *= rates.lockstep_factor
        if decoding:
            parts["kv_reads"] = work.attention / (reading * rates.kv_read_share)
        else:
            parts["matmuls"] += work.attention / rates.sustained_clock
            # A prompt's size is not known beforehand, so no CUDA graph hides the cost of launching.
            host = (rates.eager_layer_us + rates.eager_routing_us * routed) * 1e-6
            parts["overhead"] += beside_host(sum(parts.values()), host)
        return parts

    def _head(self, work: Work) -> Seconds:
        """Returns the output layer, and sampling."""
        rates = self.rates
        return {
            "weights": work.weight_reads / (rates.sustained_reads * rates.read_share),
            "matmuls": work.arithmetic / rates.sustained_clock,
            "kv_reads": 0.0,
            "all_reduce": work.collectives / rates.collective_share,
            "overhead": work.traffic * rates.logit_passes,
        }

    def _through_stages(self, tokens: Tokens, total: float, sequences: float) -> Pass:
        model, rates = self.job.architecture, self.rates
        work = pass_work(self.job, self.sharding, self.costs, tokens, total, sequences)
        blocks, head = [self._block(e, tokens.decoding) for e in work.blocks], self._head(work.head)
        parts = {
            name: each + weighted(model.counts, [block[name] for block in blocks])
            for name, each in head.items()
        }
        hand_over = rates.hand_over_us * 1e-6 + work.send_seconds
        parts["hand_over"] = (self.pp - 1) * hand_over
        # The engine's work between two passes of a micro-batch hides behind the other ones.
        between = (rates.step_us + sequences * rates.sequence_us) * 1e-6
        parts["overhead"] += between
        whole = slowest = sum(parts.values())
        if self.pp > 1:
            seconds, stages = [sum(each.values()) for each in blocks], stage_counts(model, self.pp)
            slowest = max(weighted(counts, seconds) for counts in set(stages))
            slowest = max(slowest, weighted(stages[-1], seconds) + sum(head.values())) + hand_over
        own = parts["kv_reads"] + head["overhead"] + sequences * rates.sequence_us * 1e-6
        site = rates.site_time_factor
        parts = {name: site * seconds for name, seconds in parts.items()}
        return Pass(parts, site * whole, site * slowest, site * own)
