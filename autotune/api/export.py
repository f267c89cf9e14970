"""`autotune.export`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from autotune.errors import InvalidInput

if TYPE_CHECKING:
    from autotune.frameworks.baseline.export import ChangedFiles
    from autotune.frameworks.export import Export


def export(config: Mapping[str, Any], target: str | None = None) -> Any:
    """Returns what a framework or engine takes for a config: a dict of settings, or flags.

    The target `slurm` gives the batch script, as text. The target `baseline` gives the files that
    the search was given as its `baseline`, with the new layout in them: their texts, by name. The
    target `command` gives the words of the search's own command, with its placeholders filled in.

    Args:
        config: From `search`, `inference` or `best`.
        target: By default, the one for the config's own `framework` or `engine`.

    Raises:
        InvalidInput: The target cannot express the config. The message says why.
    """
    if isinstance(config, Mapping) and rewrites_files(config, target):
        return changed_files(config).texts
    return export_for(config, target).content


def rewrites_files(config: Mapping[str, Any], target: str | None) -> bool:
    """A server's line that was tuned is given back as words, and is no file."""
    evidence = config.get("evidence") or {}
    if target is None:  # an observed job is given back as it came
        return "observed" in evidence and "baseline" in evidence
    return str(target).strip().lower() == "baseline" and "server_line" not in evidence


def changed_files(config: Mapping[str, Any]) -> "ChangedFiles":
    if "observed" in (config.get("evidence") or {}):
        from autotune.jobs.training.observed.export import changed_files as of_source
    else:
        from autotune.frameworks.baseline.export import changed_files as of_source
    return of_source(config)


def export_for(config: Mapping[str, Any], target: str | None = None) -> "Export":
    from autotune.jobs.serving import export as serving
    from autotune.jobs.training import export as training
    from autotune.jobs.training.sources.registry import source_of
    from autotune.specs.inputs.values import choice

    if not isinstance(config, Mapping):
        raise InvalidInput("Only a config from `search` or `inference` can be exported.")
    if "engine" not in config:
        return source_of(config).export(config, target)
    is_line = "server_line" in config.get("evidence", {}) and target in ("command", "baseline")
    if target is not None and not is_line:
        target = choice("target", target, dict.fromkeys((*serving.targets(), *training.targets())))
        if target not in serving.targets():
            raise InvalidInput(
                f"This is a serving config, which {target} does not take. Use {config['engine']}."
            )
    return serving.export_for(config, target)
