"""The export targets that the profiles name, and how their exports reach a user's command."""

from collections.abc import Collection
from functools import cache
from pathlib import Path

from autotune.frameworks.base import Target
from autotune.frameworks.export import Refusal
from autotune.frameworks.logs import OTHER_READERS, Reader
from autotune.frameworks.profile import frameworks, module_of
from autotune.specs.inputs.files import write_text
from autotune.specs.settings.training import Job, Layout


@cache
def targets() -> dict[str, Target]:
    return {name: module_of(name).TARGET for each in frameworks().values() for name in each.targets}


def frameworks_under(target: str) -> list[str]:
    """Returns the frameworks that a target's export runs on, the preferred one first."""
    return [name for name, each in frameworks().items() if target in each.targets]


def refusal_of(job: Job, layout: Layout, target: str) -> str | None:
    try:
        targets()[target].export(job, layout)
    except Refusal as refusal:
        return refusal.reason
    return None


def log_readers() -> dict[str, type[Reader]]:
    """Returns them by `log_format`. A log that states its step time is trusted first."""
    found = {name: each.reader for name, each in targets().items() if each.reader}
    ordered = sorted(found.items(), key=lambda item: (not item[1].states_step_time, item[0]))
    return dict(ordered) | OTHER_READERS


@cache
def export_placeholders() -> dict[str, str]:
    """Returns the name of each placeholder's target."""
    return {
        placeholder: name
        for name, each in targets().items()
        for placeholder in (each.file_placeholder, each.flags_placeholder)
        if placeholder
    }


def targets_in(placeholders: Collection[str]) -> list[str]:
    """Returns the targets whose exports a command with these placeholders is given."""
    named = (target for name, target in export_placeholders().items() if name in placeholders)
    return list(dict.fromkeys(named))


def write_exports(
    job: Job, layout: Layout, placeholders: Collection[str], folder: Path
) -> tuple[dict[str, str | list[str]], dict[str, str]]:
    """Writes what `placeholders` need into `folder`. Returns their values, and variables to set."""
    values: dict[str, str | list[str]] = {}
    variables: dict[str, str] = {}
    folder = folder.resolve()
    for name in export_placeholders().keys() & placeholders:
        target = targets()[export_placeholders()[name]]
        export = target.export(job, layout).at(folder)
        paths = [str(write_text(folder / file, text)) for file, text in export.files.items()]
        values[name] = paths[0] if name == target.file_placeholder else target.flags(export)
        variables |= export.env
    return values, variables
