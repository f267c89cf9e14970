"""A search for the fastest way to train a user's own module."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.errors import InvalidInput
from autotune.jobs.planning.clusters import cells_of, without_lists_of_one
from autotune.jobs.planning.identity import digest, without_later_defaults
from autotune.jobs.planning.plan import best_of_each
from autotune.jobs.planning.ranking import Entry, Ranking, by_measurement, by_prediction
from autotune.jobs.planning.search import Search, why_no_gpus
from autotune.jobs.training.layout import needs_more_memory
from autotune.jobs.training.method import Method, read_method
from autotune.jobs.training.modules import trials
from autotune.jobs.training.modules.job import LAYOUT_KEYS, ModuleJob, read_config, resolve_job
from autotune.jobs.training.modules.plan import make_plan
from autotune.jobs.training.modules.predict import throughput
from autotune.jobs.training.option import Option
from autotune.jobs.training.search import KEYS
from autotune.jobs.training.synonyms import in_our_words
from autotune.jobs.training.words import describe_layout
from autotune.specs.hardware.resolve import CLUSTER_KEYS
from autotune.specs.inputs.builder import resolve_builder
from autotune.specs.inputs.columns import IGNORED_KEYS
from autotune.specs.inputs.settings import declared
from autotune.specs.inputs.values import given, reject_unknown
from autotune.specs.settings.budget import Budget
from autotune.specs.settings.training import Layout
from autotune.tuning.problem import Candidate, Problem, Run, Runner, Settings
from autotune.tuning.running import Config, Predictions, RunOptions, run_options
from autotune.tuning.standings import Standing
from autotune.tuning.storage.studies import Record

_ALTERNATIVES = 4
_SURELY_TOO_BIG = 1.3  # times the memory
# What the user's command is taken to do about a setting that it has no placeholder for.
_UNSET = {"zero": [0], "offload": ["none"], "recompute": ["none"], "framework": ["torch"]}


def run(
    values: Mapping[str, Any],
    *,
    measure: Callable[[Any], float] | None = None,
    command: str | Sequence[str] | None = None,
    measure_if_able: bool = False,
) -> Config:
    reject_unknown(values, (*KEYS, *IGNORED_KEYS))
    values = in_our_words(without_lists_of_one(given(values)))
    if other := next((key for key in ("space", *declared(Budget)) if key in values), None):
        raise InvalidInput(f"{other} does not apply to a module of your own.")
    if cells_of(values):
        raise InvalidInput("A module of your own is planned for one cluster at a time.")
    options, method = run_options(values), read_method(values, measure, command)
    job = resolve_job(values, detect=options.launcher == "local")
    held = trials.held_settings(method, _UNSET, job) if method.command else {}
    return _Search(make_plan(job, values, held), options, method).run(
        asked=not method.is_built_in, own_trials=method.is_built_in, measure_if_able=measure_if_able
    )


def runner_for(record: Record, options: RunOptions) -> tuple[Runner, Settings]:
    """Returns the way to measure a stored study's winner again, which runs the user's file."""
    if record.job["measured_by"] == "function":
        raise InvalidInput(
            f"The study {record.name} measured a Python function, which it cannot hold."
        )
    job, layout = read_config(record.config or {})
    method = read_method(record.job["trial"], None, record.job["command"])
    if method.is_built_in:
        resolve_builder(f"{job.model.builder.file}:{job.model.builder.function}")  # is it there?
        if refusal := why_no_gpus(job, options):
            raise InvalidInput(f"Cannot run trials: {refusal}.")
    seconds = (record.config or {})["evidence"]["figures"]["step_seconds"]
    runner = trials.runner(method, job, options, lambda settings: (layout, seconds))
    return runner, without_later_defaults(layout.settings(), Layout)


@dataclass(frozen=True)
class _Search(Search[Option]):
    default_trials = 8
    method: Method

    @property
    def job(self) -> ModuleJob:
        return self.plan.job

    def predictions(self, also: Sequence[Option] = ()) -> Predictions:
        plan, ranking, config = self.plan, by_prediction(self.plan), None
        options = list(dict.fromkeys([*plan.options, *filter(None, [plan.baseline])]))
        if ranking:
            kinds = best_of_each(plan.options, _strategy)
            others = [o for o in kinds if o is not ranking.winner.option][:_ALTERNATIVES]
            config = self._answer(ranking, [*map(Entry, others)])
        return Predictions(self._problem(options), self.candidates(options), config)

    def why_no_answer(self) -> str:
        smallest = self.plan.options[0]
        name, reason = describe_layout(self.plan.settings(smallest)), smallest.prediction.reason
        return f"No layout of {self.job.model.name} runs. The nearest, {name}, {reason}."

    def measurable(self, asked: bool) -> tuple[list[Option], str | None]:
        possible = (o for o in self.plan.options if o.prediction.memory_share < _SURELY_TOO_BIG)
        return [option for option in possible if option not in self.plan.dropped], None

    def candidates(self, options: Sequence[Option]) -> list[Candidate]:
        winner = self.plan.winner()
        return [
            Candidate(
                settings=self.plan.trial_settings(option),
                value=option.value,
                memory_share=each.memory_share,
                time_shares={cause: s / each.step_seconds for cause, s in each.time.items()},
                figures={key: getattr(each, key) for key in ("step_seconds", "peak_memory_gib")},
                reason="" if each.fits else f"predicted not to run: it {each.reason}",
                eligible=not winner or option.value <= winner.value,
            )
            for option in options
            for each in [option.prediction]
        ]

    def needs_more_memory(self, a: Settings, b: Settings) -> bool:
        return needs_more_memory(a, b)

    def group(self, settings: Settings) -> Hashable:
        return None

    def measured_problem(self, options: Sequence[Option]) -> Problem:
        return self._problem(options, **self.method.identity(), launcher=self.options.launcher)

    def runner(self) -> Runner:
        def planned(settings: Settings) -> tuple[Layout, float]:
            option = self.plan.option(settings)
            return option.layout, option.prediction.step_seconds

        return trials.runner(self.method, self.job, self.options, planned)

    def measured_answer(self, runs: Sequence[Run]) -> Config:
        ranking = by_measurement(self.plan, runs, "samples_per_second", self._measured_figures)
        return self._answer(ranking, [*ranking.entries[1:], *ranking.failed])

    def _problem(self, options: Sequence[Option], **how: Any) -> Problem:
        job, plan = self.job, self.plan
        asked = {"source_digest": job.model.builder.digest, "pins": dict(plan.request.pins)}
        asked["layouts"] = digest(sorted(str(plan.trial_settings(o)) for o in plan.options))
        values = {key: {getattr(o.layout, key) for o in options} for key in LAYOUT_KEYS}
        return Problem(
            kind="search",
            name=Path(job.model.builder.file).stem.strip("<>"),
            job={k: v for k, v in job.config.items() if k not in CLUSTER_KEYS} | asked | how,
            hardware={k: v for k, v in job.config.items() if k in CLUSTER_KEYS},
            metric="samples_per_second",
            direction="maximize",
            dimensions={key: sorted(each) for key, each in values.items()},
        )

    def _measured_figures(self, option: Option, standing: Standing) -> dict[str, Any]:
        seconds = self.job.global_batch / standing.value
        figures: dict[str, Any] = {"step_seconds": seconds, "runs": len(standing.values)}
        for key in ("peak_memory_gib", "tensor_memory_gib"):
            readings = (outcome.figures.get(key) for outcome in standing.outcomes)
            figures[key] = max(filter(None, readings), default=None)
        return throughput(self.job, seconds) | figures

    def _answer(self, ranking: Ranking[Option], others: Sequence[Entry[Option]]) -> Config:
        job, plan, winner = self.job, self.plan, ranking.winner

        def described(entry: Entry[Option]) -> dict[str, Any]:
            slower = f"{1 - entry.value / winner.value:.1%} slower"
            return ranking.described(entry, entry.option.prediction.reason or slower)

        more: dict[str, Any] = {}
        if baseline := ranking.baseline():
            more["baseline"] = described(baseline) | {"gain": ranking.gain_over(baseline)}
        prediction, is_predicted = winner.option.prediction, winner.measured is None
        tight = "It is tight: so close to the memory limit that it may not fit. Measure it first."
        return ranking.config(
            module=job.model.evidence(),
            why=[],
            alternatives=[*map(described, others)],
            assumptions=[*job.cluster.assumptions, *job.notes, *plan.request.notes],
            warnings=[*prediction.unvalidated, *[tight] * prediction.tight] * is_predicted,
            layouts={
                "valid": len(plan.options),
                "oom": sum(not option.prediction.fits for option in plan.options),
                "invalid": 0,
                "invalid_reasons": {},
            },
            comparison=[],
            **more,
        )


def _strategy(option: Option) -> Hashable:
    return option.layout.framework, option.layout.zero, option.layout.offload
