"""The placeholders through which exported settings reach the user's own command."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from autotune.exporters import launch, megatron
from autotune.exporters.base import Export
from autotune.exporters.targets import export_for, refusal_of
from autotune.inputs.files import write_text

# Each becomes the path of a target's first file.
FILE_PLACEHOLDERS = {
    "deepspeed_config": "deepspeed",
    "training_args_file": "transformers",
    "accelerate_config": "accelerate",
    "torchtitan_recipe": "torchtitan",
    "torch_config": "torch",
    "colossalai_config": "colossalai",
    "patrickstar_config": "patrickstar",
}
# Each stands alone in a command, and becomes the flags that follow the script.
FLAG_PLACEHOLDERS = {
    "training_args": "transformers",
    "megatron_args": "megatron",
    "megatron_deepspeed_args": "megatron-deepspeed",
}
PLACEHOLDERS = FILE_PLACEHOLDERS | FLAG_PLACEHOLDERS


def unexportable(config: Mapping[str, Any], names: Iterable[str]) -> str | None:
    """Why a command with these placeholders cannot be given this layout."""
    targets = sorted({PLACEHOLDERS[name] for name in names if name in PLACEHOLDERS})
    return next(filter(None, (refusal_of(config, target) for target in targets)), None)


def write_exports(
    config: Mapping[str, Any], names: Iterable[str], folder: Path
) -> tuple[dict[str, str | list[str]], dict[str, str]]:
    """Writes what `names` need into `folder`. Returns their values, and variables to set."""
    values: dict[str, str | list[str]] = {}
    variables: dict[str, str] = {}
    folder = folder.resolve()
    for name in set(names) & set(PLACEHOLDERS):
        export = export_for(config, PLACEHOLDERS[name]).at(folder)
        paths = [str(write_text(folder / file, text)) for file, text in export.files.items()]
        values[name] = paths[0] if name in FILE_PLACEHOLDERS else _script_flags(export)
        variables |= export.env
    return values, variables


def _script_flags(export: Export) -> list[str]:
    if isinstance(export.content, list):
        return export.content  # without the mock data of its launch line
    script = launch.SCRIPT if launch.SCRIPT in export.argv else megatron.SCRIPT
    return export.argv[export.argv.index(script) + 1 :]
