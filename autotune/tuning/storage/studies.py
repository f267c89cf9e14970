"""Create, resume and read studies. docs/studies.md describes the format that this writes."""

import json
import os
import re
import secrets
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState, create_trial

from autotune.errors import InvalidInput
from autotune.specs.inputs.files import AnyPath
from autotune.specs.inputs.secrets import without_secrets
from autotune.specs.inputs.values import nearest
from autotune.trials.environment import fingerprint
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.parameters import as_before, distributions, parameters
from autotune.tuning.problem import Candidate, Problem, Run, settings_key
from autotune.tuning.storage.address import checked_address, path_text, resembles_database
from autotune.tuning.storage.base import JOURNAL_SUFFIX, STUDIES_FOLDER, Storage
from autotune.tuning.storage.journal import open_storage

Address = AnyPath | BaseStorage

FORMAT_VERSION = 1
PREDICTED_SUFFIX = ".predicted"
INTERRUPTED = "interrupted"  # the status of a trial whose end says nothing about its settings
_RESERVED_ENDINGS = (PREDICTED_SUFFIX, JOURNAL_SUFFIX, ".", " ")
_NAME = re.compile(r"\w[\w.+@= -]{0,119}")

if optuna.logging.get_verbosity() == optuna.logging.INFO:  # its default: a line for each trial
    optuna.logging.set_verbosity(optuna.logging.WARNING)


@dataclass(frozen=True)
class Place:
    """A study's name, and the storage that holds it or will."""

    name: str
    storage: Storage

    @property
    def folder(self) -> Path:
        """For the logs and files of its trials."""
        return self.storage.folder / self.name

    @property
    def predictions(self) -> "Place":
        return replace(self, name=self.name + PREDICTED_SUFFIX)

    def load(self) -> optuna.Study | None:
        try:
            study = optuna.load_study(study_name=self.name, storage=self.storage.optuna)
        except KeyError:
            return None
        version = study.user_attrs.get("format_version")
        if version is None and study.get_trials(deepcopy=False):
            raise InvalidInput(f"The study {self.name} was not made by autotune.")
        if version not in (None, *range(1, FORMAT_VERSION + 1)):
            raise InvalidInput(
                f"The study {self.name} has format {version!r}, and this autotune reads up to "
                f"{FORMAT_VERSION}. Upgrade autotune."
            )
        return None if version is None else study  # its maker died before describing it


def default_address(name: str) -> Path:
    return STUDIES_FOLDER / (name.removesuffix(PREDICTED_SUFFIX) + JOURNAL_SUFFIX)


def place_for(problem: Problem, name: str | None, storage: Address | None) -> Place:
    if name is None:
        stem = re.sub(r"[^\w.]+", "-", problem.name).strip("-.")[-40:].lstrip("-.") or problem.kind
        name = f"{stem}-{time.strftime('%m%d')}-{secrets.token_hex(3)}"
    elif not _NAME.fullmatch(_study_text(name)) or name.endswith(_RESERVED_ENDINGS):
        raise InvalidInput(
            f"{name!r:.80} cannot name a study. Use up to 120 letters, digits, dots and dashes, "
            f"not ending in {PREDICTED_SUFFIX} or {JOURNAL_SUFFIX}; --storage chooses the file."
        )
    return Place(name, open_storage(_address(name, storage), create=True))


def _study_text(study: object) -> str:
    text = path_text(study, "study must be a name or a journal file")
    if not _NAME.fullmatch(text) and resembles_database(text):
        raise InvalidInput("The study looks like a database address, which belongs in --storage.")
    return text


def _address(name: str, storage: Address | None) -> Address:
    if isinstance(storage, BaseStorage):
        return storage
    given = "" if storage is None else checked_address(storage)
    return given or os.path.join(os.curdir, default_address(name))


def find(study: AnyPath, storage: Address | None) -> Place:
    """An existing study, by its name or by the path of a journal file that holds only it."""
    name = _study_text(study)
    if storage is None and not os.path.isfile(default_address(name)):
        if not os.path.isfile(name):
            known = [path.stem for path in STUDIES_FOLDER.glob("*" + JOURNAL_SUFFIX)]
            raise InvalidInput(_no_such_study(name, str(STUDIES_FOLDER), known))
        opened = open_storage(name, create=False)
        names = study_names(opened)
        if len(names) != 1:
            raise InvalidInput(
                f"{name} holds {len(names)} studies ({', '.join(names)}). "
                f"Name one, with --storage {name}."
            )
        return Place(names[0], opened)
    place = Place(name, open_storage(_address(name, storage), create=False))
    if place.load() is None:
        raise InvalidInput(_no_such_study(name, place.storage.address, study_names(place.storage)))
    return place


