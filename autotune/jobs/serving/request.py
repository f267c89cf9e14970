"""Read what an inference search was asked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.engine_registry import TOOLS
from autotune.frameworks.engines.line import key_named
from autotune.frameworks.engines.profile import engine
from autotune.jobs.planning import request as any_job
from autotune.jobs.serving.constants import CONSTANTS
from autotune.jobs.serving.job import JOB_KEYS, resolve_job
from autotune.jobs.serving.layout import layout_from, within_model
from autotune.jobs.serving.local.job import default_space
from autotune.jobs.serving.space import load_space
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.inputs.values import integer
from autotune.specs.settings.job import Knobs, Profile, Scope
from autotune.specs.settings.serving import Job, Layout

_MOST_KNOB_COMBINATIONS = 256
_READER = any_job.Reader(job_keys=JOB_KEYS, layout=Layout, layout_from=layout_from)
_FOLLOW_FROM_GPUS = ("replicas", "concurrency")


@dataclass(frozen=True, kw_only=True)
class Request(any_job.Request[Job, Layout]):
    knobs: Mapping[str, Sequence[Any]]  # the values of those flags that no setting stands for
    baseline_asks_full_length: bool  # so it starts only if its cache holds the model's own length


def read_request(values: Mapping[str, Any], detect: bool = True) -> Request:
    jobs, profile = (resolve_job(values, detect, True),), stated(Profile, values).get("profile")
    knobs = read_knobs(values)
    space = load_space(
        stated(Scope, values).get("space"), _pins_among(knobs, jobs[0]) | dict(values)
    )
    space = {
        key: sorted({within_model(jobs[0], key, n) for n in own}) for key, own in space.items()
    }
    listed, notes = (
        _READER.listed(values["layouts"], lambda _: jobs, space)
        if "layouts" in values
        else (None, ())
    )
    baseline, offloads = values.get("baseline"), engine(jobs[0].engine).offloads
    own = dict(baseline) if isinstance(baseline, Mapping) else {}
    asks_full_length = own.pop("asks_full_length", False)
    return Request(
        knobs=knobs,
        baseline_asks_full_length=asks_full_length and not jobs[0].max_model_len,
        values={key: values[key] for key in JOB_KEYS if key in values},
        jobs=jobs,
        pins=space,  # which holds only what the user has narrowed
        space=(default_space(jobs[0], values, space) if offloads else {}) | space,
        listed=listed,
        notes=notes,
        baseline=None if baseline is None else _baseline(own or baseline, jobs[0]),
        baseline_files=values.get("baseline_files"),
        constants=CONSTANTS.load(profile),
        profile=profile,
    )


def read_knobs(values: Mapping[str, Any]) -> dict[str, Sequence[Any]]:
    knobs = dict(sorted(stated(Knobs, values).get("set", ())))
    if own := knobs.keys() & {"host", "port"}:
        raise InvalidInput(f"A trial's server listens on loopback, so {own.pop()} cannot be set.")
    if (count := prod(map(len, knobs.values()))) > _MOST_KNOB_COMBINATIONS:
        raise InvalidInput(
            f"The values of set make {count:,} combinations, and the limit is "
            f"{_MOST_KNOB_COMBINATIONS}. List fewer."
        )
    return knobs


def _pins_among(knobs: dict[str, Sequence[Any]], job: Job) -> dict[str, Sequence[Any]]:
    """Takes out the flags that are settings of a layout, since those can be predicted.

    With experts, most flags count for one copy of attention, and so are not our settings.
    """
    pins = {}
    for name, values in list(knobs.items()) if job.engine in TOOLS else ():
        key = key_named(TOOLS[job.engine], name)
        same = key and (job.architecture.experts == 1 or key.setting not in ("tp", "max_batch"))
        if key and same and key.setting in declared(Layout) and {*map(type, values)} == {int}:
            pins[key.setting] = knobs.pop(name)
    return pins


def _baseline(value: Any, job: Job) -> dict[str, Any]:
    if isinstance(value, Mapping):
        value = for_model(value, job)
    return _READER.baseline(value, _FOLLOW_FROM_GPUS)


def for_model(settings: Mapping[str, Any], job: Job) -> dict[str, Any]:
    """Settles the flags of a `vllm serve` line whose meaning depends on the model.

    `data_parallel` is replicas of a dense model, but copies of attention where there are experts.
    `ep` may be `all`.
    """
    found, has_experts = dict(settings), job.architecture.experts > 1
    whole_experts = found.get("ep") == "all" and found.pop("ep")
    if "data_parallel" in found:
        count = integer("data_parallel", found.pop("data_parallel"))
        found["replicas"] = 1 if has_experts else count
        if has_experts:
            each_copy = {"tp": 1} | stated(Layout, found)
            found |= {
                key: each_copy[key] * count for key in ("tp", "max_batch") if key in each_copy
            }
            found["attention_dp"] = count
    if whole_experts and has_experts:
        found["ep"] = found.get("tp", 1)
    return found
