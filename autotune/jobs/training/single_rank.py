"""Project a layout's step from one of its ranks, which runs alone on one device.

The rank's time and memory are measured. The collectives that it logs are priced for the cluster.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

from autotune.costs.collectives import group_of, send_seconds
from autotune.costs.model import KernelCosts
from autotune.jobs.training.constants import CONSTANTS, costs_for
from autotune.jobs.training.memory import nccl_groups
from autotune.jobs.training.predict import Prediction
from autotune.jobs.training.tracing.pricing import COLLECTIVES
from autotune.reports.answer import Namer, Result
from autotune.reports.description import Breakdowns, Caption, Item, Note, Section
from autotune.reports.words import figure
from autotune.specs.hardware import nvml
from autotune.specs.inputs.files import AnyPath
from autotune.specs.settings.training import Job, Layout
from autotune.trials.outcome import Outcome, Status

Figures = Mapping[str, Any]

# The cluster's links are taken to be within this factor of their price. It is an estimate.
_LINK_SPREAD = 1.25
_PASS_SHARES = {"forward": 1 / 3, "backward": 2 / 3}  # of a micro-batch's time
_PARTS = ("measured", "predicted")
_MEMORY = ("peak_memory_gib", "tensor_memory_gib")


class Place(NamedTuple):
    """Which rank of the cluster a process stands in for."""

    rank: int
    ranks: int
    local_ranks: int
    # What torch may take of a GPU, where the cluster's is smaller or has NCCL's buffers to hold.
    allowed_gib: float | None


class Collective(NamedTuple):
    """As `workloads.single_rank` logs it."""

    kind: str
    bytes: int
    ranks: int
    stride: int
    beside: str | None  # the pass that it may overlap with
    in_step: float  # how often it ran
    in_micro_batch: float


def in_whole_step(logged: Sequence[Sequence[Any]], left_out: int) -> list[Collective]:
    """Adds those of the micro-batches that a trial left out."""
    each = (Collective(*entry) for entry in logged)
    return [c._replace(in_step=c.in_step + left_out * c.in_micro_batch) for c in each]


@dataclass(frozen=True)
class Projection:
    job: Job
    layout: Layout
    profile: AnyPath | None = None
    prediction: Prediction | None = None
    other_gpu: nvml.Device | None = None  # on which only the memory counts

    def outcome(self, run: Callable[[Place], Outcome], first: Outcome | None = None) -> Outcome:
        """`run` times one rank, and finds the "collectives" of its step. `first` is rank 0's."""
        stages: dict[int, Outcome] = {}
        for stage in self._stages():
            stages[stage] = self._judged(first if first and not stage else run(self.place(stage)))
            if stages[stage].status is not Status.OK:
                return _labelled(stages[stage])
        slowest = max(stages.values(), key=lambda each: each.value or 0)
        figures = dict(slowest.figures) | self._memory([each.figures for each in stages.values()])
        measured, samples = slowest.value or 0.0, slowest.samples
        if self.other_gpu and self.prediction:
            measured, samples = 0.0, (0.0,)
            predicted = self.prediction.step_seconds
            low, high = self.prediction.step_seconds_range
            figures["other_gpu"] = self.other_gpu.name
        else:
            bubble = self._bubble(stages)
            sent = [Collective(*each) for each in figures["collectives"]]
            predicted = bubble + self._communication(sent, measured, None)
            low = bubble + self._communication(sent, measured, 0.0) / _LINK_SPREAD
            high = bubble + self._communication(sent, measured, 1.0) * _LINK_SPREAD
        figures |= {
            "measured_seconds": measured,
            "predicted_seconds": predicted,
            "predicted_seconds_range": [low, high],
        }
        for key in figures.keys() & {"tokens_per_second", "data_wait_share"}:
            figures[key] *= measured / (measured + predicted)
        samples = tuple(seconds + predicted for seconds in samples)
        whole = replace(slowest, value=measured + predicted, samples=samples, figures=figures)
        return _labelled(whole)

    @property
    def _costs(self) -> KernelCosts:
        constants, layout = CONSTANTS.load(self.profile), self.layout
        return costs_for(self.job, layout.framework, constants, layout.implementation)

    def place(self, stage: int) -> Place:
        cluster, layout, rates = self.job.cluster, self.layout, self._costs.rates
        room = cluster.gpu.memory_gib - rates.context_gib - rates.group_gib * nccl_groups(layout)
        allowed = None if self.job.on_cpu else cluster.memory_limit or room
        rank = stage * cluster.gpus // layout.pp
        return Place(rank, cluster.gpus, cluster.ranks_per_node, allowed)

    def _stages(self) -> list[int]:
        """The fullest and the slowest are among the ends and the first with the most layers."""
        layers = self.layout.rank_layers(self.job.shape.layers)
        return sorted({0, layers.index(max(layers)), self.layout.pp - 1})

    def _judged(self, outcome: Outcome) -> Outcome:
        """Fails a run that says nothing of the cluster."""
        local, gpu, layout = self.other_gpu, self.job.cluster.gpu, self.layout
        kinds = {Collective(*each).kind for each in outcome.figures.get("collectives", ())}
        if outcome.status is Status.OOM and local and local.memory_gib < gpu.memory_gib:
            reason = f"it does not fit this machine's {local.name}, but may fit a {gpu.name}"
        elif "send" in kinds and layout.pp * layout.cp == 1:
            reason = "it sends to single ranks, as a pipeline does, and its stages are unknown"
        else:
            return outcome
        return Outcome(status=Status.FAILED, reason=reason, log=outcome.log)

    def _memory(self, stages: Sequence[Figures]) -> dict[str, Any]:
        buffers = self._costs.rates.group_gib * nccl_groups(self.layout)
        most = {key: max(stage.get(key) or 0.0 for stage in stages) for key in _MEMORY}
        most["peak_memory_gib"] += buffers
        return {key: gib for key, gib in most.items() if gib} | {"nccl_memory_gib": buffers}

    def _bubble(self, stages: Mapping[int, Outcome]) -> float:
        """Every other stage's pass lies before the slowest one's first, or after its last."""
        layout, seconds = self.layout, {stage: each.value or 0.0 for stage, each in stages.items()}
        # A stage that did not run is like one in the middle, or else like the first.
        like = seconds[sorted(seconds)[-2]] if layout.pp > 1 else 0.0
        others = sum(seconds.values()) - max(seconds.values()) + (layout.pp - len(seconds)) * like
        return others / layout.accumulation / layout.chunks_per_rank

    def _communication(
        self, sent: Sequence[Collective], computing: float, exposed: float | None
    ) -> float:
        """`exposed` is the share of an overlapped transfer that costs time, if not the fitted."""
        layout, cluster, costs = self.layout, self.job.cluster, self._costs
        if exposed is None or self.job.on_cpu:
            exposed = costs.rates.exposed_reduction
        waited, beside, send = 0.0, dict.fromkeys(_PASS_SHARES, 0.0), 0.0
        for each in sent:
            group = group_of(cluster, each.ranks, each.stride, costs.links)
            if each.kind != "send":
                seconds = each.in_step * COLLECTIVES[each.kind](each.bytes, group)
            elif each.stride * layout.pp == cluster.gpus:  # between stages
                seconds, send = 0.0, max(send, send_seconds(each.bytes, group))
            else:  # round a ring, where a rank receives while it sends
                seconds = each.in_step / 2 * send_seconds(each.bytes, group)
            # The next operator needs what tensor ranks exchange, however it was launched.
            if each.beside and (each.ranks, each.stride) != (layout.tp, 1):
                beside[each.beside] += seconds
            else:
                waited += seconds
        # Unless the gradients are sharded, replicas meet only in a step's first and last passes.
        meets_in_each = layout.zero >= 2 and layout.pp == 1
        cover = computing / (1 if meets_in_each else layout.accumulation)
        hidden = sum(min(beside[name], cover * share) for name, share in _PASS_SHARES.items())
        sends = 2 * (layout.accumulation * layout.chunks_per_rank + layout.pp - 1)
        waited += sends * send * costs.rates.exposed_send
        return waited + sum(beside.values()) - (1 - exposed) * hidden


