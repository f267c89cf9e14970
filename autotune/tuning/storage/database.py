"""Studies in SQLite, PostgreSQL or another database that Optuna supports."""

import logging
import os
import re
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import sqlalchemy
from optuna import Study
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial
from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError

from autotune.errors import InvalidInput, missing_extra
from autotune.specs.inputs.files import writing
from autotune.tuning.storage.address import passwords_in, without_password
from autotune.tuning.storage.base import STUDIES_FOLDER, Storage, file_lock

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
        self._passwords = passwords_in(url)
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
            # Two tuners that create the tables at once would collide. A file that is only read
            # needs neither tables nor a lock, and its folder may be read-only.
            only_read = self._dialect == "sqlite" and not create
            with nullcontext() if only_read else self.lock():
                self.optuna = RDBStorage(url, engine_kwargs=options, skip_table_creation=only_read)
        except InvalidInput:
            raise
        # A URL that does not open may have its password in the wrong place, so it is not shown.
        except ImportError as error:
            driver = missing_extra("postgresql") if url.startswith("postgresql") else error.name
            raise InvalidInput(f"The database needs a driver: {driver}.") from None
        except Exception as error:  # each driver has its own errors for options that it rejects
            where = self.address if url.startswith("sqlite") else "the database"
            cause = self.refusal_in(error) or self._first_line(error)
            raise InvalidInput(f"Cannot open {where}: {cause}") from None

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
        if len(trials) > 100:  # Optuna has no bulk insert, and makes dozens of statements for each
            logging.getLogger("autotune").warning(
                "Storing %d predictions in the database, which takes a while.", len(trials)
            )
        super().add_trials(study, trials)

    def refusal_in(self, error: Exception) -> str | None:
        for found in (error, error.__cause__):
            if isinstance(found, DBAPIError):
                return self._first_line(found.orig)
        return super().refusal_in(error)

    def _first_line(self, error: BaseException | None) -> str:
        text = str(error)
        for password in self._passwords:
            text = text.replace(password, "***")
        return text.strip().partition("\n")[0]

    def is_outage(self, error: Exception) -> bool:
        # Optuna wraps a failed commit in an error of its own.
        outage = self.can_be_unreachable and any(
            isinstance(found, OperationalError | InterfaceError)
            for found in (error, error.__cause__)
        )
        if outage:
            self.last_outage_at = time.monotonic()
        return outage
