"""The one search loop: claim a trial, measure it, record it, until there is a reason to stop."""

import itertools
import re
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import optuna

from autotune.errors import InvalidInput
from autotune.specs.inputs.files import read_bytes, write_text
from autotune.specs.inputs.secrets import output_without_secrets
from autotune.trials.context import Slot, TrialContext
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Proposal, Run, Runner, Settings, Stop, settings_key
from autotune.tuning.sampler import Sampler
from autotune.tuning.storage.trial_store import TrialStore

_POLL_SECONDS = 0.25
_WIND_DOWN_SECONDS = 20.0
# In a trial's folder. The last two hold the command of a Slurm trial.
_LOGS = ("*.log", "*/*.log", "srun.out", "autotune-*.out", "task.json", "job.sh")


@dataclass(frozen=True, kw_only=True)
class Budget:
    trials: int | None = None  # for the study as a whole, whoever ran them
    seconds: float | None = None  # for this call
    trial_seconds: float | None = None


class Progress:
    """Told what the loop does, from any of its threads. This one ignores it."""

    def began(self, study: str, metric: str, budget: Budget, runs: Sequence[Run]) -> None: ...

    def trial_started(self, run: Run) -> None: ...

    def trial_finished(self, run: Run) -> None: ...


class SameFailure(Exception):
    """The first trials all failed in one way, so the fault is not in their settings."""

    def __init__(self, runs: Sequence[Run]) -> None:
        super().__init__()
        self.runs = runs


class Loop:
    def __init__(
        self,
        store: TrialStore,
        sampler: Sampler,
        runner: Runner,
        budget: Budget,
        progress: Progress,
        secrets: Mapping[str, str],
    ) -> None:
        self._store = store
        self._sampler = sampler
        self._runner = runner
        self._budget = budget
        self._progress = progress
        self._secrets = secrets
        self._deadline = time.monotonic() + (budget.seconds or float("inf"))
        self._interrupted = threading.Event()
        self._changed = threading.Condition()
        self._busy_workers = 0
        self._cut_short = ""
        self._workers = 1

    def run(self, slots: Sequence[Slot]) -> str:
        """Runs a worker in each slot, and returns why the search ended."""
        self._workers = len(slots)
        with self._store.signed_in():
            if len(slots) == 1:
                return self._work(slots[0])
            from joblib import Parallel, delayed

            # Threads are enough: a worker spends its time waiting for a trial's processes.
            workers = Parallel(n_jobs=len(slots), backend="threading", batch_size=1)
            try:
                return workers(delayed(self._work)(slot) for slot in slots)[0]
            finally:
                self._interrupted.set()
                with self._changed:
                    self._changed.wait_for(lambda: not self._busy_workers, _WIND_DOWN_SECONDS)

    def _work(self, slot: Slot) -> str:
        while not self._interrupted.is_set():
            claimed = self._store.claim(self._choose)
            if isinstance(claimed, _Wait):
                with self._changed:
                    self._changed.wait(_POLL_SECONDS)
            elif isinstance(claimed, Stop):
                return claimed.reason
            else:
                self._count_busy(+1)
                try:
                    self._run_trial(*claimed, slot)
                finally:
                    self._count_busy(-1)
        return "it was interrupted"

    def _count_busy(self, change: int) -> None:
        with self._changed:
            self._busy_workers += change
            self._changed.notify_all()

    def _choose(self, runs: list[Run], owed: list[Proposal]) -> Proposal | Stop:
        if time.monotonic() >= self._deadline:
            return Stop(f"the time budget of {self._budget.seconds:g} s ran out{self._cut_short}")
        finished = [run for run in runs if run.outcome is not None]
        if _all_failed_alike(finished, self._sampler.alike_failures_to_stop):
            self._store.set_aside(finished)
            raise SameFailure(finished)
        cap = self._budget.trials
        left = None if cap is None else cap - len(runs)
        if left is not None and left <= 0:
            choice: Proposal | Stop = Stop(f"the {cap}-trial budget is spent")
        else:
            choice = owed[0] if owed else self._sampler.propose(runs, left)
        # A running trial may yet change the picture, or lose its tuner and need taking over.
        return _Wait("") if isinstance(choice, Stop) and len(finished) < len(runs) else choice

    def _run_trial(self, trial: optuna.Trial, proposal: Proposal, slot: Slot) -> None:
        run = Run(number=trial.number, settings=proposal.settings, purpose=proposal.purpose)
        self._progress.trial_started(run)
        steps = itertools.count()
        time_left = self._deadline - time.monotonic()
        own_limit = self._budget.trial_seconds or float("inf")
        limit = min(time_left, own_limit)
        context = TrialContext(
            folder=self._store.folder(trial.number),
            timeout_seconds=None if limit == float("inf") else max(limit, 0.01),
            slot=slot,
            cutoff=proposal.cutoff,
            report=lambda reading: self._store.report(trial, reading, next(steps)),
            remember=lambda handle: self._store.remember(trial, handle),
            queued=self._extend_deadline_by_queue_time,
            study_folder=self._store.study_folder,
            interrupted=self._interrupted,
        )
        outcome = measure_trial(self._runner, proposal.settings, context, self._secrets)
        out_of_time = time_left < own_limit and time.monotonic() >= self._deadline
        if outcome.status is Status.HUNG and out_of_time:
            self._cut_short = f" during a trial: {outcome.reason}"
            self._store.interrupt(trial, "the search's time budget ran out")
            return
        self._store.finish(trial, outcome)
        self._progress.trial_finished(replace(run, outcome=outcome))

    def _extend_deadline_by_queue_time(self, queued_seconds: float) -> None:
        with self._changed:
            self._deadline += queued_seconds / self._workers


def measure_trial(
    runner: Runner, settings: Settings, context: TrialContext, secrets: Mapping[str, str]
) -> Outcome:
    """Measures, a second time after a passing fault, and takes secrets out of what that leaves."""
    try:
        outcome = runner.measure(dict(settings), context)
        if outcome.status is Status.TRANSIENT:
            retry = replace(context, folder=context.folder / "retry")
            outcome = runner.measure(dict(settings), retry)
    finally:
        _scrub_logs(context.folder, secrets)
    reason = output_without_secrets(outcome.reason, secrets)
    if outcome.status is Status.TRANSIENT:
        return replace(outcome, status=Status.FAILED, reason=f"twice: {reason}")
    return replace(outcome, reason=reason)


def _scrub_logs(folder: Path, secrets: Mapping[str, str]) -> None:
    """Runs after the trial, so that it takes no time from the measurement."""
    for path in itertools.chain.from_iterable(map(folder.glob, _LOGS)):
        with suppress(OSError, InvalidInput):  # such as a program's own log that is too large
            text = read_bytes(path).decode(errors="replace")
            if (scrubbed := output_without_secrets(text, secrets)) != text:
                write_text(path, scrubbed)


class _Wait(Stop):
    pass


def _all_failed_alike(finished: Sequence[Run], enough: int) -> bool:
    reasons = set()
    for run in finished:
        assert run.outcome is not None
        if run.outcome.status not in (Status.FAILED, Status.HUNG):
            return False
        # Ranks, ports, times and trial numbers differ between two reports of one fault.
        reasons.add(re.sub(r"\d+", "0", run.outcome.reason))
    return len(reasons) == 1 and len({settings_key(run.settings) for run in finished}) >= enough
