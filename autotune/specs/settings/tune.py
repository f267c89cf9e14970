"""The keys of a space for `tune`, beside its command, its knobs and the `Tolerance`.

Their meaning depends on the knobs and on what is tuned, so knobs/space.py reads them together.
"""

from dataclasses import dataclass
from typing import Any

from autotune.specs.inputs.settings import setting

_RULE = "str | Callable[[dict[str, Any]], bool]"
_STEPS = "str | Sequence[Any] | Callable[[dict[str, Any]], Any]"


def _key(help: str, accepts: str) -> Any:
    return setting(None, help=help, accepts=accepts, flag=False)


@dataclass(frozen=True, kw_only=True)
class SpaceKeys:
    env: Any = _key("The command's variables, which may hold placeholders.", "Mapping[str, Any]")
    constraints: Any = _key("Rules that a setting must meet.", f"{_RULE} | Sequence[{_RULE}]")
    setup: Any = _key("Untimed work for each variant, such as a build.", _STEPS)
    before_each: Any = _key("Untimed work before each run.", _STEPS)
    metric: Any = setting(
        None,
        help="A pattern whose group is the metric, or in a file any reading. Default: wall time.",
        accepts="str | Mapping[str, Any]",
        metavar="REGEX",
    )
    direction: Any = setting(None, help="maximize or minimize the metric.", accepts="str")
    guard: Any = _key("A result that no setting may change.", "str | Mapping[str, Any]")
    default: Any = _key("The present setting, to measure the gain against.", "Mapping[str, Any]")
    by: Any = _key("A knob of which each value gets its own winner.", "str")
