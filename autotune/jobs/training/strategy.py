"""Name a layout by its strategy: the kind of parallelism that it uses."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

from autotune.specs.inputs.settings import declared
from autotune.specs.settings.training import Layout

_OFFLOADS = declared(Layout)["offload"].choices
_FAMILIES = ("data", "offload", "chunks", *declared(Layout)["tp_mode"].choices)


@dataclass(frozen=True)
class Strategy:
    family: str  # strategies of one family differ only in degree
    degree: int
    name: str
    pins: dict[str, Any] = field(compare=False)  # one way to ask for it

    @property
    def place_in_table(self) -> tuple[int, int, str]:
        known = self.family in _FAMILIES
        return (_FAMILIES.index(self.family) if known else len(_FAMILIES), self.degree, self.name)


_PATRICKSTAR = Strategy("chunks", 0, "PatrickStar", {"framework": "patrickstar"})


def strategy_of(layout: Layout) -> Strategy:
    if layout.framework == "patrickstar":
        return _PATRICKSTAR
    ways = (layout.tp, layout.pp, layout.cp, layout.ep)
    return _strategy(layout.tp_mode, ways, layout.zero, layout.offload)


@cache
def _strategy(tp_mode: str, ways: tuple[int, ...], zero: int, offload: str) -> Strategy:
    splits = dict(zip(("tp", "pp", "cp", "ep"), ways, strict=True))
    if tp_mode != "1d":
        return tensor_strategy(tp_mode, splits["tp"])
    if offload != "none":
        return Strategy(
            "offload", _OFFLOADS.index(offload), f"{offload} offload", {"offload": offload}
        )
    used = [key for key, count in splits.items() if count > 1]
    if not used:
        name = f"ZeRO-{zero}" if zero else "data parallel"
        return Strategy("data", zero, name, splits | {"zero": zero})
    if used == ["tp"]:
        return tensor_strategy("1d", splits["tp"])
    names = {"tp": "tensor", "pp": "pipeline", "cp": "context", "ep": "expert"}
    name = " + ".join(names[key] for key in used)
    return Strategy(name, len(used), name, splits)


def tensor_strategy(mode: str, tp: int) -> Strategy:
    return Strategy(mode, tp, f"{mode} tensor, tp {tp}", {"tp_mode": mode, "tp": tp})
