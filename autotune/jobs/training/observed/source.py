"""The source for the user's own command. Its first trial tells what the job is."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import PurePath
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.export import Export
from autotune.jobs.planning.ranking import Entry, Ranking, by_measurement
from autotune.jobs.planning.request import Request, pinned
from autotune.jobs.training import answer
from autotune.jobs.training.constants import CONSTANTS
from autotune.jobs.training.job import JOB_KEYS
from autotune.jobs.training.method import Method, UserCommand, read_method
from autotune.jobs.training.observation import ObservedJob
from autotune.jobs.training.observed import export, space
from autotune.jobs.training.observed.evidence import assumptions, figures_of, observed_evidence
from autotune.jobs.training.observed.placeholders import (
    JOB_SWITCHES,
    NEED_A_MODEL,
    read_placeholders,
)
from autotune.jobs.training.observed.predict import Forecast, described_job, job_values
from autotune.jobs.training.observed.trials import ObservedCommand
from autotune.jobs.training.option import Option, bare_prediction
from autotune.jobs.training.plan import Plan
from autotune.jobs.training.problem import METRIC, Identity, problem_for
from autotune.jobs.training.search import Query, Source, TrainingSearch, Values
from autotune.specs.hardware.resolve import CLUSTER_KEYS
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.inputs.values import given
from autotune.specs.models.resolve import MODEL_KEYS
from autotune.specs.settings.budget import Budget
from autotune.specs.settings.job import Knobs, Profile
from autotune.specs.settings.training import LIST_SETTINGS, Job, Layout, Loading
from autotune.trials.outcome import Status
from autotune.tuning.problem import (
    Candidate,
    Problem,
    Proposal,
    Run,
    Runner,
    Settings,
    settings_key,
)
from autotune.tuning.running import Config, Predictions, RunOptions, run_first
from autotune.tuning.sampler import Sampler
from autotune.tuning.samplers.confirming import ConfirmingSampler, confirmation
from autotune.tuning.storage.studies import Record

DEFAULT_TRIALS = 10  # the baseline, five others, and two fresh runs each of it and of the best
_DEFAULT_TRIALS_OF_PLACEHOLDERS = 12
_TRAINER_SWITCHES = {key: key for key in JOB_SWITCHES} | {"compile": "torch_compile"}
_WORKERS_OF_A_PLACEHOLDER = (0, 1, 2, 4, 8)
_OUR_KEYS = {*JOB_KEYS, *declared(Layout, Loading), "evidence"} - {*JOB_SWITCHES}
_MOST_STORED = 200


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class _Option(Option):
    candidate: Candidate
    known: Mapping[str, Any]  # of the job, for its config. It holds nothing that was only guessed

    @property
    def value(self) -> float:
        return self.candidate.value

    def figures(self) -> dict[str, Any]:
        return {METRIC: self.value, "step_seconds": self.job.global_batch / self.value}

    def config(self) -> dict[str, Any]:
        return {**self.known, **self.candidate.settings}


@dataclass(frozen=True, kw_only=True)
class ObservedPlan(Plan):
    has_predictions = False  # to show: they only choose the trials
    options: Sequence[_Option]
    trials: ObservedCommand
    listed: Mapping[str, Sequence[Any]]  # the values that the user asked for

    def settings(self, option: Option) -> Settings:
        assert isinstance(option, _Option)
        return option.candidate.settings

    def trial_settings(self, option: Option) -> Settings:
        return self.settings(option)

    def find(self, settings: Mapping[str, Any]) -> Option | None:
        return self._by_settings.get(settings_key(settings))

    @cached_property
    def _by_settings(self) -> dict[str, _Option]:
        return {settings_key(self.settings(option)): option for option in self.options}


@dataclass(frozen=True)
class _Search(TrainingSearch):
    """Adds the proof: rejected settings rule out their like, and the best must win again."""

    plan: ObservedPlan

    def why_untried(self, option: Option) -> None:
        return None

    def own_sampler(self) -> Sampler | None:
        plan, carried = self.plan, self.plan.trials.carried
        return carried.sampler([*map(plan.settings, plan.options)]) if carried.vary_layout else None

    def sampler(self, measurable: Sequence[Option]) -> Sampler:
        plan, usual = self.plan, super().sampler
        if plan.baseline is None:
            return usual(measurable)
        baseline = plan.settings(plan.baseline)
        return ConfirmingSampler(
            lambda allowed: usual([plan.option(each) for each in allowed]),
            baseline,
            [plan.settings(option) for option in plan.options],
            {"threads": space.threads_to_try(plan.trials.job), **plan.listed},
            partial(space.shares_the_fault, baseline),
        )

    def measured_answer(self, runs: Sequence[Run]) -> Config:
        plan = self.plan
        ranking = by_measurement(plan, runs, METRIC, figures_of)
        found = confirmation(runs, plan.settings(plan.baseline)) if plan.baseline else None
        entries = {entry.option: entry for entry in ranking.entries}
        for standing in (found.baseline, found.challenger) if found else ():
            option = plan.option(standing.settings)
            entries[option] = Entry(option, figures_of(option, standing), standing.value)
        winner = plan.option(found.challenger.settings) if found and found.is_shown else None
        if winner := winner or (plan.baseline if plan.baseline in entries else None):
            ranked = sorted(entries.values(), key=lambda e: (e.option is not winner, -e.value))
            level = [ranking.winner.option, *ranking.tied]
            is_level = winner in level and (winner is not plan.baseline or found is None)
            tied = [o for o in level if is_level and o not in (winner, plan.baseline)]
            ranking = replace(ranking, entries=ranked, tied=tied)
        config = answer.measured(
            ranking, self.method, source=SOURCE.name, **SOURCE.evidence(ranking)
        )
        evidence = config["evidence"]
        own = observed_evidence(
            plan.trials, plan.settings(ranking.winner.option), evidence["figures"], found, runs
        )
        evidence["warnings"] += own.pop("warnings")
        return config | {"evidence": evidence | own}


class Observed(Source):
    name = "observed"

    def search(self, query: Query) -> Config:
        trials = _trials_of(query.values, query.method, query.options)
        placeholders = trials.carried
        asked = [key for key in NEED_A_MODEL if query.values.get(key)]
        if query.options.trials == 0 or asked:
            what = f"--{asked[0].replace('_', '-')}" if asked else "A prediction"
            raise InvalidInput(f"{what} needs a model. Name it, as in --model llama-3-8b.")
        options = query.options.with_defaults(
            trials=_DEFAULT_TRIALS_OF_PLACEHOLDERS if placeholders.vary_layout else DEFAULT_TRIALS
        )
        first, options = run_first(
            _first_problem(trials, options),
            trials.runner(None, options),
            options,
            Proposal(
                settings=trials.opening, purpose="baseline" if placeholders.has_baseline else ""
            ),
            lambda run: placeholders.vary_layout or _tells_the_job(run),
        )
        trials = replace(trials, first=first)
        if query.budget != Budget() and "tokens_per_second" not in trials.reference:
            raise InvalidInput(
                "Days and costs are counted in tokens, and none were seen in this job."
            )
        plan = self.plan(replace(query, method=trials))
        search = _Search(plan, options, trials, self, budget=query.budget)
        return search.run(asked=True, measure_if_able=True)

    def plan(self, query: Query) -> ObservedPlan:
        trials = query.method
        assert isinstance(trials, ObservedCommand)
        first, job, placeholders = trials.first, trials.job, trials.carried
        assert first is not None and first.outcome is not None
        trials.check_knobs()
        listed = _listed(query.values, trials)
        own = {k: v for k, v in first.settings.items() if k not in placeholders.choices}
        waited = trials.reference.get("data_wait_share", 0.0) if first.outcome.value else None
        others = space.candidates(job, own, waited, listed)
        every = [first.settings, *(a | b for b in others for a in placeholders.layouts)]
        described, known = _what_is_known(query, trials)
        profile = stated(Profile, query.values).get("profile")
        forecast = Forecast(
            job=job,
            described=described,
            constants=CONSTANTS.load(profile),
            baseline=first.settings,
            outcome=first.outcome,
            capacity_gib=trials.capacity_gib,
        )

        def option(settings: Settings) -> _Option:
            planned, layout = placeholders.run_of(settings)
            batch = trials.global_batch(settings, trials.reference)
            planned = replace(described or planned, global_batch=batch)
            whole = forecast.layout(settings)
            derived = {k: v for k, v in layout.settings().items() if k in placeholders.keys}
            return _Option(
                planned,
                whole or layout,
                bare_prediction(0.0),
                candidate=forecast.candidate(settings),
                known=known | (whole.settings() if whole else derived),
            )

        options = [option(each) for each in {settings_key(s): s for s in every}.values()]
        return ObservedPlan(
            request=Request[Job, Layout](jobs=(options[0].job,), constants=forecast.constants),
            options=options,
            baseline=options[0] if placeholders.has_baseline else None,
            trials=trials,
            listed=listed,
        )

    def runner_for(self, record: Record, options: RunOptions) -> tuple[Runner, Settings]:
        config = record.config or {}
        method = read_method(record.job["trial"], None, record.job["command"])
        trials = _trials_of(export.asked_values(config), method, options)
        usual = config["evidence"].get("observed", {}).get("first")
        # The winner runs as it did in the search, and is held to the same first trial.
        ran = (run.settings for run in record.runs if run.settings.items() <= config.items())
        same = [run for run in record.runs if run.settings == (usual or run.settings)]
        first = next((run for run in same if run.outcome and run.outcome.value), same[0])
        return replace(trials, first=first).runner(None, options), max(ran, key=len)

    def identity(self, plan: Plan) -> Identity:
        assert isinstance(plan, ObservedPlan)
        return _identity(plan.trials)

    def predictions(self, plan: Plan, also: Sequence[Option] = ()) -> Predictions | None:
        assert isinstance(plan, ObservedPlan)
        if plan.trials.carried.vary_layout:
            return None
        best = sorted(plan.options, key=lambda option: -option.value)[:_MOST_STORED]
        problem = problem_for(plan, plan.options, self.identity(plan))
        return Predictions(problem, [option.candidate for option in best], None)

    def candidates(self, plan: Plan, options: Sequence[Option], method: Method) -> list[Candidate]:
        return [option.candidate for option in options if isinstance(option, _Option)]

    def needs_more_memory(self, plan: Plan, a: Settings, b: Settings) -> bool:
        assert isinstance(plan, ObservedPlan)
        carried = plan.trials.carried
        return (carried if carried.vary_layout else space).needs_more_memory(a, b)

    def evidence(self, ranking: Ranking[Option]) -> dict[str, Any]:
        assert isinstance(ranking.plan, ObservedPlan)
        return {"assumptions": assumptions(ranking.plan.trials)}

    def export(self, config: Values, target: str | None) -> Export:
        return export.exported(config, target)


SOURCE = Observed()


def _tells_the_job(run: Run) -> bool:
    """After an OOM there is a search for settings that fit, if the job got as far as a step."""
    assert run.outcome is not None
    ran_out = run.outcome.status is Status.OOM and "micro_batch" in run.settings
    return run.outcome.status is Status.OK or ran_out


def _trials_of(values: Values, method: Method, options: RunOptions) -> ObservedCommand:
    assert isinstance(method, UserCommand)
    knobs = dict(stated(Knobs, values).get("set", ()))
    if ours := sorted(knobs.keys() & _OUR_KEYS):
        raise InvalidInput(
            f"{ours[0]} is a key of ours. Use its own flag, or give your knob another name."
        )
    carried = read_placeholders(values, method.command, options.launcher == "local")
    settings = declared(Job, Layout, Loading)
    if "dataloader_workers" in method.placeholders:
        workers = values.get("dataloader_workers", _WORKERS_OF_A_PLACEHOLDER)
        knobs["dataloader_workers"] = pinned(settings["dataloader_workers"], workers)
    for key, name in _TRAINER_SWITCHES.items():
        if key in values and not carried.vary_layout:
            knobs[name] = pinned(settings[key], values[key])
    told = {k: v for k, v in values.items() if k in (*CLUSTER_KEYS, *settings, "set", "baseline")}
    asked = json.loads(json.dumps(told, default=lambda v: list(v) if type(v) is range else str(v)))
    return ObservedCommand(
        method.trials,
        method.given,
        method.command,
        asked=asked,
        carried=carried,
        knobs=knobs,
        profile=stated(Profile, values).get("profile"),
    )


def _listed(values: Values, trials: ObservedCommand) -> dict[str, Sequence[Any]]:
    settings = declared(Layout, Loading)
    keys = settings.keys() & values.keys() - {*trials.carried.keys, *trials.knobs, "compile"}
    listed: dict[str, Sequence[Any]] = {k: pinned(settings[k], values[k]) for k in sorted(keys)}
    assert trials.first is not None
    for name, own in trials.knobs.items():
        usual = trials.first.settings[name]
        listed[name] = list(dict.fromkeys([*own, usual]))
        if isinstance(usual, float):  # `--set` reads 1e-4 as text
            listed[name] = [_as_number(name, value) for value in listed[name]]
    return listed


def _as_number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise InvalidInput(f"{name} must be a number, not {value!r:.60}.") from None


def _identity(trials: ObservedCommand) -> Identity:
    """All of it is known before the first trial, so a resumed study need not run that again."""
    carried, command = trials.carried, trials.command
    job: dict[str, Any] = {"model": None, **carried.stated, "choices": carried.choices}
    extra = ("set", "dataloader_workers", "baseline")
    keys = extra if carried.vary_layout else (*extra, *declared(Layout), *JOB_SWITCHES)
    job |= {key: trials.asked[key] for key in keys if key in trials.asked}
    scripts = [word for word in command if word.endswith((".py", ".sh", ".yaml", ".yml"))]
    return Identity(PurePath((scripts or command)[0]).stem, job | carried.job.cluster.config())


def _first_problem(trials: ObservedCommand, options: RunOptions) -> Problem:
    """Its dimensions are wide enough for whatever settings the job turns out to have."""
    identity, settings = _identity(trials), declared(Layout, Loading)
    dimensions = {
        **{key: [0, 4096] for key in space.VARIED if settings[key].kind is int},
        **{key: settings[key].choices for key in ("recompute", "offload")},
        **{key: each for key, each in trials.carried.choices.items() if key not in LIST_SETTINGS},
    }
    job = {key: value for key, value in identity.settings.items() if key not in CLUSTER_KEYS}
    return Problem(
        kind="search",
        name=identity.name,
        job=job | trials.identity() | {"launcher": options.launcher},
        hardware={key: value for key, value in identity.settings.items() if key in CLUSTER_KEYS},
        metric=METRIC,
        direction="maximize",
        dimensions=dimensions,
    )


def _what_is_known(query: Query, trials: ObservedCommand) -> tuple[Job | None, dict[str, Any]]:
    """Returns the job as the formulas describe it, if they can, and its part of a config."""
    job, placeholders = trials.job, trials.carried
    cluster = placeholders.job.cluster
    guessed = () if cluster.detected else ("node_memory_gib", "node_cores")
    hardware = {key: value for key, value in cluster.config().items() if key not in guessed}
    known = {"model": None} | hardware | placeholders.stated
    if job.driver == "log":
        return None, known
    seen = _hardware_of(job) | given({"global_batch": trials.reference.get("global_batch")})
    if placeholders.vary_layout:
        return None, known | _hardware_of(job)
    told = {key: query.values[key] for key in JOB_KEYS if key in query.values}
    told = {k: v for k, v in told.items() if k not in JOB_SWITCHES}
    live = job_values(job, trials.reference)
    if told.keys() & {*MODEL_KEYS}:
        live = {key: value for key, value in live.items() if key not in MODEL_KEYS}
    assert trials.first is not None
    is_local = query.options.launcher == "local"
    if described := described_job(told | live | seen, trials.first.settings, is_local):
        return described, described.config
    return None, known | seen | given({"precision": live.get("precision")})


def _hardware_of(job: ObservedJob) -> dict[str, Any]:
    gpus = job.gpus or job.ranks
    per_node = job.local_ranks if job.ranks > 1 else gpus
    return {"device": job.device, "gpu": job.gpu or "cpu", "gpus": gpus, "gpus_per_node": per_node}
