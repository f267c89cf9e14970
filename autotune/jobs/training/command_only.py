"""`search` with a command and no model: nothing is predicted, and every figure is measured."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.export import Export
from autotune.jobs.planning.slots import has_gpus, slots_for
from autotune.jobs.training.command_only_sampler import CoordinateSampler
from autotune.jobs.training.command_only_space import Space, choices, layouts, read_space
from autotune.jobs.training.command_trials import CommandTrials, command_export
from autotune.jobs.training.layout import needs_more_memory
from autotune.jobs.training.method import Method, read_method
from autotune.jobs.training.problem import in_samples_per_second
from autotune.jobs.training.trials import STEPS, WARMUP
from autotune.specs.hardware.resolve import CLUSTER_KEYS
from autotune.specs.inputs.settings import declared
from autotune.specs.inputs.values import given
from autotune.specs.models.resolve import MODEL_KEYS
from autotune.specs.settings.budget import Budget
from autotune.trials.command import Resources
from autotune.trials.context import Slot, TrialContext
from autotune.trials.outcome import Outcome
from autotune.trials.placeholders import names_in
from autotune.tuning.problem import Problem, Run, Runner, Settings
from autotune.tuning.running import Config, RunOptions, run_measured
from autotune.tuning.sampler import Sampler
from autotune.tuning.samplers.suggesting import ForeignSampler
from autotune.tuning.standings import Standing, standings, ties
from autotune.tuning.storage.studies import Record

DEFAULT_TRIALS = 12
_SEARCH_SECONDS, _TRIAL_SECONDS = 3600, 1800
_NEED_A_MODEL = ("baseline", "baseline_log", "layouts", "space", "profile", "trace")


def has_no_model(values: Mapping[str, Any]) -> bool:
    return not given(values).keys() & {*MODEL_KEYS}


def run(values: Mapping[str, Any], method: Method, options: RunOptions) -> Config:
    asked = [key for key in (*_NEED_A_MODEL, *declared(Budget)) if values.get(key)]
    if options.trials == 0 or asked:
        what = f"--{asked[0].replace('_', '-')}" if asked else "A prediction"
        raise InvalidInput(f"{what} needs a model. Name it, as in --model llama-3-8b.")
    names = method.placeholders
    space = read_space(values, names, detect=options.launcher == "local")
    chosen = choices(space, values, names)
    candidates = layouts(space, chosen, names)

    def is_larger(a: Settings, b: Settings) -> bool:
        whole = (space.run_of(each)[1].settings() | {"accumulation": 1} for each in (a, b))
        return needs_more_memory(*whole)

    sampler: Sampler = CoordinateSampler(candidates, chosen, is_larger)
    if options.sampler:
        sampler = ForeignSampler(options.sampler, candidates, None, is_larger)
    command, cluster = method.command or (), space.job.cluster.config()
    scripts = [word for word in command if word.endswith((".py", ".sh"))]
    problem = Problem(
        kind="search",
        name=PurePath((scripts or command)[0]).stem,
        job={"model": None, **space.stated, "choices": chosen, "launcher": options.launcher}
        | method.identity(),
        hardware={key: cluster[key] for key in CLUSTER_KEYS if key in cluster},
        metric="samples_per_second",
        direction="maximize",
        dimensions={key: each for key, each in chosen.items() if type(each[0]) is not tuple},
    )
    bounded = not options.trials and options.launcher == "local"
    options = options.with_defaults(
        trials=DEFAULT_TRIALS,
        timeout=_SEARCH_SECONDS if bounded else None,
        trial_timeout=_TRIAL_SECONDS,
    )
    return run_measured(
        problem,
        _runner(space, method, options),
        sampler,
        lambda runs: _answer(space, command, runs, len(candidates)),
        options,
    )


def runner_for(record: Record, options: RunOptions) -> tuple[Runner, Settings]:
    """Returns the way to measure a stored study's winner again, and its settings."""
    config = record.config or {}
    method = read_method(record.job["trial"], None, record.job["command"])
    space = _space_of(config, detect=options.launcher == "local")
    settings = {key: config[key] for key in record.job["choices"]}
    return _runner(space, method, options), settings


