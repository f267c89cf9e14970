"""Read a space file, keeping each value as it was typed."""

import os
from pathlib import Path
from typing import Any

import yaml

from autotune.errors import InvalidInput
from autotune.specs.inputs.files import AnyPath, read_bytes, read_yaml, search_space_path
from autotune.trials.placeholders import as_text

SHIPPED = ("llama2c", "matrixmultiply", "t5")


def as_typed(text: str) -> Any:
    """A number or boolean only if a program would get the same text back.

    YAML would turn Python 3.10 into 3.1, `off` into false and 010 into 8.
    """
    for value in (True, False):
        if text == as_text(value):
            return value
    for kind in (int, float):
        try:
            if str(kind(text)) == text and text not in ("nan", "inf", "-inf"):
                return kind(text)
        except ValueError:
            continue
    return text


class _AsTypedLoader(yaml.SafeLoader):
    pass


for _kind in ("bool", "int", "float", "timestamp"):
    _AsTypedLoader.add_constructor(
        f"tag:yaml.org,2002:{_kind}", lambda loader, node: as_typed(node.value)
    )


def read_space(name: AnyPath) -> tuple[dict[str, Any], Path]:
    """The file's keys, and its path. A shipped space goes by its bare name."""
    path = Path(name).expanduser()
    if os.fspath(name) in SHIPPED and not path.is_file():
        path = search_space_path(f"{name}.yaml")
    if not isinstance(read_yaml(path), dict):  # which also names any syntax error
        raise InvalidInput(f"{name} must hold `key: value` lines, such as command and knobs.")
    document = yaml.load(read_bytes(path), _AsTypedLoader)
    return {str(key).lower(): value for key, value in document.items()}, path
