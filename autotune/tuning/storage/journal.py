"""The default storage, an Optuna journal file, and opening a storage by its address."""

import json
import os
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from optuna import Study
from optuna.storages import BaseStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial

from autotune.errors import InvalidInput
from autotune.specs.inputs.files import AnyPath, writing
from autotune.tuning.storage.address import checked_address, without_password
from autotune.tuning.storage.base import JOURNAL_SUFFIX, STUDIES_FOLDER, Storage, file_lock


def open_storage(address: AnyPath | BaseStorage, *, create: bool) -> Storage:
    if isinstance(address, BaseStorage):
        return _Given(address)
    text = checked_address(address)
    if "://" not in text:
        return _Journal(text, create)
    from autotune.tuning.storage.database import Database  # SQLAlchemy takes a quarter of a second

    return Database(text, create)


def journals() -> list[Path]:
    """The default storages that exist, the last written last."""
    return sorted(STUDIES_FOLDER.glob("*" + JOURNAL_SUFFIX), key=lambda path: path.lstat().st_mtime)


class _Given(Storage):
    """A storage that the caller has opened. Tuners that share it must be in this process."""

    _lock = threading.RLock()

    def __init__(self, storage: BaseStorage) -> None:
        self.optuna, self.folder = storage, STUDIES_FOLDER.absolute()
        self.address = without_password(getattr(storage, "url", type(storage).__name__))

    def lock(self) -> AbstractContextManager[Any]:
        return self._lock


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
