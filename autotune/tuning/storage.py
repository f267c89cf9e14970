"""Where studies live: a journal file or a database, either of which several tuners may share."""

import json
import logging
import os
import re
import threading
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from filelock import FileLock
from optuna.storages import BaseStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend

from autotune.errors import InvalidInput
from autotune.inputs.files import AnyPath, writing

_T = TypeVar("_T")

STUDIES_FOLDER = Path("studies")
JOURNAL_SUFFIX = ".journal"
OUTAGE_PATIENCE_SECONDS = 600.0
# libpq's settings. Without them a cut cable, unlike a stopped server, goes unnoticed for hours.
_GIVE_UP_ON_SILENCE = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}
_URL_PASSWORD = re.compile(r"(?<=://)([^:/@]*):(.*)(?=@)")
_QUERY_PASSWORD = re.compile(r"(?<=[?&])(?:ssl)?(?:password|passwd|pwd)=([^&]*)&?", re.IGNORECASE)


class OutOfReach(InvalidInput):
    """A database stayed down for longer than we wait."""


def without_password(address: str) -> str:
    """The URL as it may be shown and stored. libpq then takes the password from PGPASSWORD."""
    if "://" not in address:
        return address
    return _URL_PASSWORD.sub(r"\1", _QUERY_PASSWORD.sub("", address).rstrip("?&"))


class Storage(ABC):
    address: str  # free of passwords
    optuna: BaseStorage
    folder: Path  # holds a folder of logs for each study
    can_be_unreachable = False
    patience_seconds = OUTAGE_PATIENCE_SECONDS
    last_outage_at = float("-inf")  # on the monotonic clock

    @abstractmethod
    def lock(self) -> AbstractContextManager[Any]:
        """Excludes every other thread and tuner. The lock of one that dies is released."""

    def many_writes(self) -> AbstractContextManager[Any]:
        """Makes a burst of writes cheaper. No other thread may use the storage meanwhile."""
        return nullcontext()

    def flush(self) -> None:  # noqa: B027 - a database has already committed
        """Makes what has been written survive a power cut."""

    def is_outage(self, error: Exception) -> bool:
        return False

    def patiently(self, action: Callable[[], _T]) -> _T:
        """Repeats `action` until the storage can be reached again."""
        began_at = None
        while True:
            try:
                return action()
            except Exception as error:
                if not self.is_outage(error):
                    raise
            if began_at is None and self.patience_seconds:
                logging.getLogger("autotune").warning("Waiting for %s to answer.", self.address)
            began_at = began_at or time.monotonic()
            if time.monotonic() >= began_at + self.patience_seconds:
                raise OutOfReach(
                    f"{self.address} is still out of reach. Finished trials are kept in "
                    f"{self.folder}; the same command, with its --study, resumes."
                )
            time.sleep(0.5)


def open_storage(address: AnyPath, *, create: bool) -> Storage:
    if not isinstance(address, str | os.PathLike):
        raise InvalidInput(f"storage must be a file or a database URL, not {address!r:.60}.")
    text = os.fspath(address)
    return _Database(text, create) if "://" in text else _Journal(text, create)


def journals() -> list[Path]:
    """The default storages that exist, the last written last."""
    return sorted(STUDIES_FOLDER.glob("*" + JOURNAL_SUFFIX), key=lambda path: path.stat().st_mtime)


def _file_lock(path: Path, purpose: str) -> FileLock:
    # Not `NAME.lock`, which is the name of Optuna's own lock on a journal.
    return FileLock(path.with_name(f".{path.name}.{purpose}"))


class _JournalBackend(JournalFileBackend):
    """Optuna's journal format, written so that `kill -9` leaves no stale lock and no torn line.

    Optuna syncs the disk for each of a trial's twenty-odd records; `flush` does it once.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._path = path
        self.write_lock = _file_lock(path, "write")

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        lines = "".join(json.dumps(log, separators=(",", ":")) + "\n" for log in logs)
        with self.write_lock.acquire(poll_interval=0.002), self._path.open("r+b") as file:
            if file.seek(0, os.SEEK_END):
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":
                    file.seek(0)
                    file.truncate(file.seek(file.read().rfind(b"\n") + 1))
            file.write(lines.encode())


class _Journal(Storage):
    def __init__(self, address: str, create: bool) -> None:
        self._path = Path(address).expanduser().absolute()
        self.address = str(self._path)
        self.folder = self._path.parent
        self._lock = _file_lock(self._path, "claim")
        if create:
            with writing(address) as path:
                path.open("ab").close()
        try:
            with self._path.open("rb") as file:
                start = file.read(16)
            if start and not start.startswith(b'{"op_code"'):
                hint = f" Write sqlite:///{address}." if start.startswith(b"SQLite") else ""
                raise InvalidInput(f"{address} is not an Optuna journal file.{hint}")
            self._backend = _JournalBackend(self._path)
            self.optuna = JournalStorage(self._backend)
        except OSError as error:
            raise InvalidInput(f"Cannot read {address}: {error.strerror}.") from None
        except json.JSONDecodeError:
            raise InvalidInput(f"{address} is damaged: one of its lines is not JSON.") from None

    def lock(self) -> AbstractContextManager[Any]:
        return self._lock.acquire(poll_interval=0.005)

    def many_writes(self) -> AbstractContextManager[Any]:
        return self._backend.write_lock

    def flush(self) -> None:
        with self._path.open("ab") as file:
            os.fsync(file.fileno())


class _Database(Storage):
    _LOCK_KEY = zlib.crc32(b"parallel-autotune")

    def __init__(self, url: str, create: bool) -> None:
        import sqlalchemy  # a quarter of a second, which a journal need not pay
        from optuna.storages import RDBStorage

        self.address = without_password(url)
        self.folder = STUDIES_FOLDER.absolute()
        self._thread_lock = threading.Lock()
        secrets = [match[2] for match in _URL_PASSWORD.finditer(_QUERY_PASSWORD.sub("", url))]
        if any("@" in secret for secret in secrets):
            raise InvalidInput(f"The password for {self.address} holds an @. Write it as %40.")
        secrets += _QUERY_PASSWORD.findall(url)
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
            remedy = "the `postgresql` extra" if url.startswith("postgresql") else error.name
            raise InvalidInput(f"{self.address} needs a driver. Install {remedy}.") from None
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
            with _file_lock(self._file, "claim"):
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

    def is_outage(self, error: Exception) -> bool:
        from sqlalchemy.exc import InterfaceError, OperationalError

        # Optuna wraps a failed commit in an error of its own.
        outage = self.can_be_unreachable and any(
            isinstance(found, OperationalError | InterfaceError)
            for found in (error, error.__cause__)
        )
        if outage:
            self.last_outage_at = time.monotonic()
        return outage
