"""Load the observer into a trial's command, and make an outcome of what it reports."""

import json
import math
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from statistics import fmean, median_low
from typing import Any, Literal, Self

from autotune.specs.inputs.values import given
from autotune.specs.settings.training import Layout
from autotune.trials.command import Command, Ending, Finished
from autotune.trials.context import Headway
from autotune.trials.outcome import Outcome, Status

OBSERVER = Path(__file__).parents[2] / "workloads" / "observer.py"
REPORT_LINE = r'^\{"rank": '
_SETS_PATH = re.compile(r"PYTHONPATH=\S+")
_BASH_ENV = """\
[ -z "$AUTOTUNE_BASH_ENV" ] || . "$AUTOTUNE_BASH_ENV"
trap '[[ ${PYTHONPATH-} == "$AUTOTUNE_OBSERVER"* ]] ||
    export PYTHONPATH=$AUTOTUNE_OBSERVER${PYTHONPATH:+:$PYTHONPATH}' DEBUG
"""
_COMPARED_STEPS = 3  # rounding errors grow with each update, and soon hide a real difference
_MOST_LENGTHS = 1000
# Where dropout or augmentation draws other numbers. A loss that is not scaled for accumulation is
# off by a factor of two at least.
_TOLERANCE_OF_CHANCE = 0.25


@dataclass(frozen=True, kw_only=True)
class Orders:
    """What the observer is to change, and which steps are timed."""

    warmup: int
    steps: int
    settings: Mapping[str, Any] = field(default_factory=dict)
    arguments: Mapping[str, Any] = field(default_factory=dict)  # of the Trainer, by its own names
    asked_arguments: Sequence[str] = ()  # whose values it reports
    window: Sequence[int] | None = None  # the first timed step, and the one after the last
    # Without a window, short steps are timed for this long, and a loader is left to settle.
    seconds: float = 0.0
    prefetched_batches: int = 0
    single_rank: Mapping[str, Any] | None = None  # the `Place` that its one process stands in for

    def given_to(self, command: Command, trial_folder: Path) -> Command:
        folder = (trial_folder / "observer").absolute()
        shutil.rmtree(folder, ignore_errors=True)  # of an earlier attempt
        (folder / "reports").mkdir(parents=True)
        shutil.copyfile(OBSERVER, folder / "sitecustomize.py")
        if self.single_rank:
            shutil.copyfile(OBSERVER.with_name("single_rank.py"), folder / "_single_rank.py")
        (folder / "orders.json").write_text(json.dumps(asdict(self)))
        paths = [str(folder), command.env.get("PYTHONPATH") or os.environ.get("PYTHONPATH")]
        env = {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),  # the order of a set of words
        }
        # A command or a bash script may replace PYTHONPATH, which would unload the observer.
        (folder / "bash_env").write_text(_BASH_ENV)
        env |= {"BASH_ENV": str(folder / "bash_env"), "AUTOTUNE_OBSERVER": str(folder)}
        env |= {"AUTOTUNE_BASH_ENV": os.environ.get("BASH_ENV", "")}
        argv = [
            word.replace("=", f"={folder}{os.pathsep}", 1) if _SETS_PATH.fullmatch(word) else word
            for word in command.argv
        ]
        return replace(command, argv=argv, env={**command.env, **env}, reports=folder / "reports")


