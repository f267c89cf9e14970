"""What an inference search was asked, and the splits that are worth predicting."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import gcd, prod
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.engine_registry import TOOLS
from autotune.frameworks.engines.line import key_named
from autotune.frameworks.engines.profile import engine
from autotune.jobs.planning import request as any_job
from autotune.jobs.planning.request import pinned
from autotune.jobs.serving.constants import CONSTANTS
from autotune.jobs.serving.job import JOB_KEYS, resolve_job
from autotune.jobs.serving.layout import layout_from, refusal, within_model
from autotune.jobs.serving.local.job import default_space
from autotune.jobs.serving.local.space import placements
from autotune.jobs.serving.memory import least_gib
from autotune.specs.inputs.files import AnyPath, read_settings, search_space_path
from autotune.specs.inputs.secrets import without_secrets
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.inputs.values import given, integer
from autotune.specs.settings.job import Knobs, Profile, Scope
from autotune.specs.settings.serving import Job, Layout, Sharding

Space = dict[str, list[int]]  # a key that is absent is searched freely

MOST_TP = 64
MOST_PP = 32
MOST_COMBINATIONS = 500
_PIPELINE_ROOM = 6  # times the GPUs that the weights and one request fill
_WITHIN_TP = ("ep", "attention_dp")

_MOST_KNOB_COMBINATIONS = 256
_READER = any_job.Reader(job_keys=JOB_KEYS, layout=Layout, layout_from=layout_from)
_FOLLOW_FROM_GPUS = ("replicas", "concurrency")


def load_space(path: AnyPath | None = None, pins: Mapping[str, Any] | None = None) -> Space:
    """The default space, overridden by the user's file and then by `pins`."""
    lines = _read(search_space_path("inference.yaml")) | (_read(path) if path else {})
    lines |= {
        key: _values(key, v) for key, v in given(pins or {}).items() if key in declared(Layout)
    }
    space = {key: values for key, values in lines.items() if values}
    combinations = prod(len(values) for values in space.values())
    if combinations > MOST_COMBINATIONS:
        raise InvalidInput(
            f"The listed values make {combinations:,} combinations, and the limit is "
            f"{MOST_COMBINATIONS}. List fewer, or leave a setting to the search."
        )
    return space


def shardings(job: Job, space: Space, gpus: int) -> tuple[list[Sharding], Counter[str]]:
    """Returns the valid ones, smallest first, and why others are not. Some may exceed `gpus`."""
    if engine(job.engine).offloads:
        refusals = {each: refusal(job, each) for each in placements(job, space, gpus)}
        valid = [each for each, reason in refusals.items() if not reason]
        return valid, Counter(filter(None, refusals.values()))
    model, within = job.architecture, [*space.get("ep", ()), *space.get("attention_dp", ())]
    divided = (job.shape.heads, model.experts)
    tps = space.get("tp") or [n for n in range(1, MOST_TP + 1) if any(d % n == 0 for d in divided)]
    pps = space.get("pp") or range(1, min(MOST_PP, model.layers) + 1)
    # Beyond a node, a pipeline pays only for its memory. Past that, replicas do better.
    needed = least_gib(job) / job.cluster.gpu.memory_gib
    deepest = max(job.cluster.gpus_per_node, _PIPELINE_ROOM * needed)
    valid, reasons = [], Counter[str]()
    for tp, pp in product(tps, pps):
        size = tp * pp
        asked_for = ("tp" in space or tp == 1) and ("pp" in space or pp == 1)
        asked_for &= "tp" in space or "pp" in space
        asked_for |= tp in within and pp == 1
        if not asked_for and (size > gpus or (gpus % size and size.bit_count() > 1)):
            continue
        if pp > 1 and size > deepest and not space.keys() & {"tp", "pp"}:
            continue
        if "tp" not in space and not all(_divides(space, key, tp) for key in _WITHIN_TP):
            continue
        for sharding in _within_stage(job, space, tp, pp):
            if reason := refusal(job, sharding):
                reasons[reason] += 1
            else:
                sizes: Sequence[int | None] = space.get("max_batched_tokens") or [None]
                valid += [sharding._replace(max_batched_tokens=size) for size in sizes]
    return sorted(valid, key=lambda each: (each.gpus, each.pp, each[:4])), reasons


def _divides(space: Space, key: str, tp: int) -> bool:
    return any(tp % count == 0 for count in space.get(key, [1]))


def _within_stage(job: Job, space: Space, tp: int, pp: int) -> Iterator[Sharding]:
    """Yields the ways worth trying in which the GPUs of a stage share experts and attention."""
    model, profile = job.architecture, engine(job.engine)
    eps, copies = {1}, {1}
    if model.experts > 1 and profile.ep != "none":
        # Beside whole experts on each GPU, the fewest groups that the weights allow.
        able = (n for n in range(1, tp) if tp % n == 0 and not refusal(job, Sharding(tp, pp, n)))
        eps = {1, next(able, 1), tp}
    if model.experts > 1 and profile.attention_dp != "none":
        # Beside one copy on each GPU, the fewest copies in which no GPU repeats another's cache.
        unrepeated = tp // gcd(tp, model.cache_heads) if profile.attention_dp == "any" else tp
        copies = {1, unrepeated, tp}
    for ep, each in product(
        space.get("ep", sorted(eps)), space.get("attention_dp", sorted(copies))
    ):
        # Copies of attention pay together with whole experts.
        if each == 1 or ep == max(eps) or not space.keys().isdisjoint(_WITHIN_TP):
            yield Sharding(tp, pp, ep, each)


def _read(path: AnyPath) -> Space:
    return read_settings(path, declared(Layout), _values)


def _values(key: str, value: Any) -> list[int]:
    """Empty for `any`."""
    values = pinned(declared(Layout)[key], value, ["any"])
    return [] if "any" in values else sorted(values)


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
    for name, listed in knobs.items():
        if any(without_secrets(words := [f"--{name}", str(each)]) != words for each in listed):
            raise InvalidInput(
                f"{name} is a secret, which trials would store. Put it in your line."
            )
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
