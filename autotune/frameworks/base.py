"""What the module of an export target declares, as its `TARGET`."""

from collections.abc import Callable
from dataclasses import dataclass

from autotune.frameworks.export import Export
from autotune.frameworks.logs import Reader
from autotune.specs.settings.training import Job, Layout


@dataclass(frozen=True, kw_only=True)
class Target:
    export: Callable[[Job, Layout], Export]  # raises a Refusal for what it cannot express
    suits: Callable[[Job, Layout], bool] = lambda job, layout: True  # whether it may be a default
    # In the user's own command, this placeholder becomes the path of the export's first file.
    file_placeholder: str | None = None
    # This one stands alone there, and becomes the words that `flags` takes from the export.
    flags_placeholder: str | None = None
    flags: Callable[[Export], list[str]] = lambda export: list(export.content)
    carries: tuple[str, ...] | None = None  # the settings that its placeholders pass; None is all
    reader: type[Reader] | None = None  # reads its log, under the target's name as `log_format`