def _labelled(outcome: Outcome) -> Outcome:
    figures = {key: value for key, value in outcome.figures.items() if key != "collectives"}
    return replace(outcome, figures=figures | {"projected": True})


def parts_of(outcomes: Sequence[Outcome], step_seconds: float) -> dict[str, Any]:
    """Returns the figures that an answer adds for a layout whose trials were projections."""
    if not (last := outcomes[-1].figures).get("projected"):
        return {}
    predicted = min(step_seconds, fmean(each.figures["predicted_seconds"] for each in outcomes))
    kept = ("projected", "predicted_seconds_range", "nccl_memory_gib", "other_gpu")
    return {key: last[key] for key in kept if key in last} | {
        "measured_seconds": 0.0 if "other_gpu" in last else step_seconds - predicted,
        "predicted_seconds": predicted,
    }


def projection_note(config: Mapping[str, Any]) -> Note:
    figures = config["evidence"]["figures"]
    if not figures.get("projected"):
        return Note("One rank", [])
    predicted = "{} s (likely {} to {})".format(
        *map(figure, (figures["predicted_seconds"], *figures["predicted_seconds_range"]))
    )
    rest = "communication" + (" and the pipeline's bubble" if config.get("pp", 1) > 1 else "")
    time = (
        f"Of a step, {figure(figures['measured_seconds'])} s of computing was measured on one "
        f"rank of {config['gpus']}, and {predicted} of {rest} is predicted."
    )
    if local := figures.get("other_gpu"):
        time = (
            f"This machine has {local}, not {config['gpu']}, so only the memory was measured. "
            f"All of a step's {predicted} is predicted."
        )
    sentences = [time]
    if config["device"] != "cpu":
        buffers = figure(figures["nccl_memory_gib"])
        sentences.append(f"The memory includes {buffers} GiB predicted for NCCL's buffers.")
    if config.get("offload", "none") != "none":
        sentences.append("It had the host to itself, so offloading will be slower on a full node.")
    return Note("One rank", sentences)


def projection_sections(results: Sequence[Result], name: Namer) -> list[Section]:
    """Draws the measured and the predicted part of each layout's step."""
    bars = [
        (name(each.settings), {part: each.figures[f"{part}_seconds"] for part in _PARTS})
        for each in results
        if "predicted_seconds" in each.figures
    ]
    caption = Caption("One rank ran alone. What it would have waited for others is predicted.")
    items: list[Item] = [caption, Breakdowns(bars, "seconds a step")]
    title = "The measured and the predicted part of a step"
    return [Section(items, title, "projected", detail=True)] if bars else []
