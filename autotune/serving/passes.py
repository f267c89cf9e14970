"""The time of one forward pass: a decode step of running sequences, or a chunk of prompts."""

from dataclasses import dataclass, replace

from autotune.hardware.links import all_gather_seconds, all_reduce_seconds, group_of, send_seconds
from autotune.serving.job import Job
from autotune.serving.rates import Rates
from autotune.serving.shard import mean_attended, shard_of

Parts = dict[str, float]  # seconds, by cause

# Two limits that overlap cost a little more than the larger: (a^n + b^n)^(1/n). The published runs
# put n near 2.5 for a matmul's reads and arithmetic, and near 4 for the host beside the GPU.
_ROOFLINE_ORDER = 2.5
_HOST_ORDER = 4.0
# Norms, residual sums and casts read and write the hidden state about ten times a layer. Tensor
# parallelism does not split these.
_HIDDEN_PASSES = 10


@dataclass(frozen=True, slots=True)
class Pass:
    parts: Parts  # from entering the first stage to leaving the last
    stage_seconds: float  # on the slowest stage, which sets the pace of a full pipeline

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())


def beside_host(gpu_seconds: float, host_seconds: float) -> float:
    """What the host adds to GPU work that it runs beside."""
    return _overlapped(gpu_seconds, host_seconds, _HOST_ORDER) - gpu_seconds


class Replica:
    """One copy of the model, split `tp` ways within each layer and into `pp` stages."""

    def __init__(self, job: Job, tp: int, pp: int, rates: Rates) -> None:
        self.job, self.pp, self.rates = job, pp, rates
        self.shard = shard_of(job, tp, pp)
        own = replace(job.cluster, gpus=tp * pp)
        self.tensor_group = group_of(own, tp, 1, rates.links)
        self.stage_group = group_of(own, pp, tp, rates.links)

    def decode(self, sequences: float) -> Pass:
        """One more token for each sequence, at the mean length that they run through."""
        job, shard, rates = self.job, self.shard, self.rates
        layer = self._layer(sequences)
        attended = sequences * mean_attended(job, job.input_tokens, job.sequence_tokens)
        layer["kv_reads"] = max(
            attended * shard.kv_bytes / rates.kv_bytes_per_second,
            4 * attended * shard.query_width / rates.attention_flops,
        )
        return self._through_stages(layer, sequences, sequences)

    def prefill(self, tokens: float) -> Pass:
        job, rates = self.job, self.rates
        layer = self._layer(tokens)
        attended = tokens * mean_attended(job, 0, job.input_tokens)
        layer["matmuls"] += 4 * attended * self.shard.query_width / rates.attention_flops
        # A prompt's size is not known beforehand, so no CUDA graph hides the cost of launching.
        layer["overhead"] += beside_host(sum(layer.values()), rates.eager_layer_seconds)
        return self._through_stages(layer, tokens, tokens / job.input_tokens)

    def _layer(self, tokens: float) -> Parts:
        shape, shard, rates = self.job.shape, self.shard, self.rates
        # With even routing, an expert is idle only if every token passes it over.
        busy_experts = shape.experts * (1 - (1 - shape.experts_per_token / shape.experts) ** tokens)
        read = shard.shared_parameters + busy_experts * shard.expert_parameters
        multiplied = shard.shared_parameters + shape.experts_per_token * shard.expert_parameters
        weights, matmuls = _roofline(
            read * shard.weight_bytes / rates.weight_bytes_per_second,
            2 * tokens * multiplied / rates.layer_flops,
        )
        token_bytes = tokens * self.job.value_bytes
        moved = token_bytes * (_HIDDEN_PASSES * shape.hidden + shard.inner_width)
        return {
            "weights": weights,
            "matmuls": matmuls + rates.activation_passes * moved / rates.memory_bytes_per_second,
            "all_reduce": 2 * all_reduce_seconds(token_bytes * shape.hidden, self.tensor_group),
            "overhead": rates.layer_seconds,
        }

    def _head(self, sequences: float) -> Parts:
        """The output head and sampling."""
        job, rates = self.job, self.rates
        weights, matmuls = _roofline(
            self.shard.head_parameters * job.value_bytes / rates.memory_bytes_per_second,
            2 * sequences * self.shard.head_parameters / rates.head_flops,
        )
        logits = sequences * job.shape.vocab
        sampling = rates.logit_passes * logits * 4 / rates.memory_bytes_per_second
        return {
            "weights": weights,
            "matmuls": matmuls,
            "all_reduce": all_gather_seconds(logits * job.value_bytes, self.tensor_group),
            "overhead": sampling,
        }

    def _through_stages(self, layer: Parts, tokens: float, sequences: float) -> Pass:
        job, shard = self.job, self.shard
        head = self._head(sequences)
        parts = {name: job.shape.layers * each + head.get(name, 0) for name, each in layer.items()}
        hand_over = 0.0
        if self.pp > 1:
            # Each tensor rank sends its slice of the hidden state, and the next stage gathers it.
            payload = tokens * job.shape.hidden * job.value_bytes
            hand_over = (
                self.rates.hand_over_seconds
                + send_seconds(payload / self.tensor_group.ranks, self.stage_group)
                + all_gather_seconds(payload, self.tensor_group)
            )
        parts["hand_over"] = (self.pp - 1) * hand_over
        layer_seconds = sum(layer.values())
        last_stage = shard.last_layers * layer_seconds + sum(head.values())
        # The engine's work between two passes of a micro-batch hides behind the other ones.
        between = self.rates.step_seconds + sequences * self.rates.sequence_seconds
        parts["overhead"] += between
        slowest = max(shard.most_layers * layer_seconds, last_stage)
        return Pass(parts, slowest + (hand_over if self.pp > 1 else between))


def _overlapped(a: float, b: float, order: float) -> float:
    return (a**order + b**order) ** (1 / order)


def _roofline(read_seconds: float, arithmetic_seconds: float) -> tuple[float, float]:
    """A matmul's time, shared out between its reads and its arithmetic by which holds it up."""
    total = _overlapped(read_seconds, arithmetic_seconds, _ROOFLINE_ORDER)
    reading = total * (read_seconds / total) ** _ROOFLINE_ORDER
    return reading, total - reading