@dataclass(frozen=True, kw_only=True)
class ObservedJob:
    """The job as its first rank found it. The defaults stand for what it could not tell."""

    # What made the steps. It is "log" where the observer never reported.
    driver: Literal["trainer", "megatron", "deepspeed", "loop", "log"] = "log"
    ranks: int = 1
    local_ranks: int = 1
    gpus: int | None = None  # more than the ranks under DataParallel
    cores: int | None = None
    device: str = "cpu"
    gpu: str | None = None
    gpu_memory_gib: float | None = None
    takes_flags: bool = False  # the Trainer's arguments come from a parser of the command line
    ends_the_command: bool = False  # so flags that are added there reach that parser
    # The lines of the user's code that set the "arguments", "dataloader_workers" or "threads".
    places: Mapping[str, str] = field(default_factory=dict)

    classes: Sequence[str] = ()  # the Trainer's, the most specific first
    arguments_class: str = ""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    model_class: str = ""
    hf_config: Mapping[str, Any] | None = None
    transformers_release: int | None = None
    attention: str | None = None
    parameters: int | None = None
    precision: str = "fp32"
    weight_bits: int | None = None
    lora_rank: int = 0
    lora_targets: Sequence[str] = ()
    has_reference_model: bool = False
    has_batch_norm: bool = False
    averages_over_step: bool = False  # its loss weighs tokens alike, however they are split
    lengths: Sequence[int] = ()  # of the dataset's samples, or of a spread of them
    all_seen: bool = False
    streams: bool = False  # its dataset is iterable

    global_batch: int | None = None
    micro_batch: int | None = None
    accumulation: int | None = None
    recompute: str | None = None
    fixes_generation_steps: bool = False  # GRPO's steps_per_generation is the user's own
    recomputes_by_argument: bool = False
    checkpointing_argument: str | None = None  # the name by which the job would switch it
    can_recompute: bool = False
    recomputes_on_load: bool = False  # the model's own switch is on before the Trainer sets it
    sharding: Literal["deepspeed", "fsdp", "hybrid", "megatron"] | None = None
    has_deepspeed: bool = False
    zero: int | None = None
    offload: str | None = None
    shape: Mapping[str, Any] = field(default_factory=dict)  # from Megatron's flags, with seq_len
    has_own_stages: bool = False  # its pipeline's stages are laid out for its present pp
    cp: int = 1
    ep: int = 1
    tp: int | None = None
    pp: int | None = None
    sequence_parallel: bool | None = None
    dataloader_workers: int | None = None
    threads: int | None = None

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        return cls(**{each.name: values[each.name] for each in fields(cls) if each.name in values})

    @property
    def replicas(self) -> int:
        return self.ranks // ((self.tp or 1) * (self.pp or 1))

    def laid_out(self, assumed: Layout) -> Layout:
        """Returns that layout, with whatever of it this job was seen to have."""
        seen = {key: getattr(self, key) for key in ("tp", "pp", "zero", "offload", "accumulation")}
        if self.global_batch and self.micro_batch:
            seen["accumulation"] = max(1, self.global_batch // (self.micro_batch * self.replicas))
        return replace(assumed, **given(seen | {"dp": self.tp and self.replicas}))

    def is_of(self, package: str) -> bool:
        return any(name.startswith(f"{package}.") for name in self.classes)


class Reports:
    """Puts together the steps of a trial's ranks, as they arrive."""

    def __init__(self, orders: Orders, report: Callable[[float], bool]) -> None:
        self.job: dict[str, Any] | None = None
        self._report, self._is_single = report, bool(orders.single_rank)
        self._steps: dict[int, dict[int, dict[str, Any]]] = defaultdict(dict)
        self._done = 0  # the steps that every rank has reported
        self._window: list[int] | None = None
        self._draws_random = self._too_slow = False
        self._headway = Headway("step")
        self._first_timed = orders.window[0] if orders.window else orders.warmup

    def read(self, line: str) -> bool:
        """Returns whether the job need not go on."""
        event = json.loads(line)
        self.job = self.job or event.get("job")
        self._draws_random |= "draws_random" in event
        if "step" in event:
            self._steps[event["step"]][event["rank"]] = event
        if "window" in event:
            self._window = min(event["window"], self._window or event["window"], key=max)
        while self.job and len(self._steps[self._done]) >= self._reporting:
            if self._done >= max(1, self._first_timed) and not self._window:
                self._too_slow = self._too_slow or self._report(self._seconds(self._done))
            self._done += 1
            self._headway.advance()
        return self._too_slow or self._is_complete

    @property
    def _reporting(self) -> int:
        return self.job["ranks"] if self.job and not self._is_single else 1

    @property
    def _is_complete(self) -> bool:
        return self._window is not None and self._done >= self._window[1]

    def outcome(self, finished: Finished) -> Outcome:
        """Its value is the seconds of a step. Call it once there is a `job`."""
        if self._is_complete:  # however its processes then ended
            finished = replace(finished, ending=Ending.STOPPED)
        assert self.job is not None
        places = {name: _shortened(place) for name, place in self.job["places"].items() if place}
        figures: dict[str, Any] = {"job": self.job | {"places": places}}
        figures |= {"global_batch": self.job.get("global_batch")}
        if failed := self._headway.failure(finished, has_timing=self._done > 1):
            return replace(failed, figures=figures)
        first, end = self._window or (self._first_timed, self._done)
        end = min(end, self._done)
        timed = range(max(1, min(first, end - 1)), end)  # the first step allocates and compiles
        if not timed:
            reason = f"the job ended after {self._done} optimizer step(s), and a timing takes two"
            return Outcome(status=Status.FAILED, reason=reason, figures=figures, log=finished.log)
        samples = tuple(map(self._seconds, timed))
        figures |= self._figures(timed, sum(samples)) | {"training": self._training(end)}
        if self._is_single:  # its losses mean nothing, and another split gives it other samples
            del figures["training"]
            figures["collectives"] = self._steps[timed[-1]][0]["collectives"]
        figures["wall_seconds"] = finished.wall_seconds
        warnings = self._headway.warnings(finished)
        if finished.ok:
            warnings.append(
                f"The script ended by itself after {self._done} steps, so its last lines ran. "
                "Let it train for longer, or lower --steps."
            )
        if warnings:
            figures["warnings"] = warnings
        is_slow = self._too_slow and not self._is_complete
        return Outcome(
            status=Status.SLOW if is_slow else Status.OK,
            value=fmean(samples),
            samples=samples,
            figures=figures,
            reason=f"stopped after {len(samples)} steps: it cannot win" if is_slow else "",
            log=finished.log,
        )

    def _seconds(self, step: int) -> float:
        """The ranks wait for each other, so one that is late in a step is early in the next."""
        return fmean(rank["seconds"] for rank in self._steps[step].values())

    def _figures(self, timed: range, seconds: float) -> dict[str, Any]:
        # A single rank stands for each replica.
        copies = ObservedJob.from_json(self.job or {}).replicas if self._is_single else 1
        steps = [[*self._steps[number].values()] * copies for number in timed]
        records = [rank for step in steps for rank in step]
        waited = sum(max(rank["wait_seconds"] for rank in step) for step in steps)
        figures: dict[str, Any] = {
            "window": [timed.start, timed.stop],
            "data_wait_share": min(1.0, waited / seconds),
        }
        samples = median_low(sum(rank["samples"] for rank in step) for step in steps)
        if samples and self.job and not self.job.get("global_batch"):
            figures["global_batch"] = samples
        lengths = [length for rank in records for length in rank["lengths"]]
        if padded := sum(rank["padded_tokens"] for rank in records):
            every_step = (rank for n in range(timed.stop) for rank in self._steps[n].values())
            figures |= {
                "tokens_per_step": sum(lengths) / len(steps),
                "tokens_per_second": sum(lengths) / seconds,
                "padding_share": 1 - sum(lengths) / padded,
                "widest_tokens": max(rank["widest_tokens"] for rank in every_step),
                "lengths": lengths[:_MOST_LENGTHS],
            }
        last = sorted(steps[-1], key=lambda rank: rank["rank"])
        for key in ("peak_memory_gib", "tensor_memory_gib", "resting_memory_gib"):
            if key in last[0]:
                figures[key] = max(rank[key] for rank in last)
        if "peak_memory_gib" in figures and self._reporting > 1:
            figures["peak_memory_gib_by_rank"] = [rank["peak_memory_gib"] for rank in last]
        return figures

    def _training(self, end: int) -> dict[str, Any]:
        steps = [[*self._steps[number].values()] for number in range(end)]
        checksums = [[rank["checksum"] for rank in step] for step in steps]
        losses = [[rank["loss"] for rank in step] for step in steps[:_COMPARED_STEPS]]
        return asdict(
            Training(
                checksums=[None if None in each else sum(each) or None for each in checksums],
                losses=[None if None in each else _finite(fmean(each)) for each in losses],
                content=_finite(sum(rank["content"] for rank in steps[0])) or 0.0,
                draws_random=self._draws_random,
            )
        )


def _shortened(place: str) -> str:
    return os.path.relpath(place) if Path(place).is_relative_to(Path.cwd()) else place


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


@dataclass(frozen=True, kw_only=True)
class Training:
    """What a trial trained on, and what came of it. None stands for what cannot be compared."""

    checksums: Sequence[int | None]  # of each step's samples
    losses: Sequence[float | None]  # of the first steps, averaged over the ranks
    content: float  # the sum of the first step's inputs, which random augmentation changes
    draws_random: bool  # as dropout does

    def differs_by_chance(self, other: "Training", same_split: bool) -> bool:
        same_inputs = math.isclose(self.content, other.content, rel_tol=1e-5)
        return not same_inputs or (self.draws_random and not same_split)

    def difference(self, other: "Training", tolerance: float, same_split: bool) -> str | None:
        """Returns how `other` changes this training, or None if it is the same."""
        for step, sums in enumerate(zip(self.checksums, other.checksums, strict=False), 1):
            if None not in sums and sums[0] != sums[1]:
                return f"its step {step} holds other samples than the baseline's"
        losses = list(zip(self.losses, other.losses, strict=False))
        if self.differs_by_chance(other, same_split):
            losses, tolerance = losses[:1], max(tolerance, _TOLERANCE_OF_CHANCE)
        for step, (ours, theirs) in enumerate(losses, 1):
            if ours is not None and theirs is None:
                return f"its loss at step {step} is not finite"
            if ours and theirs and not math.isclose(ours, theirs, rel_tol=tolerance):
                return f"its loss at step {step} is {theirs:.6g}, and the baseline's {ours:.6g}"
        return None
