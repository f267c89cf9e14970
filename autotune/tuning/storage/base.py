"""Where studies live: a journal file or a database, either of which several tuners may share."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock
from optuna import Study
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial

from autotune.errors import InvalidInput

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

    def retry_during_outage(self, action: Callable[[], _T]) -> _T:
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


def file_lock(path: Path, purpose: str) -> FileLock:
    # Not `NAME.lock`, which is the name of Optuna's own lock on a journal.
    return FileLock(path.with_name(f".{path.name}.{purpose}"))
