"""`autotune.export`."""

from collections.abc import Mapping
from typing import Any

from autotune.exporters.targets import export_for


def export(config: Mapping[str, Any], target: str | None = None) -> Any:
    """What a framework or engine takes for a config: a dict of settings, or a list of flags.

    The target `slurm` gives the batch script, as text.

    Args:
        config: From `search`, `inference` or `best`.
        target: By default, the one for the config's own `framework` or `engine`.

    Raises:
        InvalidInput: The target cannot express the config. The message says why.
    """
    return export_for(config, target).content
