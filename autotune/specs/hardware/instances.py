"""The cloud instances that `instance` names."""

from typing import Any

from autotune.errors import InvalidInput
from autotune.specs.inputs.files import package_data
from autotune.specs.inputs.values import fold, nearest

_PREFIXES = ("standard-", "ml.")  # with which Azure and SageMaker write the same machines


def instances() -> dict[str, dict[str, Any]]:
    return package_data("specs/hardware", "instances.yaml")


def instance_name(value: Any) -> str:
    """Returns the name as we spell it, whatever its letter case and its kind of dash."""
    wanted = fold(str(value))
    for prefix in _PREFIXES:
        wanted = wanted.removeprefix(prefix)
    for name in instances():
        if fold(name) == wanted:
            return name
    closest = nearest(wanted, instances())
    raise InvalidInput(
        f"Unknown instance {value!r:.80}. {f'Did you mean {closest}? ' if closest else ''}"
        "`autotune hardware` lists those that are known. Describe any other with --gpu, "
        "--gpus-per-node and --inter-node-gbps."
    )
