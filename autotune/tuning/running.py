"""What the four jobs share: their run options, and the way from a problem to a stored answer."""

import json
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from autotune.errors import NothingFits
from autotune.specs.inputs.files import keep_unchanged
from autotune.specs.inputs.secrets import secrets_of, without_secrets
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.settings.running import OwnSampler, Slurm, Study
from autotune.trials.outcome import Status
from autotune.tuning.loop import Budget, Loop, Progress, SameFailure
from autotune.tuning.problem import Candidate, Problem, Proposal, Run, Runner, Stop
from autotune.tuning.sampler import Sampler
from autotune.tuning.storage import studies
from autotune.tuning.storage.base import OutOfReach
from autotune.tuning.storage.trial_store import TrialStore

if TYPE_CHECKING:
    from autotune.trials.launcher import Launcher

Config = dict[str, Any]

# The command line sets this to show live progress. A Python caller gets none.
progress: ContextVar[Progress | None] = ContextVar("progress", default=None)


@dataclass(frozen=True, kw_only=True)
class RunOptions(Slurm, OwnSampler, Study):
    def with_defaults(self, **defaults: float | None) -> "RunOptions":
        """A job's own `trials`, `timeout` and `trial_timeout`, where the user gave none."""
        unset: dict[str, Any] = {k: v for k, v in defaults.items() if getattr(self, k) is None}
        return replace(self, **unset)

    def flags_for_the_real_run(self) -> list[str]:
        """Without the time limit, which was a trial's."""
        from autotune.trials.slurm.client import job_options

        return job_options(self.partition, self.account, None, self.slurm_options).flags()

    def open_launcher(self) -> "Launcher":
        from autotune.trials.launcher import launcher_for

        return launcher_for(
            self.launcher,
            partition=self.partition,
            account=self.account,
            time_limit=self.time_limit,
            slurm_options=self.slurm_options,
        )


RUN_KEYS = tuple(declared(RunOptions))


