"""`autotune.best`."""

from typing import Any

from autotune.errors import NothingFits
from autotune.inputs.files import AnyPath
from autotune.tuning import studies


def best(study: AnyPath, storage: AnyPath | None = None) -> dict[str, Any]:
    """The config that a stored study answered with.

    Args:
        study: Its name, or the path of a journal file that holds only it.
        storage: The file or database URL that holds it, if not `studies/`.
    """
    return answer_of(read_study(study, storage))


def read_study(study: AnyPath, storage: AnyPath | None = None) -> studies.Record:
    return studies.read(studies.find(study, storage))


def answer_of(record: studies.Record) -> dict[str, Any]:
    if record.config is None:
        raise NothingFits(
            f"The study {record.name} has no answer yet, after {len(record.runs)} trials. "
            f"Its `autotune {record.kind}` command with --study {record.name} resumes it."
        )
    return record.config
