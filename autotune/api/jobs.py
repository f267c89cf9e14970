"""Lead from the kind of a study to the job that made it. A job is imported only when needed."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, assert_never

from autotune.api.evidence import Kind
from autotune.reports.description import Description

if TYPE_CHECKING:
    from autotune.tuning.problem import Runner, Settings
    from autotune.tuning.running import RunOptions
    from autotune.tuning.storage.studies import Record


def runner_for(kind: Kind, record: "Record", options: "RunOptions") -> "tuple[Runner, Settings]":
    """Returns the way to measure a stored study's winner again, and that winner's settings."""
    rebuild: Callable[[Record, RunOptions], tuple[Runner, Settings]]
    match kind:
        case "search":
            from autotune.jobs.training.sources.registry import source_of

            rebuild = source_of(record.config or {}).runner_for
        case "inference":
            from autotune.jobs.serving.search import runner_for as rebuild
        case "threads":
            from autotune.jobs.threads.search import runner_for as rebuild
        case "tune":
            from autotune.jobs.tune.search import runner_for as rebuild
        case _:
            assert_never(kind)
    return rebuild(record, options)


def describe(config: Mapping[str, Any], record: "Record | None" = None) -> Description:
    """Describes an answer. With its study's `record`, the description covers the trials too."""
    kind: Kind = config["evidence"]["kind"]
    of_job: Callable[[Any, Record | None], Description]
    match kind:
        case "search" if "observed" in config["evidence"]:
            from autotune.jobs.training.observed.describe import describe as of_job
        case "search":
            from autotune.jobs.training.describe import describe as of_job
        case "inference":
            from autotune.jobs.serving.describe import describe as of_job
        case "threads":
            from autotune.jobs.threads.describe import describe as of_job
        case "tune":
            from autotune.jobs.tune.describe import describe as of_job
        case _:
            assert_never(kind)
    return of_job(config, record)


def describe_estimate(estimate: Mapping[str, Any]) -> Description:
    of_job: Callable[[Any], Description]
    if "engine" in estimate:
        from autotune.jobs.serving.describe import describe_estimate as of_job
    else:
        from autotune.jobs.training.describe import describe_estimate as of_job
    return of_job(estimate)
