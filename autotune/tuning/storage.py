"""Where studies live: a journal file or a database, either of which several tuners may share."""

import json
import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock
from optuna import Study
from optuna.storages import BaseStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial

from autotune.errors import InvalidInput
from autotune.inputs.files import AnyPath, writing
from autotune.tuning.address import checked_address

_T = TypeVar("_T")

STUDIES_FOLDER = Path("studies")
JOURNAL_SUFFIX = ".journal"
OUTAGE_PATIENCE_SECONDS = 600.0


class OutOfReach(InvalidInput):
    """A database stayed down for longer than we wait."""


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

    def add_trials(self, study: Study, trials: Sequence[FrozenTrial]) -> None:
        """Call it under the lock, while no other thread writes."""
        study.add_trials(trials)

    def flush(self) -> None:  # noqa: B027 - a database has already committed
        """Makes what has been written survive a power cut."""

    def is_outage(self, error: Exception) -> bool:
        return False

    def refusal_in(self, error: Exception) -> str | None:
        """Why a disk or a database refused to read or write, if that is what `error` says."""
        return error.strerror if isinstance(error, OSError) else None

    @contextmanager
    def explaining_refusals(self) -> Iterator[None]:
        """Reports a full disk or a read-only folder, for the study or its logs, as bad input."""
        try:
            yield
        except Exception as error:
            if self.is_outage(error) or not (cause := self.refusal_in(error)):
                raise
            raise InvalidInput(
                f"Cannot use {getattr(error, 'filename', None) or self.address}: {cause}. The "
                "trials stored so far are kept; the same command, with its --study, resumes."
            ) from None

    def patiently(self, action: Callable[[], _T]) -> _T:
        """Repeats `action` until the storage can be reached again."""
        began_at = None
        while True:
            try:
                with self.explaining_refusals():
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
    text = checked_address(address)
    if "://" not in text:
        return _Journal(text, create)
    from autotune.tuning.database import Database  # SQLAlchemy takes a quarter of a second

    return Database(text, create)


def journals() -> list[Path]:
    """The default storages that exist, the last written last."""
    return sorted(STUDIES_FOLDER.glob("*" + JOURNAL_SUFFIX), key=lambda path: path.lstat().st_mtime)


def file_lock(path: Path, purpose: str) -> FileLock:
    # Not `NAME.lock`, which is the name of Optuna's own lock on a journal.
    return FileLock(path.with_name(f".{path.name}.{purpose}"))


class _JournalBackend(JournalFileBackend):
    """Optuna's journal format, written so that `kill -9` leaves no stale lock and no torn line.

    Optuna syncs the disk for each of a trial's twenty-odd records; `flush` does it once.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._path = path
        self.write_lock = file_lock(path, "write")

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
        self._lock = file_lock(self._path, "claim")
        if create:
            with writing(address) as path:
                path.open("ab").close()
        try:
            with self._path.open("rb") as file:
                start = file.read(16)
                if create and start.startswith(b'{"op_code"'):
                    # Optuna overlooks a damaged last line only until another is written after it.
                    for line in (start + file.read()).rsplit(b"\n", 2)[-2:-1]:
                        json.loads(line)
            if start and not start.startswith(b'{"op_code"'):
                hint = f" Write sqlite:///{address}." if start.startswith(b"SQLite") else ""
                raise InvalidInput(f"{address} is not an Optuna journal file.{hint}")
            self._backend = _JournalBackend(self._path)
            self.optuna = JournalStorage(self._backend)
        except OSError as error:
            raise InvalidInput(f"Cannot read {address}: {error.strerror}.") from None
        except InvalidInput:
            raise
        except Exception:  # Optuna replays the records unchecked, so a bad one raises anything
            raise InvalidInput(
                f"{address} is damaged: one of its lines is not a record of Optuna's."
            ) from None

    def lock(self) -> AbstractContextManager[Any]:
        return self._lock.acquire(poll_interval=0.005)

    def add_trials(self, study: Study, trials: Sequence[FrozenTrial]) -> None:
        with self._backend.write_lock:
            study.add_trials(trials)

    def flush(self) -> None:
        with self._path.open("ab") as file:
            os.fsync(file.fileno())
