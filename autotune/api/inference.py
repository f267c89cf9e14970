"""`autotune.inference`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autotune.api.best import answer_of
from autotune.api.planned import answer_by_prediction, refuse_trials, with_budget
from autotune.api.running import (
    RUN_KEYS,
    Config,
    Predictions,
    RunOptions,
    run_measured,
    run_options,
)
from autotune.errors import InvalidInput, NothingFits
from autotune.hardware.nvml import why_unavailable
from autotune.inputs.columns import IGNORED_KEYS
from autotune.inputs.values import given, reject_unknown
from autotune.problems.serving.answer import measured_answer, predicted_answer
from autotune.problems.serving.method import Method
from autotune.problems.serving.plan import PLAN_KEYS, Plan, candidate, make_plan
from autotune.problems.serving.trials import TRIAL_KEYS, choose_method
from autotune.serving.layout import LAYOUT_KEYS, needs_more_memory
from autotune.tuning.problem import Runner, Settings
from autotune.tuning.studies import Record

DEFAULT_TRIALS = 6
_MOST_STORED = 300


def inference(
    model: Any = None,
    *,
    measure: Callable[[dict[str, Any]], Any] | None = None,
    command: str | Sequence[str] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Find the fastest way to serve a model, as a flat config with its `evidence`.

    Every split, number of replicas and batch is predicted. Nothing is launched unless `trials`,
    `measure` or `command` is given; then the most promising layouts are measured.

    Args:
        model: A preset, a Hub name, or a config.json or its folder. Shape keys (`layers=`,
            `hidden=`, `heads=`, ...) may stand in for it.
        measure: Takes a config and returns its output tokens per second over all replicas, or a
            dict of `output_tokens_per_second`, `ttft_ms` and `tpot_ms`. `MemoryError` marks an OOM.
        command: Your own benchmark, with placeholders such as `{tp}` and `{max_batch}`.
        **settings: The job (`gpus`, `gpu`, `engine`, `input_tokens`, `output_tokens`,
            `max_tpot_ms`, ...), settings to pin or narrow (`concurrency=16`, `tp=[1, 2]`) and how
            to run (`trials`, `study`, ...). docs/inference.md lists them all.

    Raises:
        InvalidInput: An argument is wrong, or the pins leave no valid layout.
        NothingFits: No layout fits or keeps the latency limits, or no trial ran.
    """
    return run_inference({"model": model, **settings}, measure=measure, command=command)


def run_inference(
    values: Mapping[str, Any],
    *,
    measure: Callable[[dict[str, Any]], Any] | None = None,
    command: str | Sequence[str] | None = None,
    measure_if_able: bool = False,
) -> Config:
    """With `measure_if_able`, as on the command line, hardware that is at hand is used unasked."""
    reject_unknown(values, (*PLAN_KEYS, *RUN_KEYS, *TRIAL_KEYS, *IGNORED_KEYS))
    values = given(values)
    options = run_options(values)
    local = options.launcher == "local"
    plan = make_plan(values, detect=local)
    method = choose_method(plan, values, command, measure, remote=not local)

    asked = bool(options.trials or command) or measure is not None or "benchmark" in values
    if options.trials == 0 or not (asked or measure_if_able):
        return _predict(plan, options)
    cluster = plan.job.cluster
    needs_gpus_here = local and cluster.device == "cuda" and not command and measure is None
    obstacle = why_unavailable(cluster) if needs_gpus_here else None
    if asked:
        refuse_trials(obstacle)
    if not asked and (obstacle := obstacle or method.stands_in_because):
        return _predict(plan, options, obstacle if cluster.detected else None)
    return _measure(plan, method, options)


def runner_for(record: Record, options: RunOptions) -> tuple[Runner, Settings]:
    """The way that a study measured, and its winner's settings, for `autotune check`."""
    job, config = record.job, answer_of(record)
    if job["measured_by"] == "function":
        raise InvalidInput(f"{record.name} measured a Python function, which only you can call.")
    settings = {key: config[key] for key in LAYOUT_KEYS}
    local = options.launcher == "local"
    plan = make_plan(config | {"layouts": [settings], "profile": None}, detect=local)
    command = job.get("command")
    if local and not command and not plan.job.on_cpu and (why := why_unavailable(plan.job.cluster)):
        raise InvalidInput(f"Cannot run trials: {why}.")
    how = {"metric_regex": job["metric_regex"]} if command else {"benchmark": job["measured_by"]}
    method = choose_method(plan, how, command, None, remote=not local)
    return method.runner(options.open_launcher(), options.trial_timeout), settings


def _predictions(plan: Plan) -> Predictions:
    stored = [candidate(o, eligible=not o.fault) for o in plan.options[:_MOST_STORED]]
    return Predictions(plan.problem(), stored, predicted_answer(plan))


def _predict(plan: Plan, options: RunOptions, obstacle: str | None = None) -> Config:
    return answer_by_prediction(_predictions(plan), plan.why_no_answer, options, obstacle)


def _measure(plan: Plan, method: Method, options: RunOptions) -> Config:
    from autotune.tuning.guided import GuidedSampler  # with SciPy, which predicting need not load

    shortlist = plan.shortlist(method.can_measure)
    if not shortlist:
        raise NothingFits(plan.why_no_answer())
    sampler = GuidedSampler(
        [candidate(option) for option in shortlist],
        "maximize",
        seed=options.seed,
        needs_more_memory=needs_more_memory,
        group=plan.group,
    )
    return run_measured(
        plan.problem(launcher=options.launcher, **method.identity()),
        method.runner(options.open_launcher(), options.trial_timeout),
        sampler,
        lambda runs: measured_answer(plan, runs, method.title, method.notes),
        with_budget(options, trials=DEFAULT_TRIALS),
        _predictions(plan),
    )
