"""What a search was asked: the job, and which layouts may answer it."""

import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from autotune.costs.constants import Constants
from autotune.errors import InvalidInput
from autotune.specs.inputs.columns import IGNORED_KEYS
from autotune.specs.inputs.files import AnyPath, read_yaml
from autotune.specs.inputs.settings import Setting, declared, stated
from autotune.specs.inputs.values import given, reject_unknown, several
from autotune.specs.settings.job import BaseJob, BaseLayout
from autotune.trials.outcome import Outcome

JobT = TypeVar("JobT", bound=BaseJob)
LayoutT = TypeVar("LayoutT", bound=BaseLayout)
Values = Mapping[str, Any]
Space = dict[str, list[Any]]

MAX_LISTED_LAYOUTS = 20_000


@dataclass(frozen=True, kw_only=True)
class Request(Generic[JobT, LayoutT]):
    values: Values = field(default_factory=dict)  # the job's settings, as given
    jobs: tuple[JobT, ...]  # several where batches are compared
    pins: Mapping[str, list[Any]] = field(default_factory=dict)
    space: Space = field(default_factory=dict)
    # Lines that replace the space's, for later settings that the user's command cannot be told.
    held: Space = field(default_factory=dict)
    listed: tuple[tuple[JobT, LayoutT], ...] | None = None  # from `layouts=`
    baseline: Values | None = None  # the settings that were given for it
    logged: Outcome | None = None  # what a log of it shows, with a value in the search's metric
    baseline_files: Values | None = None  # where they were read from, if from a tool's files
    constants: Constants
    profile: AnyPath | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def job(self) -> JobT:
        return self.jobs[0]


def pinned(setting: Setting, value: Any, words: Collection[str] = ()) -> list[Any]:
    """Returns the values that a pin or a space's line allows. `words` stand beside plain values."""
    if setting.is_list:
        nested = isinstance(value, list | tuple) and all(isinstance(v, list | tuple) for v in value)
        values = value if nested and value else [value]
    else:
        values = [] if value is None else several(value)
    if not values:
        raise InvalidInput(f"{setting.name} has no values. Give at least one, or leave it out.")
    parsed = (w if (w := str(v).strip().lower()) in words else setting.parse(v) for v in values)
    return list(dict.fromkeys(parsed))


@dataclass(frozen=True, kw_only=True)
class Reader(Generic[JobT, LayoutT]):
    """Reads the layouts that the user wrote out for one kind of job."""

    job_keys: tuple[str, ...]
    layout: type[LayoutT]
    layout_from: Callable[[Values, JobT], LayoutT]

    def listed(
        self, entries: Any, jobs_for: Callable[[Values], Collection[JobT]], pins: Space
    ) -> tuple[tuple[tuple[JobT, LayoutT], ...], tuple[str, ...]]:
        """Returns the layouts, and a note on those that cannot exist.

        A pin fills in what an entry leaves out, and drops an entry that contradicts it. `jobs_for`
        gives the jobs of an entry, from the job's settings in it.
        """
        single = {key: values[0] for key, values in pins.items() if len(values) == 1}
        found, refusals = {}, []
        for index, entry in enumerate(self._entries(entries)):
            for job in jobs_for({key: entry[key] for key in self.job_keys if key in entry}):
                try:
                    layout = self.layout_from(single | entry, job)
                except InvalidInput as error:
                    refusals.append(f"layouts[{index}]: {error}")
                    continue
                if all(getattr(layout, key) in values for key, values in pins.items()):
                    found[json.dumps(job.config), layout] = (job, layout)
        if not found:
            raise InvalidInput(
                refusals[0] if refusals else "layouts holds none that the pins allow."
            )
        note = f"{len(refusals)} listed layout(s) cannot exist and are left out."
        return tuple(found.values()), (f"{note} {refusals[0]}",) if refusals else ()

    def baseline(self, value: Any, derived: Collection[str]) -> dict[str, Any]:
        """Takes a dict, text such as "tp=2,pp=2", or a YAML or JSON file.

        A whole config may be for another number of GPUs, so its `derived` settings are dropped.
        """
        if isinstance(value, str) and "=" in value and not os.path.exists(value):
            pairs = (word.partition("=") for word in value.replace(",", " ").split())
            value = {key.replace("-", "_"): text for key, _, text in pairs}
        elif isinstance(value, str | os.PathLike):
            value = read_yaml(value)
        if not isinstance(value, Mapping):
            raise InvalidInput("baseline: it must be settings, as in tp=2,pp=2, or a file of them.")
        entry = self._checked(value, "baseline")
        kept = (key for key in declared(self.layout) if key not in derived or "gpus" not in value)
        return {key: entry[key] for key in kept if key in entry}

    def _entries(self, entries: Any) -> Iterator[dict[str, Any]]:
        is_list = isinstance(entries, Collection) and not isinstance(entries, str | Mapping)
        if not is_list or not 1 <= len(entries) <= MAX_LISTED_LAYOUTS:
            raise InvalidInput(
                f'layouts must be a list of 1 to {MAX_LISTED_LAYOUTS:,} dicts, as in [{{"tp": 2}}].'
            )
        return (self._checked(entry, f"layouts[{index}]") for index, entry in enumerate(entries))

    def _checked(self, entry: Any, where: str) -> dict[str, Any]:
        try:
            if not isinstance(entry, Mapping):
                raise InvalidInput(f"it must be a dict of settings, not {entry!r:.60}.")
            reject_unknown(
                entry, (*declared(self.layout), *self.job_keys, *IGNORED_KEYS, "profile")
            )
            return given(entry) | stated(self.layout, entry)
        except InvalidInput as error:
            raise InvalidInput(f"{where}: {error}") from None
