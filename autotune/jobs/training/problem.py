"""Training as a problem for the search loop: its candidates, and its metric of samples a second."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.costs.constants import Constants
from autotune.jobs.planning.plan import best_of_each
from autotune.jobs.training.layout import strategy_of
from autotune.jobs.training.learning import alternatives, assume
from autotune.jobs.training.option import Option
from autotune.jobs.training.plan import SURELY_TOO_BIG, Plan
from autotune.jobs.training.predict import predict
from autotune.specs.hardware.resolve import CLUSTER_KEYS
from autotune.specs.inputs.settings import declared
from autotune.specs.settings.training import LIST_SETTINGS, Job, Layout
from autotune.tuning.problem import (
    WHAT_IF_FACTORS,
    Alternative,
    Candidate,
    Problem,
)

_MOST_PREDICTED_AGAIN = 60

METRIC = "samples_per_second"
_BEST_STORED = 200
_OOM_STORED = 40
_BEST_MEASURABLE = 1000
_STORED_FIGURES = ("step_seconds", "tokens_per_second", "tflops_per_gpu", "mfu", "peak_memory_gib")
# These are trial parameters only where a study has them in use.
_RARE_SETTINGS = {"tp_mode": "1d", "tp_depth": 1, "virtual_stages": 1, "cp": 1, "ep": 1}


def on_other_software(
    options: Sequence[Option], constants: Constants
) -> dict[Option, dict[tuple[str, str], Alternative]]:
    """Returns what each would do on the other software that `calibrate` can infer of a site.

    Among many layouts only some are predicted again, which are as unlike as can be. Each of the
    rest gains or loses as much as the one whose time and memory divide most like its.
    """
    frameworks = np.array([option.layout.framework for option in options])
    models = _nearest_models(
        np.column_stack([_shares(options), np.equal.outer(frameworks, np.unique(frameworks))])
    )
    effects = {index: _effects(options[index], constants) for index in set(models)}
    return {
        option: {
            key: Alternative(
                odds=odds,
                value=option.value * speed,
                memory_share=option.prediction.memory_share * memory,
            )
            for key, (odds, speed, memory) in effects[model].items()
        }
        for option, model in zip(options, models, strict=True)
    }


def _effects(
    option: Option, constants: Constants
) -> dict[tuple[str, str], tuple[float, float, float]]:
    """Returns each alternative's odds, and its factors on speed and on memory."""
    subject = option.job, option.layout
    assumed, found = predict(*subject, constants), {}
    for setting, values in alternatives(subject).items():
        for value, odds in values.items():
            other = predict(*assume(subject, {setting: value}), constants)
            found[f"{setting} of {option.layout.framework}", str(value)] = (
                odds,
                assumed.step_seconds / other.step_seconds,
                other.memory_share / assumed.memory_share,
            )
    return found


def _shares(options: Sequence[Option]) -> NDArray[np.float64]:
    """Returns how each option's time divides, and beside it how its memory does."""
    blocks = []
    for parts in ([o.prediction.time for o in options], [o.prediction.memory for o in options]):
        names = dict.fromkeys(name for each in parts for name in each)
        sizes = np.array([[each.get(name, 0.0) for name in names] for each in parts])
        blocks.append(sizes / sizes.sum(axis=1, keepdims=True))
    return np.hstack(blocks)


def _nearest_models(points: NDArray[np.float64]) -> list[int]:
    """Chooses models, each the point farthest from those before, and returns every point's."""
    nearest, distances = np.zeros(len(points), dtype=int), np.full(len(points), np.inf)
    for _ in range(min(len(points), _MOST_PREDICTED_AGAIN)):
        model = distances.argmax()
        to_model = np.abs(points - points[model]).sum(axis=1)
        nearest[to_model < distances] = model
        distances = np.minimum(distances, to_model)
    return list(map(int, nearest))


@dataclass(frozen=True)
class Identity:
    name: str  # the stem of an unnamed study's name
    settings: dict[str, Any]  # of the job and its cluster. A study resumes only with equal ones
    files: Mapping[str, str] = field(default_factory=dict)  # the digests of the user's code


