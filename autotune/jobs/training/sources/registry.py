"""Parses a call of `search`, and hands it to its source. A source is imported only when needed."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from autotune.errors import InvalidInput
from autotune.jobs.planning.budget import read_budget
from autotune.jobs.planning.clusters import cells_of, without_lists_of_one
from autotune.jobs.training.method import Method, UserCommand, read_method
from autotune.jobs.training.request import PLAN_KEYS, in_our_words
from autotune.jobs.training.search import Query, Source
from autotune.specs.inputs.builder import names_builder
from autotune.specs.inputs.columns import IGNORED_KEYS
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.inputs.values import given, reject_unknown
from autotune.specs.models.resolve import MODEL_KEYS
from autotune.specs.settings.budget import Budget
from autotune.specs.settings.job import BaselineLog, Comparison, Knobs
from autotune.specs.settings.training import Loading, Tracing, Trials
from autotune.tuning.running import RUN_KEYS, Config, RunOptions, run_options

KEYS = (*PLAN_KEYS, *declared(Comparison, BaselineLog, Tracing, Trials, Budget), *RUN_KEYS)
_OF_OBSERVED_JOBS = tuple(declared(Knobs, Loading))
# The module that holds each `SOURCE`, by the name that an answer stores.
_MODULES = {"model": "sources.described", "module": "sources.module", "observed": "observed.source"}


def run(
    values: Mapping[str, Any],
    *,
    measure: Callable[[Any], float] | None = None,
    command: str | Sequence[str] | None = None,
    measure_if_able: bool = False,
) -> Config:
    reject_unknown(values, (*KEYS, *_OF_OBSERVED_JOBS, *IGNORED_KEYS))
    values = in_our_words(without_lists_of_one(given(values)))
    options, method = run_options(values), read_method(values, measure, command)
    if method.trials.single_rank and cells_of(values):
        raise InvalidInput("--single-rank stands in for one cluster. Name just one.")
    if _runs_as_it_stands(values, method, options):
        values.pop("baseline", None)  # the export finds its files from the command
    elif "baseline" in values and not names_builder(values.get("model")):
        from autotune.frameworks.baseline.merge import with_baseline  # every tool's reader

        values = with_baseline(values, "search", detect=options.launcher == "local")
    query = Query(
        values=values,
        method=method,
        options=options,
        budget=read_budget(values),
        trace=stated(Tracing, values).get("trace"),
        log=stated(BaselineLog, values).get("baseline_log"),
        measure_if_able=measure_if_able or bool(method.trials.single_rank),
    )
    name = _name_for(query)
    if name != "observed" and (unused := [key for key in _OF_OBSERVED_JOBS if key in values]):
        raise InvalidInput(
            f"--{unused[0].replace('_', '-')} is for your own command, which is observed. Give "
            "it after --, and leave out either its placeholders or --model."
        )
    return _named(name).search(query)


def _runs_as_it_stands(values: Mapping[str, Any], method: Method, options: RunOptions) -> bool:
    if not isinstance(method, UserCommand) or names_builder(values.get("model")):
        return False
    from autotune.jobs.training.observed.placeholders import NEED_A_MODEL, vary_layout

    needs_model = options.trials == 0 or any(map(values.get, NEED_A_MODEL))
    needs_model = needs_model or bool(method.placeholders & {*MODEL_KEYS})
    return not (vary_layout(method.placeholders) or needs_model)


def _name_for(query: Query) -> str:
    if names_builder(query.values.get("model")):
        return "module"
    has_model = bool(query.values.keys() & {*MODEL_KEYS})
    if isinstance(query.method, UserCommand) and not has_model:
        return "observed"
    return "observed" if _runs_as_it_stands(query.values, query.method, query.options) else "model"


def source_of(config: Mapping[str, Any]) -> Source:
    """Returns the source of an answer, or of an estimate."""
    return _named((config.get("evidence") or {}).get("source") or _unnamed_source(config))


def _unnamed_source(config: Mapping[str, Any]) -> str:
    """Migrates the answers of releases that stored no source, which stay as they were stored."""
    if names_builder(config.get("model")):
        return "module"
    evidence = config.get("evidence") or {}
    ran_a_command = evidence.get("kind") == "search" and "command" in evidence
    return "observed" if ran_a_command and "layers" not in config else "model"


def _named(name: str) -> Source:
    if name not in _MODULES:
        raise InvalidInput(f"This answer's source, {name!r:.40}, is unknown. Upgrade autotune.")
    source: Source = import_module(f"autotune.jobs.training.{_MODULES[name]}").SOURCE
    return source
