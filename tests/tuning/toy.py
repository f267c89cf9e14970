"""A small problem with a known answer, for testing the loop without any domain."""

from autotune.trials.context import Slot
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Candidate, Problem, Runner
from autotune.tuning.running import Predictions, run_measured, run_options
from autotune.tuning.samplers.guided import GuidedSampler
from autotune.tuning.standings import standings, ties

SIZES = (1, 2, 4, 8)
KINDS = ("a", "b", "c")


def predicted(settings):
    return 100 + settings["size"] - 2 * KINDS.index(settings["kind"])


def candidates():
    grid = [{"size": size, "kind": kind} for size in SIZES for kind in KINDS]
    return [Candidate(settings=s, value=predicted(s), memory_share=s["size"] / 10) for s in grid]


def problem(**job):
    return Problem(
        kind="search",
        name="toy",
        job={"model": "toy", **job},
        hardware={"gpu": "none"},
        metric="speed",
        direction="maximize",
        dimensions={"size": SIZES, "kind": KINDS},
    )


def predictions(**job):
    return Predictions(problem(**job), candidates(), {"size": 8, "kind": "a", "evidence": {}})


def ok(value):
    return Outcome(status=Status.OK, value=value)


def search(measure, *, job=None, sampler=None, **options):
    def answer(runs):
        ranked = standings(runs, "maximize")
        return ranked[0].settings | {"evidence": {"ties": [s.settings for s in ties(ranked)]}}

    runner = Runner(measure=measure, slots=lambda jobs: [Slot()] * jobs)
    sampler = sampler or GuidedSampler(candidates(), "maximize")
    job = job or {}
    return run_measured(
        problem(**job), runner, sampler, answer, run_options(options), predictions(**job)
    )