def study_names(storage: Storage) -> list[str]:
    """Without the predictions that stand beside a measured study."""
    names = optuna.get_all_study_names(storage.optuna)
    siblings = {name + PREDICTED_SUFFIX for name in names}
    return [name for name in names if name not in siblings]


def _no_such_study(name: str, where: str, known: Sequence[str]) -> str:
    closest = nearest(name, known)
    hint = f"Did you mean {closest}?" if closest else "For one kept elsewhere, give --storage."
    return f"There is no study {name!r:.80} in {where}. {hint}"


def open_measured(place: Place, problem: Problem) -> optuna.Study:
    """Creates the study, or resumes it. Predictions under its name move to its sibling."""
    with place.storage.lock():
        study = place.load()
        if study is not None and study.user_attrs["basis"] == "predicted":
            # Predictions have no way of measuring, and `store_predictions` compares the rest.
            shared = {k: v for k, v in problem.job.items() if k in study.user_attrs["job"]}
            _require_same(study, replace(problem, job=shared))
            _copy(study, place.predictions)
            optuna.delete_study(study_name=place.name, storage=place.storage.optuna)
        return _open(place, problem, problem.basis)


def _copy(study: optuna.Study, place: Place) -> None:
    """Completes a copy that was interrupted, too."""
    copy = _create(place, study.direction.name.lower(), study.user_attrs["metric"], "predicted")
    for key, value in sorted(
        study.user_attrs.items(), key=lambda item: item[0] == "format_version"
    ):
        copy.set_user_attr(key, value)
    copied = len(copy.get_trials(deepcopy=False))
    place.storage.add_trials(copy, study.get_trials(deepcopy=False)[copied:])


def store_predictions(place: Place, problem: Problem, candidates: Sequence[Candidate]) -> Place:
    """Stores them under the name, or in its sibling if a measured study has it. Returns which."""
    with place.storage.explaining_refusals(), place.storage.lock():
        study = place.load()
        if study is not None and study.user_attrs["basis"] != "predicted":
            if study.user_attrs["kind"] != problem.kind:  # the sibling compares the rest
                _require_same(study, problem)
            place = place.predictions
        study = _open(place, problem, "predicted")
        stored = study.get_trials(deepcopy=False)
        held = {settings_key(trial.user_attrs["settings"]) for trial in stored}
        known = as_before(distributions(problem.dimensions), stored)
        lacking = (each for each in candidates if settings_key(each.settings) not in held)
        place.storage.add_trials(study, [_predicted_trial(each, known) for each in lacking])
    return place


def _predicted_trial(candidate: Candidate, known: Mapping[str, Any]) -> FrozenTrial:
    params = parameters(candidate.settings, dict(known))
    runs = not candidate.reason
    status = Status.OK if runs else Status.OOM if candidate.memory_share > 1 else Status.REJECTED
    return create_trial(
        state=TrialState.COMPLETE if runs else TrialState.PRUNED,
        value=candidate.value if runs else None,
        params=params,
        distributions={name: known[name] for name in params},
        user_attrs={
            "basis": "predicted",
            "status": status.value,
            **({"reason": reason} if (reason := candidate.reason or candidate.objection) else {}),
            "settings": candidate.settings,
            "figures": candidate.figures,
        },
        # This keeps Optuna's own `best_trial` from naming one that we would not recommend.
        # Optuna reads this form of a constraint as well as its own, and its dashboard only this.
        system_attrs={"constraints": [1 if candidate.objection else 0]} if runs else None,
    )


def _open(place: Place, problem: Problem, basis: str) -> optuna.Study:
    if (study := place.load()) is not None:
        _require_same(study, problem)
        return study
    study = _create(place, problem.direction, problem.metric, basis)
    description = {
        "kind": problem.kind,
        "basis": basis,
        "metric": problem.metric,
        "job": without_secrets(problem.job),
        "hardware": problem.hardware,
        **({"files": dict(problem.files)} if problem.files else {}),
        "environment": fingerprint(),
        "format_version": FORMAT_VERSION,  # last: it marks the description as whole
    }
    for key, value in description.items():
        study.set_user_attr(key, value)
    return study


def _create(place: Place, direction: str, metric: str, basis: str) -> optuna.Study:
    study = optuna.create_study(
        study_name=place.name,
        storage=place.storage.optuna,
        direction=optuna.study.StudyDirection[direction.upper()],
        load_if_exists=True,
    )
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        study.set_metric_names([f"{metric} ({basis})"])
    return study