def export(config: Mapping[str, Any], target: str | None) -> Export:
    if target is not None and str(target).strip().lower() != "command":
        raise InvalidInput(
            f"This search had no model, so it exports only its own command, not {target}. Leave "
            "the target out, or search again with --model."
        )
    job, layout = _space_of(config, detect=False).run_of(config)
    return command_export(job, layout, config["evidence"]["command"])


def _space_of(config: Mapping[str, Any], detect: bool) -> Space:
    values = given({key: value for key, value in config.items() if key != "evidence"})
    return read_space(values, names_in(config["evidence"]["command"]), detect)


def _runner(space: Space, method: Method, options: RunOptions) -> Runner:
    launcher, cluster, asked = options.open_launcher(), space.job.cluster, method.trials
    if method.measure is not None or asked.timed_micro_batches:
        raise InvalidInput("measure and timed_micro_batches do not go with a command of your own.")
    trials = CommandTrials(
        method.command or (), launcher, asked, asked.steps or STEPS, asked.warmup or WARMUP
    )
    per_node = cluster.gpus_per_node if launcher.remote or cluster.device == "cuda" else None
    resources = Resources(ranks=cluster.gpus, ranks_per_node=per_node, device=cluster.device)
    # With no GPU on this machine, the user's command can only be reaching for another one.
    elsewhere = cluster.device == "cuda" and not (launcher.remote or has_gpus())

    def measure(settings: Settings, context: TrialContext) -> Outcome:
        job, layout = space.run_of(settings)
        return trials.measure(job, layout, replace(resources, threads=layout.threads), context)

    runner = Runner(
        measure=measure,
        slots=lambda jobs: [Slot()] * jobs if elsewhere else slots_for(launcher, jobs, resources),
        cancel=launcher.cancel,
        close=launcher.close,
    )
    return in_samples_per_second(runner, lambda each: space.run_of(each)[0].global_batch)


def _answer(space: Space, command: Sequence[str], runs: Sequence[Run], valid: int) -> Config:
    ranked = standings(runs, "maximize")
    best, ran = ranked[0], [standing.settings for standing in ranked]
    others = [
        {"settings": each.settings, "status": "ok", "figures": _figures(space, each)}
        | {"why": f"{1 - each.value / best.value:.1%} slower"}
        for each in ranked[1:]
    ]
    failed = {run.key: (run.settings, run.outcome) for run in runs if run.settings not in ran}
    others += [
        {"settings": settings, "status": end.status.value, "why": end.reason.partition("\n")[0]}
        | {"figures": {"samples_per_second": end.value} if end.value else {}}
        for settings, end in failed.values()
        if end
    ]
    job, layout = space.run_of(best.settings)
    tried = f"the fastest of the {1 + len(others)} layouts" if others else "the only layout"
    evidence = {
        "command": list(command),
        "figures": _figures(space, best),
        "alternatives": [each | {"basis": "measured"} for each in others],
        "ties": [each.settings for each in ties(ranked)],
        "why": [f"It was {tried} tried, of {valid:,} that the placeholders can carry."],
        "assumptions": list(space.notes),
        "warnings": list(best.outcomes[-1].figures.get("warnings", [])),
    }
    cluster = job.cluster.config()
    guessed = () if job.cluster.detected or job.on_cpu else ("node_memory_gib", "node_cores")
    batch = {"global_batch": job.global_batch} if space.fixed_batch else {}
    return (
        {"model": None}
        | {key: value for key, value in cluster.items() if key not in guessed}
        | space.stated
        | batch
        | {key: value for key, value in layout.settings().items() if key in space.keys}
        | {"evidence": evidence}
    )


def _figures(space: Space, standing: Standing) -> dict[str, Any]:
    job = space.run_of(standing.settings)[0]
    figures: dict[str, Any] = {
        "samples_per_second": standing.value,
        "step_seconds": job.global_batch / standing.value,
        "runs": len(standing.values),
    }
    if "seq_len" in space.stated:
        figures["tokens_per_second"] = standing.value * job.seq_len
    for key in ("peak_memory_gib", "tensor_memory_gib"):
        figures[key] = max(
            filter(None, (o.figures.get(key) for o in standing.outcomes)), default=None
        )
    return figures
