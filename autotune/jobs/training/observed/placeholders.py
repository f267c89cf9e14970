"""The layouts that a command's placeholders can carry, for a model that we know nothing of."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.targets import frameworks_under, refusal_of, targets, targets_in
from autotune.jobs.planning.method import has_gpus
from autotune.jobs.planning.request import pinned
from autotune.jobs.training.job import (
    LONGEST_DEFAULT_SEQ_LEN,
    UNKNOWN_MODEL,
    evenly_filled,
    usual_batch,
    usual_precision,
)
from autotune.jobs.training.layout import cores_per_rank, layout_from, needs_more_memory
from autotune.jobs.training.rules import refusal
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.hardware.resolve import resolve_cluster
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.inputs.values import given, several
from autotune.specs.models.resolve import MODEL_KEYS
from autotune.specs.settings.training import Job, Layout
from autotune.trials.command import as_text, names_in
from autotune.tuning.problem import Settings
from autotune.tuning.sampler import Sampler
from autotune.tuning.samplers.coordinate import CoordinateSampler

Values = Mapping[str, Any]

NEED_A_MODEL = ("baseline_log", "layouts", "space", "trace")
JOB_SWITCHES = ("packing", "padding_free", "group_by_length")  # that a Trainer takes too
MAX_LAYOUTS = 20_000
_LARGEST_MICRO_BATCH = 256  # where no global batch bounds it
# Each in the order in which a search walks them, from the plainest.
_CHOICES: dict[str, list[Any]] = {
    "zero": [0, 1, 2, 3],
    "offload": ["none", "optimizer", "full"],
    "recompute": ["none", "full"],
    "sequence_parallel": [False, True],
    "virtual_stages": [1, 2, 4],
    "compile": [False, True],
}
_DEGREES = ("tp", "pp", "cp", "ep")
_SAVE_MEMORY = ("zero", "offload", "recompute", *_DEGREES)  # at their later values


@dataclass(frozen=True, kw_only=True)
class Placeholders:
    """What is known of the job before it runs, and which of its settings reach the command."""

    names: Collection[str]
    job: Job
    stated: dict[str, Any]  # the settings of the job that the user gave or the command takes
    keys: tuple[str, ...]  # the layout's settings that reach the command, or are pinned
    choices: dict[str, list[Any]]  # their values. dp and accumulation follow from the others
    fixed_batch: bool  # otherwise a step is one micro-batch of each replica
    baseline: Values | None  # their present values, if the user gave them

    @property
    def vary_layout(self) -> bool:
        return vary_layout(self.names)

    @property
    def has_baseline(self) -> bool:
        return not self.vary_layout or self.baseline is not None

    @property
    def same_steps(self) -> bool:
        """Whether the steps of every layout hold the same samples."""
        return self.fixed_batch or self.choices.keys().isdisjoint(("micro_batch", *_DEGREES))

    @property
    def first(self) -> Settings:
        own = given({key: (self.baseline or {}).get(key) for key in self.choices})
        return self.layouts[0] | own

    def run_of(self, settings: Values) -> tuple[Job, Layout]:
        own, job = stated(Layout, {k: v for k, v in settings.items() if k in self.keys}), self.job
        if not self.fixed_batch:
            dp = job.cluster.gpus // prod(own.get(key, 1) for key in ("tp", "pp", "cp"))
            job = replace(job, global_batch=max(1, dp) * own.get("micro_batch", 1))
        ep = own.pop("ep", 1)  # which no known number of experts bounds
        return job, replace(layout_from({"framework": "other"} | own, job), ep=ep)

    @cached_property
    def layouts(self) -> list[Settings]:
        if not self.vary_layout:
            return [{}]
        found, reasons = [], []
        for settings in _combinations(self.choices):
            try:
                job, layout = self.run_of(settings)
            except InvalidInput as error:
                reasons.append(str(error).rstrip("."))
                continue
            refusals = (refusal_of(job, layout, name) for name in sorted(targets_in(self.names)))
            # What the command does about the settings that it is not given is its own affair.
            is_unsaid = "offload" in self.choices and "zero" not in self.choices
            sharded = replace(layout, zero=3) if is_unsaid else layout
            if reason := _refusal(job, sharded) or next(filter(None, refusals), None):
                reasons.append(reason)
            else:
                found.append(settings)
        if not found:
            raise InvalidInput(f"No layout is valid on {self.job.cluster.gpus} GPUs: {reasons[0]}.")
        return found

    def needs_more_memory(self, a: Settings, b: Settings) -> bool:
        whole = (self.run_of(each)[1].settings() | {"accumulation": 1} for each in (a, b))
        others = a.keys() - {*self.choices, "dataloader_workers", "threads"}
        return all(a[key] == b[key] for key in others) and needs_more_memory(*whole)

    def sampler(self, candidates: Sequence[Settings]) -> Sampler:
        """Nothing predicts what a placeholder does, so they are walked one at a time."""
        others = {key: [each[key] for each in candidates] for key in candidates[0]}
        order = {k: [*dict.fromkeys(v)] for k, v in others.items() if k not in self.choices}
        return CoordinateSampler(
            candidates,
            self.choices | order,
            self.needs_more_memory,
            batch="micro_batch",
            save_memory=_SAVE_MEMORY,
        )


def vary_layout(names: Collection[str]) -> bool:
    """Others, such as {gpus} or {folder}, leave a command the job as it stands."""
    return bool(declared(Layout).keys() & names or targets_in(names))


def with_knobs(command: Sequence[str], knobs: Values) -> list[str]:
    """Fills in the placeholders of these, and leaves the others."""

    def filled(match: re.Match[str]) -> str:
        if match[1] not in knobs:
            return match[0]
        return re.sub(r"\{([\w-]+)\}", r"{{\1}}", as_text(knobs[match[1]]))  # it stays literal

    return [re.sub(r"(?<![${])\{([\w-]+)\}", filled, word) for word in command]


def _cluster(values: Values, names: Collection[str], detect: bool) -> Cluster:
    """A job that runs as it stands finds its own GPUs, even those that we do not know."""
    is_free = detect and not (vary_layout(names) and "gpus" in values)
    if not is_free or values.keys() & {"gpu", "instance", "device"}:
        return resolve_cluster(values, detect=detect)
    if not has_gpus():
        return resolve_cluster({**values, "device": "cpu"})
    try:
        return resolve_cluster(values)
    except InvalidInput:
        return resolve_cluster({"gpus": 1, **values}, detect=False)


def read_placeholders(values: Values, command: Sequence[str], detect: bool) -> Placeholders:
    placeholders = names_in(command)
    exported = [targets()[name] for name in targets_in(placeholders)]
    needs_model = sorted({*placeholders} & {*MODEL_KEYS, "stage_layers", "lora_targets"})
    needs_model += [
        t.flags_placeholder or t.file_placeholder or "" for t in exported if not t.carries
    ]
    if needs_model:
        raise InvalidInput(
            f"{{{needs_model[0]}}} needs a model. Name it, as in --model llama-3-8b."
        )
    if "seq_len" in placeholders and "seq_len" not in values:
        raise InvalidInput("The command takes {seq_len}. Give it, as in --seq-len 2048.")
    for key in ("gpu", "gpus", "global_batch", "seq_len"):
        if len(several(values.get(key, ()))) > 1:
            raise InvalidInput(f"Comparing several values of {key} needs a model. Give just one.")
    carried = {*placeholders, *(key for target in exported for key in target.carries or ())}
    carried |= {"micro_batch"} if "accumulation" in carried else set()
    carried |= {"framework"} if exported else set()
    fixed_batch = bool(exported or {"accumulation", "global_batch"} & {*carried, *values})
    if not vary_layout(placeholders):  # the observer sets the rest, so they may be lists
        values = {k: v for k, v in values.items() if k not in (*declared(Layout), *JOB_SWITCHES)}
    own, notes = stated(Job, values), list[str]()
    cluster = evenly_filled(_cluster(values, placeholders, detect), notes)
    told = {*own, *placeholders, *(["precision"] if exported else ())}
    told |= {"global_batch"} if fixed_batch else set()
    usual = {"global_batch": usual_batch(cluster), "precision": usual_precision(cluster)}
    for key in sorted(usual.keys() & (told - own.keys())):
        words = key.split("_")
        notes.append(f"{' '.join(words).capitalize()} {usual[key]} (--{'-'.join(words)}).")
    if not fixed_batch and "micro_batch" in carried:
        notes.append(
            "A step is one micro-batch of each replica, so the global batch varies with it. To "
            "hold that, give --global-batch and pass {accumulation}."
        )
    own = {"seq_len": LONGEST_DEFAULT_SEQ_LEN, **usual, **own}
    job = Job(model=UNKNOWN_MODEL, cluster=cluster, notes=tuple(notes), **own)
    keys = tuple(key for key in declared(Layout) if key in carried or key in values)
    return Placeholders(
        names=placeholders,
        job=job,
        stated={key: job.config[key] for key in declared(Job) if key in told},
        keys=keys,
        choices=_choices(job, keys, fixed_batch, values, placeholders),
        fixed_batch=fixed_batch,
        baseline=stated(Layout, values["baseline"]) if "baseline" in values else None,
    )


def _choices(
    job: Job, keys: Sequence[str], fixed_batch: bool, values: Values, placeholders: Collection[str]
) -> dict[str, list[Any]]:
    exported = targets_in(placeholders)
    gpus, cores = job.cluster.gpus, cores_per_rank(job)
    sizes = range(1, min(job.global_batch, 2**16) + 1)
    usual: dict[str, list[Any]] = _CHOICES | {
        **{key: [n for n in range(1, gpus + 1) if gpus % n == 0] for key in _DEGREES},
        "micro_batch": [size for size in sizes if job.global_batch % size == 0]
        if fixed_batch
        else [2**n for n in range(_LARGEST_MICRO_BATCH.bit_length())],
        "threads": sorted({cores, *(2**n for n in range(cores.bit_length()))}),
        "framework": frameworks_under(exported[-1]) if exported else [],
    }
    if job.on_cpu:
        usual["offload"] = ["none"]
    if exported:  # which choose these for a model that they know
        usual |= {key: usual[key][:1] for key in ("compile", "cp") if key not in placeholders}
    found = {}
    for key in keys:
        if key in values:
            found[key] = pinned(declared(Layout)[key], values[key])
        elif usual.get(key):
            found[key] = usual[key]
        elif key in placeholders and key not in ("dp", "accumulation"):
            raise InvalidInput(
                f"The command takes {{{key}}}. List its values with --{key.replace('_', '-')}."
            )
    if prod(map(len, found.values())) > MAX_LAYOUTS:
        raise InvalidInput(f"The placeholders give over {MAX_LAYOUTS:,} layouts. Pin some of them.")
    return found


def _refusal(job: Job, layout: Layout) -> str | None:
    """Any ep that divides the ranks will do, since the number of experts is unknown."""
    if (ranks := layout.shards * layout.tp) % layout.ep:
        return f"ep {layout.ep} does not divide the {ranks} GPUs of a stage"
    return refusal(job, replace(layout, ep=1))


def _combinations(chosen: Mapping[str, list[Any]]) -> Iterator[Settings]:
    for values in product(*chosen.values()):
        yield {k: list(v) if type(v) is tuple else v for k, v in zip(chosen, values, strict=True)}
