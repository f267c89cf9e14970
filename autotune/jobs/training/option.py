"""A training layout with its prediction, and how much we would like to recommend it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from autotune.frameworks.profile import framework, unmaintained
from autotune.frameworks.software import software_of
from autotune.jobs.planning.plan import BaseOption, best_of_each
from autotune.jobs.training.learning import with_learned
from autotune.jobs.training.predict import Prediction, figures, predict, throughput
from autotune.jobs.training.request import Request
from autotune.jobs.training.rules import needs_porting
from autotune.specs.inputs.settings import plain
from autotune.specs.settings.training import Job, Layout
from autotune.tuning.standings import TIE_TOLERANCE

# How much faster than a safe layout a tight one must be: where tight begins, and at the limit.
_TIGHT_MUST_GAIN = (0.05, 0.25)
_OFFLOAD_MUST_GAIN = 0.1  # its speed depends on the host, which we only assume
# For a library beside torch, and again for a trainer that needs its own model code and data format.
_SETUP_MUST_GAIN = 0.02
_PLAIN_SETTINGS = {
    **dict.fromkeys(("tp", "pp", "virtual_stages", "cp", "ep"), 1),
    **dict.fromkeys(("stage_layers", "expert_tp", "dp_shard", "recompute_layers")),
    **dict.fromkeys(("offload", "recompute"), "none"),
}


class Option(BaseOption[Job, Layout, Prediction]):
    __slots__ = ()

    @property
    def value(self) -> float:
        """Samples a second."""
        return self.job.global_batch / self.prediction.step_seconds

    @property
    def merit(self) -> float:
        """Its speed, less what it must gain to be worth its risks and its set-up."""
        prediction, speed = self.prediction, self.value
        if prediction.tight:
            least, most = _TIGHT_MUST_GAIN
            speed /= 1 + least + (most - least) * prediction.tightness**2
        return speed / handicap(self.layout.framework, self.layout.offload)

    def figures(self) -> dict[str, Any]:
        return figures(self.job, self.layout, self.prediction)

    def rates(self, step_seconds: float) -> dict[str, float]:
        """Returns the figures that follow by counting from a step that was measured."""
        return {
            "parameters": self.job.architecture.parameters,
            **throughput(self.job, step_seconds),
        }

    def config(self) -> dict[str, Any]:
        """It names the software that was assumed, as well as that which the user named."""
        return BaseOption.config(self) | plain(software_of(self.job, self.layout))


def bare_prediction(step_seconds: float) -> Prediction:
    """Returns one that knows nothing of memory, for a layout that is only to be timed."""
    return Prediction(
        fits=True,
        tight=False,
        tightness=0.0,
        reason=None,
        memory_share=0.0,
        step_seconds=step_seconds,
        step_seconds_range=(step_seconds, step_seconds),
        peak_memory_gib=0.0,
        peak_memory_gib_range=(0.0, 0.0),
        tensor_memory_gib=0.0,
        host_memory_gib=0.0,
        time={},
        memory={},
        unvalidated=(),
    )


def with_memory_times(prediction: Prediction, factor: float) -> Prediction:
    least, most = prediction.peak_memory_gib_range
    return replace(
        prediction,
        peak_memory_gib=prediction.peak_memory_gib * factor,
        peak_memory_gib_range=(least * factor, most * factor),
        tensor_memory_gib=prediction.tensor_memory_gib * factor,
        memory={part: gib * factor for part, gib in prediction.memory.items()},
    )


def with_time_times(prediction: Prediction, factor: float) -> Prediction:
    low, high = prediction.step_seconds_range
    return replace(
        prediction,
        step_seconds=prediction.step_seconds * factor,
        step_seconds_range=(low * factor, high * factor),
        time={cause: seconds * factor for cause, seconds in prediction.time.items()},
    )


def predicting(option: Option, prediction: Prediction) -> Option:
    return type(option)(option.job, option.layout, prediction, option.refusal, option.profile)


def setup_steps(name: str) -> int:
    return (name != "torch") + (not framework(name).runs_transformers_models)


def handicap(name: str, offload: str) -> float:
    """Returns how many times as fast as plain torch a framework must be, to be recommended."""
    setup = 1 + _SETUP_MUST_GAIN * setup_steps(name)
    return setup * (1 + _OFFLOAD_MUST_GAIN * (offload != "none"))


def option_of(request: Request, job: Job, layout: Layout, refusal: str | None = None) -> Option:
    layout = with_learned(job, layout, request.constants)
    return Option(job, layout, predict(job, layout, request.constants), refusal, request.profile)


def preference(option: Option) -> tuple[float, float]:
    """Those that fit come first, the best leading, and then the rest, the smallest leading."""
    return -option.merit if option.prediction.fits else 0, option.prediction.memory_share


def in_order_of_choice(options: Iterable[Option]) -> list[Option]:
    """As `preference`, but among those within 1% of the best, the plainest and roomiest leads."""
    ranked = sorted(options, key=preference)
    for best in best_of_each((o for o in ranked if o.can_win), lambda option: option.job):
        least = best.merit * (1 - TIE_TOLERANCE)
        level = [o for o in ranked if o.job is best.job and o.can_win and o.merit >= least]
        chosen, place = min(level, key=_burden), ranked.index(best)
        ranked.remove(chosen)
        ranked.insert(place, chosen)
    return ranked


def _burden(option: Option) -> tuple[int, float]:
    """Returns how many special settings it uses, and then its share of the memory."""
    layout = option.layout
    special = sum(getattr(layout, key) != plain for key, plain in _PLAIN_SETTINGS.items())
    special += setup_steps(layout.framework) + (layout.zero > 2)
    return special, option.prediction.memory_share


def must_be_ported(job: Job, name: str) -> bool:
    """A preset names only an architecture, which Megatron may well have code of its own for."""
    is_checkpoint = job.model.is_hugging_face or job.lora_rank > 0
    is_foreign = is_checkpoint or (job.runs_transformers and name != "megatron")
    return is_foreign and not framework(name).runs_transformers_models


def not_recommended(request: Request, job: Job, layout: Layout) -> str | None:
    """Why a layout is not what we would recommend, unless the user asked for its kind."""
    framework_asked = layout.framework in request.pins.get("framework", ())
    asked = framework_asked if layout.tp_mode == "1d" else "tp_mode" in request.pins
    if not asked and (reason := unmaintained(layout)):
        return reason
    profile = framework(layout.framework)
    if must_be_ported(job, layout.framework) and not framework_asked:
        return f"the model would have to be ported to {profile.title}"
    return None if framework_asked else needs_porting(job, layout.framework)
