"""`autotune.best`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from autotune.errors import InvalidInput, NothingFits
from autotune.specs.inputs.values import AnyPath

if TYPE_CHECKING:
    from autotune.tuning.storage.studies import Address, Record


def best(study: AnyPath, storage: "Address | None" = None) -> dict[str, Any]:
    """Returns the config that a stored study answered with.

    Args:
        study: Its name, or the path of a journal file that holds only it.
        storage: The file, database URL or Optuna storage that holds it, if not `studies/`.
    """
    return answer_of(read_study(study, storage))


def read_study(study: AnyPath, storage: "Address | None" = None) -> "Record":
    from autotune.tuning.storage import studies

    return studies.read(studies.find(study, storage))


def list_studies(storage: AnyPath | None) -> list[dict[str, Any]]:
    """Those in a storage, or else in `studies/`, the latest last. Unreadable ones get a warning."""
    from autotune.tuning.storage import studies
    from autotune.tuning.storage.journal import journals, open_storage

    records = []
    for address in [storage] if storage else journals():
        with nullcontext() if storage else _skipped_if_unreadable():
            opened = open_storage(address, create=False)
            for name in studies.study_names(opened):
                with _skipped_if_unreadable():
                    if (place := studies.Place(name, opened)).load():
                        records.append(studies.read(place))
    return [
        {"study": r.name, "job": r.kind, "basis": r.basis, "trials": len(r.runs)} for r in records
    ]


@contextmanager
def _skipped_if_unreadable() -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        logging.getLogger("autotune").warning("Not listed: %s", error)


def answer_of(record: "Record") -> dict[str, Any]:
    if record.config is None:
        raise NothingFits(
            f"The study {record.name} has no answer yet, after {len(record.runs)} trials. "
            f"Its `autotune {record.kind}` command with --study {record.name} resumes it."
        )
    return record.config
