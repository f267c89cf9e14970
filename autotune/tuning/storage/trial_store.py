"""The trials of a measured study, as one of the tuners that share it sees them.

A trial is claimed under the storage's lock, so no two tuners start the same one. Its owner signs
it and keeps a heartbeat; a trial whose owner has died is closed as interrupted and run again.
"""

import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import optuna
import psutil
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from autotune.specs.inputs.files import read_json, write_text
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.parameters import as_before, distributions, parameters
from autotune.tuning.problem import Problem, Proposal, Run, Settings, Stop, settings_key
from autotune.tuning.pruner import CannotWinPruner
from autotune.tuning.sampler import Sampler
from autotune.tuning.storage.studies import (
    INTERRUPTED,
    Place,
    open_measured,
    outcome_attributes,
    run_from,
)

HEARTBEAT_SECONDS = 10.0
DEAD_AFTER_SECONDS = 60.0
_UNSENT_OUTCOME = "outcome.json"

Chooser = Callable[[list[Run], list[Proposal]], Proposal | Stop]


class TrialStore:
    def __init__(
        self, place: Place, problem: Problem, sampler: Sampler, cancel: Callable[[str], None]
    ) -> None:
        self._place = place
        self._storage = place.storage
        self._basis = problem.basis
        self._cancel = cancel
        self._sampler = sampler
        self._study = self._storage.retry_during_outage(lambda: open_measured(place, problem))
        self._study.sampler = sampler
        self._study.pruner = CannotWinPruner()
        self._distributions = distributions(problem.dimensions)
        self._when_unset = problem.when_unset
        self._signature = {**(_signature(os.getpid()) or {}), "tuner": secrets.token_hex(4)}
        self._mine: dict[int, optuna.Trial] = {}
        self._settled = 0  # the trials before this one have all finished, and are not read again
        self._finished: list[Run] = []  # their runs
        # When each other tuner's heartbeat last changed, by our clock: theirs may differ.
        self._heard: dict[int, tuple[Any, float]] = {}

    @property
    def study_folder(self) -> Path:
        return self._place.folder

    def folder(self, number: int) -> Path:
        return self._place.folder / f"trial-{number:03}"

    def runs(self) -> list[Run]:
        return self._storage.retry_during_outage(lambda: self._runs(self._trials()))

    def claim(self, choose: Chooser) -> tuple[optuna.Trial, Proposal] | Stop:
        """Starts the trial that `choose` picks, given the runs and the interrupted proposals."""
        return self._storage.retry_during_outage(lambda: self._claim(choose))

    def _claim(self, choose: Chooser) -> tuple[optuna.Trial, Proposal] | Stop:
        with self._storage.lock():
            self._close_abandoned()
            trials = self._trials()
            proposal = choose(self._runs(trials), _still_owed(trials))
            if isinstance(proposal, Stop):
                return proposal
            known = as_before(self._distributions, trials)
            unset = {k: v for k, v in self._when_unset.items() if proposal.settings[k] is None}
            params = parameters(proposal.settings | unset, known)
            attributes = {
                "basis": self._basis,
                "purpose": proposal.purpose or None,
                "cutoff": proposal.cutoff,
                "settings": proposal.settings,
                "worker": self._signature,
            }
            # One record for the whole trial: `ask` would write one for each parameter.
            template = optuna.trial.create_trial(
                state=TrialState.RUNNING,
                params=params,
                distributions={name: known[name] for name in params},
                user_attrs={key: value for key, value in attributes.items() if value is not None},
            )
            storage = self._storage.optuna
            study_id = storage.get_study_id_from_name(self._place.name)
            trial = optuna.Trial(self._study, storage.create_new_trial(study_id, template))
            self._mine[trial.number] = trial
            return trial, proposal

    def report(self, trial: optuna.Trial, reading: float, step: int) -> bool:
        """Whether the pruner wants the trial stopped. An outage must not end a measurement."""
        with self._if_reachable():
            trial.report(reading, step)
            return trial.should_prune()
        return False

    def remember(self, trial: optuna.Trial, handle: str) -> None:
        with self._if_reachable():
            trial.set_user_attr("handle", handle)

    def finish(self, trial: optuna.Trial, outcome: Outcome) -> None:
        attributes = outcome_attributes(outcome)
        if outcome.settings is not None:
            attributes = {"settings": outcome.settings} | attributes
            with self._if_reachable():
                self._set_parameters(trial, outcome.settings)
        unsent = self.folder(trial.number) / _UNSENT_OUTCOME
        if self._storage.can_be_unreachable:
            kept = json.dumps({"worker": self._signature, "outcome": attributes})
            write_text(unsent, kept)
        self._storage.retry_during_outage(lambda: self._close(trial.number, attributes))
        unsent.unlink(missing_ok=True)
        self._mine.pop(trial.number, None)

    def _set_parameters(self, trial: optuna.Trial, settings: Settings) -> None:
        known = as_before(self._distributions, self._trials())
        for name, value in parameters(settings, known).items():
            stored = known[name].to_internal_repr(value)
            self._storage.optuna.set_trial_param(
                self._id_of(trial.number), name, stored, known[name]
            )

    def _id_of(self, number: int) -> int:
        study_id = self._storage.optuna.get_study_id_from_name(self._place.name)
        return self._storage.optuna.get_trial_id_from_study_id_trial_number(study_id, number)

    def interrupt(self, trial: optuna.Trial, reason: str) -> None:
        with self._if_reachable():  # otherwise the next tuner finds it abandoned
            self._close(trial.number, {"reason": reason, "status": INTERRUPTED})
        self._mine.pop(trial.number, None)

    def set_aside(self, runs: list[Run]) -> None:
        """Leaves these out of the search from now on, so that a resumed one tries them again."""
        numbers = self._study.user_attrs.get("set_aside", []) + [run.number for run in runs]
        self._study.set_user_attr("set_aside", numbers)

    @contextmanager
    def signed_in(self) -> Iterator[None]:
        """Keeps the heartbeat of our trials, and leaves none of them open at the end."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(HEARTBEAT_SECONDS):
                for trial in list(self._mine.values()):
                    with suppress(Exception):  # the trial's next write reports a lasting fault
                        trial.set_user_attr("heartbeat", round(time.time()))

        threading.Thread(target=beat, daemon=True).start()
        with self._storage.explaining_refusals():
            try:
                yield
            finally:
                done.set()
                for trial in list(self._mine.values()):
                    if not (self.folder(trial.number) / _UNSENT_OUTCOME).exists():
                        self.interrupt(trial, "the tuner was interrupted")

    @contextmanager
    def _if_reachable(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not (isinstance(error, UpdateFinishedTrialError) or self._storage.is_outage(error)):
                raise

    def _trials(self) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False)

    def _runs(self, trials: list[FrozenTrial]) -> list[Run]:
        for trial in trials[self._settled :]:
            if not trial.state.is_finished():
                break
            self._settled += 1
            self._finished += filter(None, [run_from(trial)])
        runs = [*self._finished, *filter(None, map(run_from, trials[self._settled :]))]
        aside = self._study.user_attrs.get("set_aside")
        return [run for run in runs if run.number not in aside] if aside else runs

    def _close(self, number: int, attributes: dict[str, Any]) -> None:
        status = attributes["status"]
        state = {Status.OK: TrialState.COMPLETE, INTERRUPTED: TrialState.FAIL}.get(
            status, TrialState.PRUNED
        )
        value = attributes["value"] if status == Status.OK else None
        storage, trial_id = self._storage.optuna, self._id_of(number)
        with suppress(UpdateFinishedTrialError):  # an earlier attempt got through after all
            for key, attribute in attributes.items():
                storage.set_trial_user_attr(trial_id, key, attribute)
            self._study.tell(number, value, state=state, skip_if_finished=True)
        self._storage.flush()

    def _close_abandoned(self) -> None:
        for trial in self._trials()[self._settled :]:
            if trial.state != TrialState.RUNNING or not self._is_abandoned(trial):
                continue
            attributes = trial.user_attrs
            unsent = self.folder(trial.number) / _UNSENT_OUTCOME
            kept = read_json(unsent) if unsent.exists() else {}
            if kept and kept["worker"] == attributes.get("worker"):
                self._close(trial.number, kept["outcome"])
                unsent.unlink()
            elif "status" in attributes:  # it died while storing a finished trial
                self._close(trial.number, attributes)
            else:
                if "handle" in attributes:
                    self._cancel(attributes["handle"])
                self._close(trial.number, {"reason": "its tuner died", "status": INTERRUPTED})

    def _is_abandoned(self, trial: FrozenTrial) -> bool:
        owner = trial.user_attrs.get("worker")
        if owner is None:  # signing happens under the lock that we now hold
            return True
        if owner == self._signature:  # an outage may have hidden that our claim got through
            return trial.number not in self._mine
        if all(owner.get(key) == self._signature[key] for key in ("host", "pid_namespace")):
            process = _signature(owner["pid"])
            if process is None or abs(process["started"] - owner["started"]) > 1.5:
                return True
        beat, now = trial.user_attrs.get("heartbeat"), time.monotonic()
        if trial.number not in self._heard or self._heard[trial.number][0] != beat:
            self._heard[trial.number] = (beat, now)
        # Nobody could beat while the database was down.
        silent_since = max(self._heard[trial.number][1], self._storage.last_outage_at)
        return now - silent_since > DEAD_AFTER_SECONDS


def _signature(pid: int) -> dict[str, Any] | None:
    """Tells a live process from every other, even a later one with the same id."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        # Counted from boot, since the wall clock may be set between two readings.
        started = round(process.create_time() - psutil.boot_time(), 1)
    except psutil.Error:
        return None
    # Containers may share a host name, and still not see each other's processes.
    namespace = os.readlink("/proc/self/ns/pid") if os.path.islink("/proc/self/ns/pid") else ""
    return {
        "host": socket.gethostname(),
        "pid_namespace": namespace,
        "pid": pid,
        "started": started,
    }


def _still_owed(trials: list[FrozenTrial]) -> list[Proposal]:
    """The interrupted trials that have not been started again."""
    owed: dict[str, Proposal] = {}
    for trial in trials:
        if not (owed or trial.state is TrialState.FAIL):
            continue
        attributes = trial.user_attrs
        if "settings" not in attributes:
            continue
        key = settings_key(attributes["settings"])
        owed.pop(key, None)
        if trial.state == TrialState.FAIL:
            owed[key] = Proposal(
                settings=attributes["settings"],
                purpose=attributes.get("purpose", ""),
                cutoff=attributes.get("cutoff"),
            )
    return list(owed.values())
