"""What a training search was asked: the job, and which layouts may answer it."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from autotune.errors import InvalidInput
from autotune.hardware.constants import Constants
from autotune.inputs.columns import IGNORED_KEYS
from autotune.inputs.files import AnyPath, read_yaml
from autotune.inputs.values import given, integer, reject_unknown, several
from autotune.problems.identity import digest, file_contents
from autotune.training.constants import SECTION, load_constants
from autotune.training.job import JOB_KEYS, Job, job_config, resolve_job
from autotune.training.layout import LAYOUT_KEYS, Layout, layout_from, setting
from autotune.training.rules import violation
from autotune.training.space import Space, load_space

REQUEST_KEYS = (*JOB_KEYS, *LAYOUT_KEYS, "space", "layouts", "profile", "baseline")
_CONFIG_KEYS = (*LAYOUT_KEYS, *JOB_KEYS, *IGNORED_KEYS, "profile")
MAX_BATCHES = 8
MAX_LISTED_LAYOUTS = 20_000


@dataclass(frozen=True, kw_only=True)
class Request:
    values: Mapping[str, Any]  # the job keys, as given
    jobs: tuple[Job, ...]  # one for each global batch
    pins: Mapping[str, list[Any]]
    space: Space
    listed: tuple[tuple[Job, Layout], ...] | None  # from `layouts=`
    baseline: Mapping[str, Any] | None  # the settings that were given for it
    constants: Constants
    profile: AnyPath | None = None
    notes: tuple[str, ...] = ()

    @property
    def job(self) -> Job:
        return self.jobs[0]

    def baseline_layout(self) -> Layout | None:
        """Without a framework it takes the first that runs it: a pinned one, or native torch."""
        if self.baseline is None:
            return None
        try:
            names = self.pins.get("framework") or ["torch", None]
            choices = [layout_from({"framework": n, **self.baseline}, self.job) for n in names]
        except InvalidInput as error:
            raise InvalidInput(f"baseline: {error}") from None
        return next((each for each in choices if not violation(self.job, each)), choices[-1])

    def identity(self) -> dict[str, Any]:
        """What must be the same for a study to resume."""
        listed = [job_config(job) | layout.settings() for job, layout in self.listed or ()]
        return job_config(self.job) | {
            "global_batch": [job.global_batch for job in self.jobs],
            "pins": {key: self.pins[key] for key in sorted(self.pins)},
            "space": None if self.space == load_space() else digest(self.space),
            "layouts": digest(sorted(map(json.dumps, listed))) if listed else None,
            "baseline": self.baseline,
            **file_contents(self.job.model, self.job.cluster, self.profile, SECTION),
        }


def read_request(values: Mapping[str, Any], detect: bool = True) -> Request:
    values = given(values)
    job_values = {key: values[key] for key in JOB_KEYS if key in values}
    pins = {key: _pinned(key, values[key]) for key in LAYOUT_KEYS if key in values}
    jobs = tuple(resolve_job(job_values | {"global_batch": b}, detect) for b in _batches(values))
    listed, notes = (
        _listed(values["layouts"], jobs, job_values, pins) if "layouts" in values else (None, [])
    )
    return Request(
        values=job_values,
        jobs=jobs,
        pins=pins,
        space=load_space(values.get("space")),
        listed=listed,
        notes=tuple(notes),
        baseline=_baseline(values["baseline"]) if "baseline" in values else None,
        constants=load_constants(values.get("profile")),
        profile=values.get("profile"),
    )


def _batches(values: Mapping[str, Any]) -> list[int | None]:
    if "global_batch" not in values:
        return [None]
    batches = {integer("global_batch", batch) for batch in several(values["global_batch"])}
    if not 1 <= len(batches) <= MAX_BATCHES:
        raise InvalidInput(f"global_batch takes 1 to {MAX_BATCHES} values, not {len(batches)}.")
    return [*sorted(batches)]


def _pinned(key: str, value: Any) -> list[Any]:
    if key == "stage_layers":  # one value, though it is a list
        return [setting(key, value)]
    if not (choices := several(value)):
        raise InvalidInput(f"{key} has no values. Give at least one, or leave it out.")
    return [setting(key, choice) for choice in choices]


def _single(pins: Mapping[str, list[Any]]) -> dict[str, Any]:
    return {key: choices[0] for key, choices in pins.items() if len(choices) == 1}


def _listed(
    entries: Any, jobs: tuple[Job, ...], job_values: dict[str, Any], pins: Mapping[str, list[Any]]
) -> tuple[tuple[tuple[Job, Layout], ...], list[str]]:
    """The layouts, and a note on those that cannot exist.

    A pin fills in what an entry leaves out, and drops an entry that contradicts it.
    """
    variants: dict[str, Job] = {}  # an entry may also change the job: its attention, say
    found, faults = {}, []
    for index, (changes, settings) in enumerate(_entries(entries)):
        for job in jobs:
            if changes:
                changed = job_values | {"global_batch": job.global_batch} | changes
                if repr(changed) not in variants:
                    variants[repr(changed)] = resolve_job(changed, job.cluster.detected)
                job = variants[repr(changed)]
            try:
                layout = layout_from(_single(pins) | settings, job)
            except InvalidInput as error:
                faults.append(f"layouts[{index}]: {error}")
                continue
            if all(getattr(layout, key) in choices for key, choices in pins.items()):
                found[json.dumps(job_config(job)), layout] = (job, layout)
    if not found:
        raise InvalidInput(faults[0] if faults else "layouts holds none that the pins allow.")
    notes = (
        [f"{len(faults)} listed layout(s) cannot exist and are left out. {faults[0]}"]
        if faults
        else []
    )
    return tuple(found.values()), notes


def _entries(entries: Any) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each entry's job keys, and its checked settings."""
    is_list = isinstance(entries, Collection) and not isinstance(entries, str | Mapping)
    if not is_list or not 1 <= len(entries) <= MAX_LISTED_LAYOUTS:
        raise InvalidInput(
            f'layouts must be a list of 1 to {MAX_LISTED_LAYOUTS:,} dicts, as in [{{"tp": 2}}].'
        )
    for index, entry in enumerate(entries):
        try:
            if not isinstance(entry, Mapping):
                raise InvalidInput(f"it must be a dict of settings, not {entry!r:.60}.")
            reject_unknown(entry, _CONFIG_KEYS)
            entry = given(entry)
            settings = {key: setting(key, entry[key]) for key in LAYOUT_KEYS if key in entry}
        except InvalidInput as error:
            raise InvalidInput(f"layouts[{index}]: {error}") from None
        yield {key: entry[key] for key in JOB_KEYS if key in entry}, settings


def _baseline(value: Any) -> dict[str, Any]:
    """From a dict, from text such as "tp=2,pp=2", or from a YAML or JSON file."""
    if isinstance(value, str) and "=" in value and not os.path.exists(value):
        words = value.replace(",", " ").split()
        value = {key.replace("-", "_"): text for key, _, text in (w.partition("=") for w in words)}
    elif isinstance(value, str | os.PathLike):
        value = read_yaml(value)
    try:
        if not isinstance(value, Mapping):
            raise InvalidInput("it must be settings, as in tp=2,micro_batch=1, or a file of them.")
        reject_unknown(value, _CONFIG_KEYS)
        # A whole config may be for another number of GPUs, from which these follow.
        derived = ("dp", "accumulation", "threads") if "gpus" in value else ()
        kept = (key for key in LAYOUT_KEYS if key in given(value) and key not in derived)
        return {key: setting(key, value[key]) for key in kept}
    except InvalidInput as error:
        raise InvalidInput(f"baseline: {error}") from None
