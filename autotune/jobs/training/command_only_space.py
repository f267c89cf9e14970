"""The layouts that a command's placeholders can carry, for a model that we know nothing of."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.targets import frameworks_under, refusal_of, targets, targets_in
from autotune.jobs.planning.request import pinned
from autotune.jobs.training.job import JOB_KEYS, resolve_job
from autotune.jobs.training.layout import cores_per_rank, layout_from
from autotune.jobs.training.rules import refusal
from autotune.specs.hardware.resolve import CLUSTER_KEYS, resolve_cluster
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.inputs.values import several
from autotune.specs.models.resolve import MODEL_KEYS
from autotune.specs.settings.training import Job, Layout
from autotune.tuning.problem import Settings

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


@dataclass(frozen=True)
class Space:
    """Jobs and exports need some model, so `job` has a stand-in, of which nothing is ever shown."""

    job: Job
    stated: dict[str, Any]  # the settings of the job that the user gave or the command takes
    keys: tuple[str, ...]  # the layout's settings that reach the command, or are pinned
    fixed_batch: bool  # otherwise a step is one micro-batch of each replica
    notes: tuple[str, ...] = ()

    def run_of(self, settings: Mapping[str, Any]) -> tuple[Job, Layout]:
        own, job = stated(Layout, settings), self.job
        if not self.fixed_batch:
            dp = job.cluster.gpus // prod(own.get(key, 1) for key in ("tp", "pp", "cp"))
            job = replace(job, global_batch=max(1, dp) * own.get("micro_batch", 1))
        return job, layout_from({"framework": "other"} | own, job)


def read_space(values: Mapping[str, Any], placeholders: Collection[str], detect: bool) -> Space:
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
    own = {key: values[key] for key in JOB_KEYS if key in values}
    job = resolve_job(own | _stand_in(resolve_cluster(own, detect=detect).device, carried), detect)
    told = {*own, *placeholders, *(["precision"] if exported else ())} - {*CLUSTER_KEYS}
    told |= {"global_batch"} if fixed_batch else set()
    flags = tuple(f"(--{key.replace('_', '-')})." for key in told)
    notes = [note for note in job.notes if note.endswith(flags)]
    if not fixed_batch and "micro_batch" in carried:
        notes.append(
            "A step is one micro-batch of each replica, so the global batch varies with it. To "
            "hold that, give --global-batch and pass {accumulation}."
        )
    elif not fixed_batch:
        notes.append("A step counts as one sample for each replica (--global-batch).")
    return Space(
        job=job,
        stated={key: job.config[key] for key in declared(Job) if key in told},
        keys=tuple(key for key in declared(Layout) if key in carried or key in values),
        fixed_batch=fixed_batch,
        notes=tuple(notes),
    )


def _stand_in(device: str, carried: Collection[str]) -> dict[str, Any]:
    """Returns a shape that every degree splits. It is small on CPU, since buckets grow with it."""
    shape = {"layers": 96, "heads": 96, "hidden": 96 * (2 if device == "cpu" else 32), "vocab": 768}
    return shape | ({"experts": 768} if "ep" in carried else {})


def choices(
    space: Space, values: Mapping[str, Any], placeholders: Collection[str]
) -> dict[str, list[Any]]:
    """Returns the values of each setting that is chosen. dp and accumulation follow from them."""
    job, exported = space.job, targets_in(placeholders)
    gpus, cores = job.cluster.gpus, cores_per_rank(job)
    sizes = range(1, min(job.global_batch, 2**16) + 1)
    usual: dict[str, list[Any]] = _CHOICES | {
        **{key: [n for n in range(1, gpus + 1) if gpus % n == 0] for key in _DEGREES},
        "micro_batch": [size for size in sizes if job.global_batch % size == 0]
        if space.fixed_batch
        else [2**n for n in range(_LARGEST_MICRO_BATCH.bit_length())],
        "threads": sorted({cores, *(2**n for n in range(cores.bit_length()))}),
        "framework": frameworks_under(exported[-1]) if exported else [],
    }
    if job.on_cpu:
        usual["offload"] = ["none"]
    if exported:  # which choose these for a model that they know
        usual |= {key: usual[key][:1] for key in ("compile", "cp") if key not in placeholders}
    found = {}
    for key in space.keys:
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


def layouts(
    space: Space, chosen: Mapping[str, list[Any]], placeholders: Collection[str]
) -> list[Settings]:
    found, reasons = [], []
    for settings in _combinations(chosen):
        try:
            job, layout = space.run_of(settings)
        except InvalidInput as error:
            reasons.append(str(error).rstrip("."))
            continue
        refusals = (refusal_of(job, layout, name) for name in targets_in(placeholders))
        # What the command does about the settings that it is not given is its own affair.
        sharded = (
            replace(layout, zero=3) if "offload" in chosen and "zero" not in chosen else layout
        )
        if reason := refusal(job, sharded) or next(filter(None, refusals), None):
            reasons.append(reason)
        else:
            found.append(settings)
    if not found:
        raise InvalidInput(f"No layout is valid on {space.job.cluster.gpus} GPUs: {reasons[0]}.")
    return found


def _combinations(chosen: Mapping[str, list[Any]]) -> Iterator[Settings]:
    for values in product(*chosen.values()):
        yield {k: list(v) if type(v) is tuple else v for k, v in zip(chosen, values, strict=True)}
