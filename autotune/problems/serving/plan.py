"""What an inference search was asked, and the prediction of every layout that may answer it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.errors import InvalidInput
from autotune.hardware.constants import Constants
from autotune.hardware.profile import profile_config
from autotune.inputs.columns import IGNORED_KEYS
from autotune.inputs.files import AnyPath
from autotune.inputs.values import given, reject_unknown
from autotune.problems.identity import file_contents
from autotune.serving.constants import SECTION, load_constants
from autotune.serving.estimate import ROW_KEYS
from autotune.serving.job import Job, job_config, resolve_job
from autotune.serving.layout import Layout, describe, layout_from, replicas_on
from autotune.serving.load import fewest_gpus
from autotune.serving.planning import Option, Planner, ranked
from autotune.serving.rates import rates_for
from autotune.serving.space import MOST_COMBINATIONS, Space, load_space, splits
from autotune.tuning.problem import Candidate, Problem

PLAN_KEYS = (*ROW_KEYS, "space", "layouts", "profile")
METRIC = "output_tokens_per_second"
_REASONS_TOLD = 3
_MOST_MEASURABLE = 1000
_NEAR_MISSES = 6
_NEARLY_FITS = 1.3


@dataclass(frozen=True, kw_only=True)
class Plan:
    planner: Planner
    constants: Constants
    profile: AnyPath | None
    space: Space
    listed: bool  # the options came from `layouts=`
    options: Sequence[Option]  # best first
    invalid: Counter[str]

    @property
    def job(self) -> Job:
        return self.planner.job

    def option(self, settings: Mapping[str, Any]) -> Option:
        return self.planner.option(Layout(**settings))

    def config(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return job_config(self.job) | dict(settings) | profile_config(self.profile)

    def group(self, settings: Mapping[str, Any]) -> int | None:
        """The concurrency, where the user has set it. Each of several gets its own answer."""
        return settings["concurrency"] if "concurrency" in self.space else None

    def problem(self, **how_measured: Any) -> Problem:
        job, layouts = self.job, [option.layout.settings() for option in self.options]
        asked = {
            "space": self.space,
            "layouts": sorted(list(each.values()) for each in layouts) if self.listed else None,
            **file_contents(job.model, job.cluster, self.profile, SECTION),
        }
        return Problem(
            kind="inference",
            name=job.model.short_name,
            job=job_config(job) | asked | how_measured,
            metric=METRIC,
            direction="maximize",
            dimensions={key: sorted({each[key] for each in layouts}) for key in layouts[0]},
        )

    def shortlist(self, can_measure: Callable[[Option], bool]) -> list[Option]:
        """Those that a trial may run. A near miss of memory or of a limit gets its chance too."""
        able = [option for option in self.options if can_measure(option)]
        if not able:
            raise InvalidInput(
                "No layout can be measured in this way. A command needs {tp} and {pp}, or those "
                "pinned, and an engine's benchmark needs a replica that fits in one node."
            )
        if self.listed and min(o.prediction.memory_share for o in able) < _NEARLY_FITS:
            return able
        within = [option for option in able if not option.fault][:_MOST_MEASURABLE]
        too_slow = [option for option in able if option.fault and option.prediction.fits]
        too_big = [o for o in able if 1 < o.prediction.memory_share < _NEARLY_FITS]
        return (within or too_slow[:_NEAR_MISSES]) + too_big[:_NEAR_MISSES]

    def why_no_answer(self) -> str:
        nearest, job = self.options[0], self.job
        layout = describe(nearest.layout.settings())
        if nearest.prediction.fits:
            headline = f"No layout keeps the latency limits. With {layout}, the nearest, "
            remedy = "Raise the limit, lower the concurrency, or quantise the weights."
        else:
            headline = f"No layout fits. With {layout}, the nearest, "
            remedy = "Add GPUs, shorten the requests, or quantise the weights (--precision)."
        concurrency = self.group(nearest.layout.settings())
        enough = None if job.on_cpu else fewest_gpus(self.planner, self.space, concurrency, 1e-9)
        if enough and enough[0] > job.cluster.gpus:
            gpus, option = enough
            remedy = f"It would take {gpus} GPUs, as {describe(option.layout.settings())}. {remedy}"
        return f"{headline}{nearest.fault}. {remedy}"


def make_plan(values: Mapping[str, Any], detect: bool = True) -> Plan:
    values = given(values)
    job = resolve_job(values, detect)
    constants = load_constants(values.get("profile"))
    planner = Planner(job, rates_for(job, constants))
    space = load_space(values.get("space"), values)
    if "layouts" in values:
        options = [planner.option(each) for each in _listed(values["layouts"], job, space)]
        invalid = Counter[str]()
    else:
        options, invalid = planner.options(space)
    if not options:
        raise InvalidInput(_no_valid_layout(job, space, invalid))
    return Plan(
        planner=planner,
        constants=constants,
        profile=values.get("profile"),
        space=space,
        listed="layouts" in values,
        options=ranked(options),
        invalid=invalid,
    )


def candidate(option: Option, *, eligible: bool = True) -> Candidate:
    figures = option.figures()
    return Candidate(
        settings=option.layout.settings(),
        value=option.throughput,
        memory_share=option.prediction.memory_share,
        time_shares={name: s / figures["request_seconds"] for name, s in figures["time"].items()},
        figures=figures,
        reason=option.fault,
        eligible=eligible,
    )


def _listed(entries: Any, job: Job, space: Space) -> list[Layout]:
    """A pin fills in what an entry leaves out, and drops an entry that contradicts it."""
    if isinstance(entries, str | Mapping) or not isinstance(entries, Iterable):
        raise InvalidInput('layouts must be a list, as in [{"tp": 2, "max_batch": 16}].')
    single = {key: values[0] for key, values in space.items() if len(values) == 1}
    found: dict[Layout, None] = {}
    for index, entry in enumerate(entries):
        if index == 4 * MOST_COMBINATIONS:
            raise InvalidInput(f"layouts may list at most {index:,}.")
        try:
            if not isinstance(entry, Mapping):
                raise InvalidInput(f"it must be a dict of settings, not {entry!r:.60}.")
            reject_unknown(entry, (*ROW_KEYS, *IGNORED_KEYS, "profile"))
            layout = layout_from(single | given(entry), job)
        except InvalidInput as error:
            raise InvalidInput(f"layouts[{index}]: {error}") from None
        if all(getattr(layout, key) in values for key, values in space.items()):
            found[layout] = None
    if not found:
        raise InvalidInput("layouts holds no layout" + (" that the pins allow." if space else "."))
    return list(found)


def _no_valid_layout(job: Job, space: Space, invalid: Counter[str]) -> str:
    reasons = "; ".join(reason for reason, _ in invalid.most_common(_REASONS_TOLD))
    cluster = job.cluster
    valid = [s for s in splits(job, {}, cluster.gpus)[0] if replicas_on(cluster, s[0] * s[1])]
    tp, pp = (space.get(key, [1])[0] for key in ("tp", "pp"))
    near_tp, near_pp = min(valid, key=lambda s: (abs(s[0] - tp) + abs(s[1] - pp), -s[0] * s[1]))
    advice = f"The nearest valid split is tp {near_tp} with pp {near_pp}."
    if (near_tp, near_pp) == (tp, pp):
        advice = f"There is room for {replicas_on(cluster, tp * pp)} such replicas."
    return f"No layout is valid: {reasons}. {advice}"
