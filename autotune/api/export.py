"""`autotune.export`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from autotune.errors import InvalidInput
from autotune.specs.inputs.builder import names_builder

if TYPE_CHECKING:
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
    if is_baseline(target) and isinstance(config, Mapping):
        from autotune.frameworks.baseline.export import changed_files

        return changed_files(config).texts
    return export_for(config, target).content


def is_baseline(target: str | None) -> bool:
    return _is_named(target, "baseline")


def _is_named(target: str | None, name: str) -> bool:
    return str(target).strip().lower() == name


def _own_command(config: Mapping[str, Any]) -> "Export":
    from autotune.jobs.training.command_trials import command_export
    from autotune.jobs.training.config import read_config

    if not (command := (config.get("evidence") or {}).get("command")):
        raise InvalidInput("This search ran no command of yours. Export to a framework instead.")
    return command_export(*read_config(config), command)


def export_for(config: Mapping[str, Any], target: str | None = None) -> "Export":
    from autotune.jobs.serving import export as serving
    from autotune.jobs.training import export as training
    from autotune.jobs.training.command_only_describe import is_command_only
    from autotune.specs.inputs.values import choice

    if isinstance(config, Mapping) and is_command_only(config):
        from autotune.jobs.training import command_only

        return command_only.export(config, target)
    if not isinstance(config, Mapping) or not (config.get("engine") or config.get("framework")):
        raise InvalidInput("Only a config from `search` or `inference` can be exported.")
    if names_builder(config.get("model")):
        from autotune.jobs.training.modules import export as module

        return module.export_for(config, target)
    if "engine" not in config and _is_named(target, "command"):
        return _own_command(config)
    if "engine" not in config:
        return training.export_for(config, target)
    if target is not None:
        target = choice("target", target, dict.fromkeys((*serving.targets(), *training.targets())))
        if target not in serving.targets():
            raise InvalidInput(
                f"This is a serving config, which {target} does not take. Use {config['engine']}."
            )
    return serving.export_for(config, target)
