"""The setting that asks for traces."""

from dataclasses import dataclass

from autotune.specs.inputs.settings import setting


@dataclass(frozen=True, kw_only=True)
class Tracing:
    trace: bool | None = setting(
        None,
        help="Runs the real code on this CPU, with no arithmetic, for its memory and operations. "
        "Default: only before built-in trials on GPUs.",
        switch=True,
    )
