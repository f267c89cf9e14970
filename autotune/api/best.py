"""`autotune.best`."""

import copy
import logging
from collections import OrderedDict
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
    return printable(answer_of(read_study(study, storage)))


class _Evidence(dict[str, Any]):
    """A dict that prints only its main figures. Its copies and pickles hold no class of ours."""

    def __repr__(self) -> str:
        figures = {k: v for k, v in self.get("figures", {}).items() if isinstance(v, int | float)}
        shown = {key: self[key] for key in ("basis", "study", "warnings") if key in self}
        texts = {key: repr(value) for key, value in (shown | {"figures": figures}).items()}
        if len(figures) < len(self.get("figures", ())):
            texts["figures"] = texts["figures"].removesuffix("}") + ", ...}"
        return "{" + ", ".join(f"{key!r}: {texts.get(key, '...')}" for key in self) + "}"

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # which `torch.load` accepts


def printable(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config with evidence that prints in a few lines, where it would fill pages."""
    import yaml

    for dumper in (yaml.SafeDumper, yaml.Dumper):
        dumper.add_representer(_Evidence, yaml.SafeDumper.represent_dict)
    return config | {"evidence": _Evidence(config["evidence"])}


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
