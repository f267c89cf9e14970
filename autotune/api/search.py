"""`autotune.search`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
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
from autotune.errors import InvalidInput
from autotune.hardware.nvml import why_unavailable
from autotune.inputs.columns import IGNORED_KEYS
from autotune.inputs.values import given, reject_unknown
from autotune.problems.training.advice import nothing_fits
from autotune.problems.training.answer import measured_answer, predicted_answer
from autotune.problems.training.method import TRIAL_KEYS, Method, read_method
from autotune.problems.training.narrowing import narrowed
from autotune.problems.training.plan import Option, Plan, best_of_each, make_plan
from autotune.problems.training.problem import (
    guiding_candidates,
    in_samples_per_second,
    problem_for,
    stored_candidates,
    worth_measuring,
    worth_storing,
)
from autotune.problems.training.request import REQUEST_KEYS, read_request
from autotune.training.frameworks import frameworks
from autotune.training.job import Job, resolve_job
from autotune.training.layout import needs_more_memory
from autotune.tuning.problem import Run, Runner, Settings, settings_key
from autotune.tuning.studies import Record

DEFAULT_TRIALS = 8


def search(
    model: Any = None,
    *,
    measure: Callable[[dict[str, Any]], float] | None = None,
    command: str | Sequence[str] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Find the fastest way to train a model, as a flat config with its `evidence`.

    Every valid layout is predicted. Nothing is launched unless `trials`, `measure` or `command`
    is given; then the most promising layouts are measured.

    Args:
        model: A preset, a Hub name, or a config.json or its folder. Shape keys (`layers=`,
            `hidden=`, `heads=`, ...) may stand in for it.
        measure: Takes a config and returns its seconds per step. `MemoryError` marks an OOM.
        command: Your own training command, with placeholders such as `{tp}`.
        **settings: The job (`gpus`, `gpu`, `global_batch`, `seq_len`, ...), settings to pin or
            narrow (`tp=2`, `tp=[1, 2]`, `layouts=[...]`) and how to run (`trials`, `study`, ...).
            docs/python-api.md lists them all.

    Raises:
        InvalidInput: An argument is wrong, or the pins leave no valid layout.
        NothingFits: No layout fits, or no trial ran.
    """
    return run_search({"model": model, **settings}, measure=measure, command=command)


def run_search(
    values: Mapping[str, Any],
    *,
    measure: Callable[[dict[str, Any]], float] | None = None,
    command: str | Sequence[str] | None = None,
    measure_if_able: bool = False,
) -> Config:
    """With `measure_if_able`, as on the command line, hardware that is at hand is used unasked."""
    reject_unknown(values, (*REQUEST_KEYS, *RUN_KEYS, *TRIAL_KEYS, *IGNORED_KEYS))
    values = given(values)
    options = run_options(values)
    method = read_method(values, measure, command)
    request = read_request(values, detect=options.launcher == "local")
    if method.command:
        request = narrowed(request, method.placeholders)
    plan = make_plan(request)

    asked = bool(options.trials) or not method.is_built_in
    if options.trials == 0 or not (asked or measure_if_able):
        return _predict(plan, options)
    obstacle = _hardware_obstacle(request.job, method, options)
    if asked:
        refuse_trials(obstacle)
    measurable = [] if obstacle else _measurable(plan, method)
    if measurable:
        return _measure(plan, measurable, method, options)
    if plan.winner() and not obstacle:
        able = (option for option in plan.options if option.can_win)
        firsts = best_of_each(able, lambda option: option.layout.framework)
        reasons = dict.fromkeys(filter(None, (method.obstacle(o.config()) for o in firsts)))
        obstacle = "; ".join(reasons) or "no trial can run its layouts"
        if asked:
            raise InvalidInput(f"Cannot run trials: {obstacle}. --trials 0 only predicts.")
    return _predict(plan, options, obstacle if request.job.cluster.detected else None)


def _predictions(plan: Plan, measurable: Iterable[Option] = ()) -> Predictions:
    stored, winner = worth_storing(plan, measurable), plan.winner()
    return Predictions(
        problem_for(plan, stored),
        stored_candidates(plan, stored),
        predicted_answer(plan, winner) if winner else None,
    )


def _predict(plan: Plan, options: RunOptions, obstacle: str | None = None) -> Config:
    return answer_by_prediction(_predictions(plan), lambda: nothing_fits(plan), options, obstacle)


def _measurable(plan: Plan, method: Method) -> list[Option]:
    if plan.baseline and (reason := method.obstacle(plan.baseline.config())):
        raise InvalidInput(f"Cannot measure the baseline: {reason}.")
    if method.is_built_in and not plan.request.listed:
        # A stand-in for another framework runs only where the pins leave nothing else.
        real = [o for o in plan.options if frameworks()[o.layout.framework].runs_unported]
        plan = replace(plan, options=real or plan.options)
    return worth_measuring(plan, lambda option: not method.obstacle(option.config()))


def _measure(plan: Plan, measurable: list[Option], method: Method, options: RunOptions) -> Config:
    from autotune.tuning.guided import GuidedSampler  # SciPy, which a prediction need not load

    baseline = [plan.baseline] if plan.baseline else []
    by_key = {settings_key(plan.settings(option)): option for option in baseline + measurable}
    sampler = GuidedSampler(
        guiding_candidates(plan, by_key.values()),
        "maximize",
        seed=options.seed,
        baseline=plan.settings(plan.baseline) if plan.baseline else None,
        needs_more_memory=lambda a, b: (
            all(a[key] == b[key] for key in plan.varied_job_keys) and needs_more_memory(a, b)
        ),
        group=lambda settings: settings.get("global_batch"),
    )
    runner = _runner(
        lambda settings: by_key[settings_key(settings)].config(), plan.request.job, method, options
    )

    def answer(runs: Sequence[Run]) -> Config:
        return measured_answer(plan, by_key, runs, method)

    return run_measured(
        problem_for(plan, by_key.values(), **method.identity(), launcher=options.launcher),
        runner,
        sampler,
        answer,
        with_budget(options, trials=DEFAULT_TRIALS),
        _predictions(plan, by_key.values()),
    )


def _runner(
    config_of: Callable[[Settings], Config], job: Job, method: Method, options: RunOptions
) -> Runner:
    from autotune.problems.training.trials import training_runner

    in_seconds = training_runner(
        config_of,
        job.model,
        job.cluster,
        options.open_launcher(),
        command=method.command,
        measure=method.measure,
        trial_timeout=options.trial_timeout,
        **method.tuning,
    )
    return in_samples_per_second(in_seconds, config_of)


def runner_for(record: Record, options: RunOptions) -> tuple[Runner, Settings]:
    """For `check`: the way to measure a stored study's winner again, and its settings."""
    if record.job["measured_by"] == "function":
        raise InvalidInput(
            f"The study {record.name} measured a Python function, which it cannot hold."
        )
    config = {key: value for key, value in answer_of(record).items() if key != "evidence"}
    job = resolve_job(config, detect=options.launcher == "local")
    method = read_method(record.job["trial"], None, record.job["command"])
    if obstacle := _hardware_obstacle(job, method, options):
        raise InvalidInput(f"Cannot run trials: {obstacle}.")
    settings = next(run.settings for run in record.runs if run.settings.items() <= config.items())
    return _runner(lambda settings: config, job, method, options), settings


def _hardware_obstacle(job: Job, method: Method, options: RunOptions) -> str | None:
    """The user's own command or function, like a scheduler, finds its own GPUs."""
    runs_here = method.is_built_in and options.launcher == "local"
    return why_unavailable(job.cluster) if runs_here and not job.on_cpu else None
