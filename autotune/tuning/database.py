"""Studies in SQLite, PostgreSQL or another database that Optuna supports."""

import json
import os
import re
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

import sqlalchemy
from optuna import Study
from optuna.distributions import distribution_to_json
from optuna.storages import RDBStorage
from optuna.storages._rdb import models
from optuna.trial import FrozenTrial
from sqlalchemy.exc import InterfaceError, OperationalError
from sqlalchemy.orm import Session

from autotune.errors import InvalidInput, missing_extra
from autotune.inputs.files import writing
from autotune.tuning.storage import (
    STUDIES_FOLDER,
    Storage,
    file_lock,
    passwords_in,
    without_password,
)

# libpq's settings. Without them a cut cable, unlike a stopped server, goes unnoticed for hours.
_GIVE_UP_ON_SILENCE = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}


class Database(Storage):
    _LOCK_KEY = zlib.crc32(b"parallel-autotune")

    def __init__(self, url: str, create: bool) -> None:
        self.address = without_password(url)
        self.folder = STUDIES_FOLDER.absolute()
        self._thread_lock = threading.Lock()
        secrets = passwords_in(url)
        url = re.sub(r"^postgres(ql)?://", "postgresql+psycopg://", url)
        options: dict[str, Any] = {"pool_pre_ping": True}
        if url.startswith("postgresql"):
            options["connect_args"] = _GIVE_UP_ON_SILENCE
        try:
            self._engine = sqlalchemy.create_engine(url, **options)
            self._dialect = self._engine.dialect.name
            self.can_be_unreachable = self._dialect != "sqlite"
            if self._dialect == "sqlite":
                self._prepare_file(create)
            with self.lock():  # two tuners that create the tables at once would collide
                self.optuna = RDBStorage(url, engine_kwargs=options)
        except InvalidInput:
            raise
        except ImportError as error:
            driver = missing_extra("postgresql") if url.startswith("postgresql") else error.name
            raise InvalidInput(f"{self.address} needs a driver: {driver}.") from None
        except (sqlalchemy.exc.SQLAlchemyError, ValueError, RuntimeError) as error:
            cause = str(getattr(error, "orig", error)).strip().splitlines()[0]
            for secret in filter(None, secrets + [unquote(secret) for secret in secrets]):
                cause = cause.replace(secret, "***")
            raise InvalidInput(f"Cannot open {self.address}: {cause}") from None

    def _prepare_file(self, create: bool) -> None:
        name = self._engine.url.database
        if name in (None, "", ":memory:"):
            raise InvalidInput("A SQLite storage needs a file, as in sqlite:///studies/all.db.")
        if not create and not os.path.exists(name):
            raise InvalidInput(f"Cannot read {name}: there is no such file.")
        with writing(name) as path:
            self.folder = path.absolute().parent
            self._file = path.absolute()

    @contextmanager
    def lock(self) -> Iterator[None]:
        if self._dialect == "sqlite":
            with file_lock(self._file, "claim"):
                yield
            return
        take, release = {
            "postgresql": ("pg_advisory_lock({})", "pg_advisory_unlock({})"),
        }.get(self._dialect, ("GET_LOCK('{}', 86400)", "RELEASE_LOCK('{}')"))  # MySQL, MariaDB
        with self._thread_lock, self._engine.connect() as connection:
            connection.exec_driver_sql(f"SELECT {take.format(self._LOCK_KEY)}")
            try:
                yield
            finally:
                try:
                    connection.exec_driver_sql(f"SELECT {release.format(self._LOCK_KEY)}")
                except Exception as error:  # a lost connection has released it already
                    if not self.is_outage(error):
                        raise

    def add_trials(self, study: Study, trials: Sequence[FrozenTrial]) -> None:
        """In a few statements. Optuna makes forty for each trial, which comes to minutes."""
        study_id = self.optuna.get_study_id_from_name(study.study_name)
        with Session(self._engine) as session, session.begin():
            first = session.query(models.TrialModel).filter_by(study_id=study_id).count()
            heads = [
                models.TrialModel(
                    study_id=study_id,
                    number=number,
                    state=trial.state,
                    datetime_start=trial.datetime_start,
                    datetime_complete=trial.datetime_complete,
                )
                for number, trial in enumerate(trials, first)
            ]
            session.add_all(heads)
            session.flush()
            rows = defaultdict(list)
            for head, trial in zip(heads, trials, strict=True):
                for model, row in _rows(trial):
                    rows[model].append({"trial_id": head.trial_id, **row})
            for model, of_model in rows.items():
                session.execute(sqlalchemy.insert(model), of_model)

    def is_outage(self, error: Exception) -> bool:
        # Optuna wraps a failed commit in an error of its own.
        outage = self.can_be_unreachable and any(
            isinstance(found, OperationalError | InterfaceError)
            for found in (error, error.__cause__)
        )
        if outage:
            self.last_outage_at = time.monotonic()
        return outage


def _rows(trial: FrozenTrial) -> Iterator[tuple[type, dict[str, Any]]]:
    """What Optuna's tables hold of a finished trial that reported no steps."""
    for objective, value in enumerate(trial.values or ()):
        stored, kind = models.TrialValueModel.value_to_stored_repr(value)
        yield models.TrialValueModel, {"objective": objective, "value": stored, "value_type": kind}
    for name, distribution in trial.distributions.items():
        row: dict[str, Any] = {
            "param_name": name,
            "distribution_json": distribution_to_json(distribution),
        }
        row["param_value"] = distribution.to_internal_repr(trial.params[name])
        yield models.TrialParamModel, row
    for model, attributes in (
        (models.TrialUserAttributeModel, trial.user_attrs),
        (models.TrialSystemAttributeModel, trial.system_attrs),
    ):
        for key, value in attributes.items():
            yield model, {"key": key, "value_json": json.dumps(value)}