def run_options(values: Mapping[str, Any]) -> RunOptions:
    return RunOptions(**stated(RunOptions, values))


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a search. The study is whole, and `config` is the best so far, if any."""

    def __init__(self, study: str, config: Config | None) -> None:
        super().__init__(f"interrupted; study={study!r} resumes it")
        self.study = study
        self.config = config


@dataclass(frozen=True)
class Predictions:
    problem: Problem
    candidates: Sequence[Candidate]  # those worth storing: a few hundred
    config: Config | None  # the answer by prediction alone, if anything is predicted to run


def store_predicted(predictions: Predictions, options: RunOptions) -> Config:
    place = studies.place_for(predictions.problem, options.study, options.storage)
    config = _store_predictions(place, predictions)
    assert config is not None
    return config


def run_measured(
    problem: Problem,
    runner: Runner,
    sampler: Sampler,
    answer: Callable[[Sequence[Run]], Config],
    options: RunOptions,
    predictions: Predictions | None = None,
) -> Config:
    """Runs the loop and stores the answer. `answer` gets the finished runs, one at least OK."""
    try:
        place = studies.place_for(problem, options.study, options.storage)
        store = TrialStore(place, problem, sampler, runner.cancel)
        if predictions is not None:
            place.storage.retry_during_outage(lambda: _store_predictions(place, predictions))
        budget = Budget(
            trials=options.trials, seconds=options.timeout, trial_seconds=options.trial_timeout
        )
        listener = progress.get() or Progress()
        listener.began(place.name, problem.metric, budget, store.runs())
        slots = runner.slots(options.jobs)

        def conclude(stopped: str) -> Config:
            runs = [run for run in store.runs() if run.outcome is not None]
            counts = Counter(run.outcome.status.value for run in runs if run.outcome)
            if not counts[Status.OK]:
                raise NothingFits(_nothing_ran(_why_nothing_ran(counts, stopped), runs, place))
            config = answer(runs)
            evidence = config["evidence"]
            evidence |= {"trials": dict(counts), "stopped": stopped}
            if options.launcher == "slurm":
                evidence["slurm_options"] = options.flags_for_the_real_run()
            if len(slots) < options.jobs:
                evidence.setdefault("warnings", []).append(
                    f"Trials ran {len(slots)} at a time, not {options.jobs}: "
                    "more would have disturbed each other's timing."
                )
            return place.storage.retry_during_outage(
                lambda: _store(place, problem.kind, problem.basis, config)
            )

        try:
            loop = Loop(store, sampler, runner, budget, listener, secrets_of(problem.job))
            return conclude(loop.run(slots))
        except SameFailure as failure:
            headline = f"The first {len(failure.runs)} trials all failed in the same way."
            raise NothingFits(_nothing_ran(headline, failure.runs, place)) from None
        except KeyboardInterrupt:
            place.storage.patience_seconds = 0
            try:
                best = conclude("it was interrupted")
            except (NothingFits, OutOfReach):
                best = None
            raise Interrupted(place.name, best) from None
    finally:
        runner.close()


def run_first(
    problem: Problem,
    runner: Runner,
    options: RunOptions,
    first: Proposal,
    will_do: Callable[[Run], bool],
) -> tuple[Run, RunOptions]:
    """Starts a study with one trial, for a job that is known only once it has run.

    Returns that trial, which a resumed study has already, and the options to go on with.
    """
    began_at, sampler = time.monotonic(), _OnlyTheFirst(first)
    try:
        place = studies.place_for(problem, options.study, options.storage)
        store = TrialStore(place, problem, sampler, runner.cancel)
        budget = Budget(
            trials=options.trials, seconds=options.timeout, trial_seconds=options.trial_timeout
        )
        listener = progress.get() or Progress()
        listener.began(place.name, problem.metric, budget, store.runs())
        loop = Loop(store, sampler, runner, budget, listener, secrets_of(problem.job))
        try:
            stopped = loop.run(runner.slots(1))
        except KeyboardInterrupt:
            raise Interrupted(place.name, None) from None
    finally:
        runner.close()
    run = next(iter(store.runs()), None)
    if run is None or run.outcome is None:
        raise NothingFits(_nothing_ran(_why_nothing_ran({}, stopped), [], place))
    if not will_do(run):
        store.set_aside([run])
        raise NothingFits(_nothing_ran("Your command did not run as it stands.", [run], place))
    if run.outcome.status is not Status.OK:  # Optuna gives a pruned trial its last reading
        run = replace(run, outcome=replace(run.outcome, value=None))
    left = options.timeout and max(0.01, options.timeout - (time.monotonic() - began_at))
    return run, replace(options, study=place.name, timeout=left)


class _OnlyTheFirst(Sampler):
    def __init__(self, first: Proposal) -> None:
        self._first = first

    def propose(self, runs: Sequence[Run], runs_left: int | None) -> Proposal | Stop:
        return Stop("it has run") if runs else self._first


def _store_predictions(place: studies.Place, predictions: Predictions) -> Config | None:
    place = studies.store_predictions(place, predictions.problem, predictions.candidates)
    if predictions.config is None:
        return None
    return _store(place, predictions.problem.kind, "predicted", predictions.config)


def _store(place: studies.Place, kind: str, basis: str, config: Config) -> Config:
    config = without_secrets(config)
    if isinstance(profile := config.get("profile"), str):
        keep_unchanged(profile)
    record = {"kind": kind, "basis": basis, "study": place.name, "storage": place.storage.address}
    evidence = (
        record | {"ties": [], "assumptions": [], "warnings": []} | config["evidence"] | record
    )
    # Through JSON, so that the caller gets exactly what `autotune.best` will read back.
    stored = json.loads(json.dumps(config | {"evidence": evidence}, allow_nan=False))
    studies.store_answer(place, stored)
    return stored


def _why_nothing_ran(counts: Mapping[str, int], stopped: str) -> str:
    ends = ", ".join(f"{count} {status}" for status, count in counts.items())
    return f"No trial ran to its end{f' ({ends})' if ends else ''}, and {stopped}."


def _nothing_ran(headline: str, runs: Sequence[Run], place: studies.Place) -> str:
    """Names the first real error: that of a failure, before any OOM."""
    ended = [run.outcome for run in runs if run.outcome]
    lines = [headline]
    if ended:
        first = min(ended, key=lambda outcome: outcome.status is Status.OOM)
        lines.append(f"The first error ({first.status}): {first.reason}")
        if first.log:
            lines.append(f"Its log is {first.log}")
    return "\n".join([*lines, f"The study is {place.name}."])
