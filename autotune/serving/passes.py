"""The time of one forward pass: a decode step of running sequences, or a chunk of prompts."""

from dataclasses import dataclass, replace

from autotune.costs.collectives import (
    all_gather_seconds,
    all_reduce_seconds,
    group_of,
    send_seconds,
)
from autotune.costs.operations import Costs, Elementwise, Matmul, Seconds, total
from autotune.costs.roofline import overlapped
from autotune.models.architecture import Block, weighted
from autotune.models.execution import Tokens
from autotune.serving.stages import execution_of, stage_counts
from autotune.settings.serving import Job

_HOST_ORDER = 4.0  # of the host's time beside the GPU's, by the published runs


@dataclass(frozen=True, slots=True)
class Pass:
    parts: Seconds  # from entering the first stage to leaving the last
    stage_seconds: float  # on the slowest stage, which sets the pace of a full pipeline

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())


def beside_host(gpu_seconds: float, host_seconds: float) -> float:
    """What the host adds to GPU work that it runs beside."""
    return overlapped(gpu_seconds, host_seconds, _HOST_ORDER) - gpu_seconds


class Replica:
    """One copy of the model, split `tp` ways within each layer and into `pp` stages."""

    def __init__(self, job: Job, tp: int, pp: int, costs: Costs) -> None:
        self.job, self.pp, self.costs, self.rates = job, pp, costs, costs.rates
        self.run = execution_of(job, tp)
        own = replace(job.cluster, gpus=tp * pp)
        self.tensor_group = group_of(own, tp, 1, costs.links)
        self.stage_group = group_of(own, pp, tp, costs.links)

    def decode(self, sequences: float) -> Pass:
        """One more token for each sequence, at the mean length that they run through."""
        tokens = Tokens(sequences, self.job.input_tokens, self.job.sequence_tokens, decoding=True)
        return self._through_stages(tokens, sequences)

    def prefill(self, tokens: float) -> Pass:
        prompt = self.job.input_tokens
        return self._through_stages(Tokens(tokens, 0, prompt), tokens / prompt)

    def _block(self, block: Block, tokens: Tokens) -> Seconds:
        rates, token_bytes = self.rates, tokens.count * self.job.value_bytes
        parts = self.costs.seconds(block.operations(self.run, tokens))
        widths = block.exchanged(self.run.split, "tp")
        parts["all_reduce"] = sum(
            all_reduce_seconds(token_bytes * width, self.tensor_group) for width in widths
        )
        parts["overhead"] = rates.layer_kernels * rates.kernel_us * 1e-6
        if not tokens.decoding:
            # A prompt's size is not known beforehand, so no CUDA graph hides the cost of launching.
            parts["overhead"] += beside_host(sum(parts.values()), rates.eager_layer_us * 1e-6)
        return parts

    def _head(self, sequences: float) -> Seconds:
        """The output layer, which is never quantised, and sampling."""
        model, value = self.job.architecture, self.job.value_bytes
        columns, precision = model.vocab / self.tensor_group.ranks, "bf16" if value == 2 else "fp32"
        head = Matmul(sequences, columns, model.hidden, precision, output_layer=True)
        logits = sequences * model.vocab
        return self.costs.seconds([head]) | {
            "all_reduce": all_gather_seconds(logits * value, self.tensor_group),
            "overhead": total(self.costs, Elementwise(4 * logits, "loss")),
        }

    def _through_stages(self, tokens: Tokens, sequences: float) -> Pass:
        model, rates = self.job.architecture, self.rates
        blocks, head = [self._block(each, tokens) for each in model.kinds], self._head(sequences)
        parts = {
            name: each + weighted(model.counts, [block[name] for block in blocks])
            for name, each in head.items()
        }
        hand_over = 0.0
        if self.pp > 1:
            # Each tensor rank sends its slice of the hidden state, and the next stage gathers it.
            payload = tokens.count * model.hidden * self.job.value_bytes
            hand_over = (
                rates.hand_over_us * 1e-6
                + send_seconds(payload / self.tensor_group.ranks, self.stage_group)
                + all_gather_seconds(payload, self.tensor_group)
            )
        parts["hand_over"] = (self.pp - 1) * hand_over
        # The engine's work between two passes of a micro-batch hides behind the other ones.
        between = (rates.step_us + sequences * rates.sequence_us) * 1e-6
        parts["overhead"] += between
        seconds = [sum(block.values()) for block in blocks]
        stages, last = stage_counts(model, self.pp)
        slowest = max(weighted(counts, seconds) for counts in stages)
        slowest = max(slowest, weighted(last, seconds) + sum(head.values()))
        return Pass(parts, slowest + (hand_over if self.pp > 1 else between))