def problem_for(plan: Plan, options: Sequence[Option], identity: Identity) -> Problem:
    settings = [plan.settings(option) for option in options]
    stored = {key for option in options for key in plan.trial_settings(option)} - LIST_SETTINGS
    # Threads follow from offload, and would only cloud a study's plots unless they matter in it.
    if "threads" not in plan.request.pins and settings[0].get("offload") == "none":
        stored -= {"threads"} if plan.has_predictions else set()
    dimensions = {
        key: list(dict.fromkeys(each[key] for each in settings))
        for key in settings[0]
        if key in stored
    }
    asked, files = identity.settings, plan.request.baseline_files
    return Problem(
        kind="search",
        name=identity.name,
        job={key: value for key, value in asked.items() if key not in CLUSTER_KEYS},
        hardware={key: asked[key] for key in CLUSTER_KEYS if key in asked},
        files=identity.files,
        derived=[f"pins.{key}" for key in declared(Layout) if files and key not in files["asked"]],
        metric=METRIC,
        direction="maximize",
        dimensions={k: v for k, v in dimensions.items() if v != [_RARE_SETTINGS.get(k)]},
    )


def candidate(plan: Plan, option: Option) -> Candidate:
    prediction, figures = option.prediction, option.figures()
    return Candidate(
        settings=plan.trial_settings(option),
        value=option.value,
        memory_share=prediction.memory_share,
        time_shares={part: s / prediction.step_seconds for part, s in prediction.time.items()},
        figures={k: float(f"{figures[k]:.5g}") for k in _STORED_FIGURES if k in figures},
        reason="" if prediction.fits else f"predicted OOM: it {prediction.reason}",
    )


def guiding_candidates(
    plan: Plan, options: Sequence[Option], software_known: bool = False
) -> list[Candidate]:
    """With what each would do on slower or faster links than stated, and on other software.

    The software is known where our own workload runs the trials.
    """
    cluster = plan.request.job.cluster
    ends = {"links": cluster.ranks_per_node, "network": cluster.nodes}
    rates = [rate for rate, count in ends.items() if count > 1]
    misstated = cache(_with_rate_times)

    def what_if(option: Option, rate: str, factor: float) -> float:
        job = misstated(option.job, rate, factor)
        return job.global_batch / predict(job, option.layout, plan.request.constants).step_seconds

    others = {} if software_known else on_other_software(options, plan.request.constants)
    return [
        replace(
            candidate(plan, option),
            what_ifs={rate: [what_if(option, rate, f) for f in WHAT_IF_FACTORS] for rate in rates},
            alternatives=others.get(option, {}),
        )
        for option in options
    ]


def _with_rate_times(job: Job, rate: str, factor: float) -> Job:
    cluster = job.cluster
    if rate == "network":
        return replace(
            job, cluster=replace(cluster, inter_node_gbps=cluster.inter_node_gbps * factor)
        )
    gpu = replace(cluster.gpu, link_gb_per_second=cluster.gpu.link_gb_per_second * factor)
    return replace(job, cluster=replace(cluster, gpu=gpu))


def stored_candidates(plan: Plan, options: Sequence[Option]) -> list[Candidate]:
    winner = plan.winner()
    return [replace(candidate(plan, o), objection=plan.objection(o, winner)) for o in options]


def worth_storing(plan: Plan, also: Iterable[Option] = ()) -> list[Option]:
    """The best, the best of each strategy, and a spread of those that do not fit."""
    fitting = [option for option in plan.options if option.prediction.fits]
    too_big = plan.options[len(fitting) :]
    sample = too_big[:: -(-len(too_big) // _OOM_STORED) or 1]
    winners = islice((option for option in fitting if option.can_win), _BEST_STORED // 2)
    chosen = {*winners, *fitting[:_BEST_STORED], *best_of_each(plan.options, _kind), *sample, *also}
    baseline = [plan.baseline] if plan.baseline else []
    return list(dict.fromkeys([*(o for o in plan.options if o in chosen), *baseline]))


def worth_measuring(
    plan: Plan, options: Iterable[Option], can_run: Callable[[Option], bool]
) -> list[Option]:
    """The best predicted, with the best and the leanest of each kind in case those are wrong."""
    possible = [
        option
        for option in options
        if not option.refusal
        and (plan.request.listed or option.prediction.memory_share < SURELY_TOO_BIG)
    ]
    leanest = sorted(possible, key=lambda option: option.prediction.memory_share)
    chosen = {*best_of_each(possible, _kind), *best_of_each(leanest, _kind)}
    fastest = sorted(possible, key=lambda option: -option.value)
    chosen |= {*possible[:_BEST_MEASURABLE], *fastest[: _BEST_MEASURABLE // 4]}
    return [option for option in possible if option in chosen and can_run(option)]


def _kind(option: Option) -> tuple[Any, ...]:
    layout = option.layout
    return (option.job.global_batch, layout.framework, strategy_of(layout), layout.recompute)