def _require_same(study: optuna.Study, problem: Problem) -> None:
    """A key that either side lacks counts as None, so a later release may add one that is unset."""
    stored = study.user_attrs
    if stored["kind"] != problem.kind:
        differences = [f"it was made by `autotune {stored['kind']}`"]
    else:
        before = {"direction": study.direction.name.lower(), **stored["job"], **stored["hardware"]}
        now = json.loads(
            json.dumps({"direction": problem.direction, **problem.job, **problem.hardware})
        )
        differences = list(
            _differences("", without_secrets(before), without_secrets(now), problem.derived)
        )
        files = stored.get("files", {})
        differences += [f"{f} has changed" for f in files if files[f] != problem.files.get(f)]
    if differences:
        name = study.study_name.removesuffix(PREDICTED_SUFFIX)
        raise InvalidInput(
            f"The study {name} is for another job or other hardware: "
            f"{'; '.join(differences[:6])}. Give another --study name."
        )


def _differences(name: str, before: Any, now: Any, ignored: Sequence[str]) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for key in before | now:
            inner = f"{name}.{key}" if name else key
            yield from _differences(inner, before.get(key), now.get(key), ignored)
    elif before != now and name not in ignored:
        was, becomes = ("unset" if v is None else f"{json.dumps(v):.120}" for v in (before, now))
        yield f"{name} was {was} and is now {becomes}"


def outcome_attributes(outcome: Outcome) -> dict[str, Any]:
    """What a measured trial stores of its end. The status is last, as it marks the rest whole."""
    attributes = {
        "value": outcome.value,
        "samples": list(outcome.samples),
        "figures": outcome.figures,
        "reason": outcome.reason,
        "log": outcome.log,
        "status": outcome.status.value,
    }
    return {key: value for key, value in attributes.items() if value not in (None, "", [], {})}


def outcome_from(attributes: Mapping[str, Any]) -> Outcome:
    return Outcome(
        status=Status(attributes["status"]),
        value=attributes.get("value"),
        samples=tuple(attributes.get("samples", ())),
        figures=attributes.get("figures", {}),
        reason=attributes.get("reason", ""),
        log=attributes.get("log"),
    )


def run_from(trial: FrozenTrial) -> Run | None:
    """None for a trial that was interrupted, or that its tuner never came to describe."""
    attributes = trial.user_attrs
    if "settings" not in attributes or trial.state == TrialState.FAIL:
        return None
    finished = trial.state.is_finished()
    return Run(
        number=trial.number,
        settings=attributes["settings"],
        purpose=attributes.get("purpose", ""),
        outcome=outcome_from({"value": trial.value, **attributes}) if finished else None,
    )


@dataclass(frozen=True, kw_only=True)
class Record:
    """All that a study holds, for showing, exporting and checking it."""

    name: str
    storage: str
    kind: str
    basis: str
    metric: str
    direction: str
    job: dict[str, Any]
    hardware: dict[str, Any]
    environment: dict[str, str]
    config: dict[str, Any] | None  # the answer, once there is one
    runs: list[Run]  # in a predicted study each outcome is a prediction
    predictions: list[Run]  # those in the sibling of a measured study


def read(place: Place) -> Record:
    try:
        with place.storage.explaining_refusals():
            return _read(place)
    except InvalidInput:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InvalidInput(
            f"The study {place.name} in {place.storage.address} is damaged: {error!r:.80}."
        ) from None


def _read(place: Place) -> Record:
    study = place.load()
    if study is None:
        raise InvalidInput(f"The study {place.name} is empty. Run its command again.")
    stored = study.user_attrs
    config = without_secrets(stored.get("config"))  # an earlier release stored commands as typed
    if config is not None:  # the file may have been moved since
        config["evidence"] |= {"study": place.name, "storage": place.storage.address}
    return Record(
        name=place.name,
        storage=place.storage.address,
        direction=study.direction.name.lower(),
        config=config,
        runs=_runs(study),
        predictions=_runs(place.predictions.load()),
        **{
            key: stored[key]
            for key in ("kind", "basis", "metric", "job", "hardware", "environment")
        },
    )


def _runs(study: optuna.Study | None) -> list[Run]:
    trials = study.get_trials(deepcopy=False) if study else []
    return [run for run in map(run_from, trials) if run is not None]


def store_answer(place: Place, config: Mapping[str, Any]) -> None:
    with place.storage.explaining_refusals():
        study = place.load()
        assert study is not None
        study.set_user_attr("config", config)
        place.storage.flush()
