"""Trials that run another program: the user's own command, or an engine's benchmark."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.engine_registry import MODULES
from autotune.frameworks.engines.benchmark import (
    PRINTED,
    RESULT_FILE,
    THROUGHPUT,
    Benchmark,
    Figures,
    read_printed,
)
from autotune.frameworks.vllm.export import GPU_IN_USE
from autotune.jobs.serving.export import deployment_of, export_for, refusal_of
from autotune.jobs.serving.method import Method, traffic_notes
from autotune.jobs.serving.plan import Plan
from autotune.jobs.serving.planner import Option
from autotune.specs.inputs.files import write_text
from autotune.specs.inputs.settings import declared
from autotune.specs.models.resolve import hub_name
from autotune.specs.settings.serving import Layout, Sharding
from autotune.trials import placeholders
from autotune.trials.classify import failure, missing
from autotune.trials.command import Command, Finished, python_module
from autotune.trials.context import TrialContext
from autotune.trials.launcher import Launcher
from autotune.trials.outcome import Outcome, Status
from autotune.trials.rendezvous import NODE_PLACEHOLDERS

# Each is the path of the engine's config file for one replica.
_FILE_PLACEHOLDERS = {f"{name}_config": name for name in MODULES}
# A command of the user's may start any engine.
_ENGINE_OOM = tuple(pattern for module in MODULES.values() for pattern in module.OUT_OF_MEMORY)


@dataclass(frozen=True)
class UserCommand(Method):
    name = ran = "command"
    finds_its_gpus = True
    argv: Sequence[str]
    regex: str | None

    @property
    def title(self) -> str:
        return "your command"

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"command": list(self.argv), "metric_regex": self.regex}

    @property
    def _names(self) -> set[str]:
        return placeholders.names_in(self.argv)

    @property
    def _runs_one_replica(self) -> bool:
        return not self._names & {"replicas", "config"}

    def notes(self, option: Option) -> list[str]:
        return _scaled_note(option) if self._runs_one_replica else []

    def ranks(self, option: Option) -> int:
        return option.layout.replica_gpus if self._runs_one_replica else option.layout.gpus

    def refusal(self, option: Option) -> str | None:
        """A split that the command cannot be told of is held at the one that it must be running."""
        names, layout = self._names, option.layout
        if engines := [_FILE_PLACEHOLDERS[name] for name in names & _FILE_PLACEHOLDERS.keys()]:
            reasons = (refusal_of(self.one_replica(option), engine) for engine in engines)
            return next(filter(None, reasons), None)
        for key in () if "config" in names else Sharding._fields:
            if key not in names and self.plan.request.space.get(key, [1]) != [getattr(layout, key)]:
                return f"your command has no {{{key}}}"
        return None

    def run(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome:
        layout, folder = option.layout, context.folder.resolve()
        config = self.one_replica(option) if self._runs_one_replica else option.config()
        resources = self.resources(self.ranks(option), launcher)
        folder.mkdir(parents=True, exist_ok=True)
        values = config | NODE_PLACEHOLDERS | {"nodes": resources.nodes, "folder": folder}
        values["model"] = hub_name(config["model"]) or option.job.model.name
        if not self._names & {"concurrency", "config"}:  # so its batch is all that sets its load
            share = -(-config["concurrency"] // config["replicas"])
            values["max_batch"] = min(layout.max_batch, share)
        if "config" in self._names:
            values["config"] = write_text(folder / "config.json", json.dumps(config, indent=2))
        for name in self._names & _FILE_PLACEHOLDERS.keys():
            files = export_for(self.one_replica(option), _FILE_PLACEHOLDERS[name]).files
            (values[name],) = [write_text(folder / file, text) for file, text in files.items()]
        patterns = PRINTED | ({THROUGHPUT: (self.regex,)} if self.regex else {})
        found: Figures = {}
        finished = launcher.run_command(
            Command(placeholders.fill_all(self.argv, values), distributed=True),
            context,
            resources,
            lambda line, stream: found.update(read_printed(line, patterns)),
            [pattern for alternatives in patterns.values() for pattern in alternatives],
        )
        if failed := _engine_failure(finished):
            return failed
        if not 0 < found.get(THROUGHPUT, 0) < float("inf"):
            return missing(finished, self.regex or f"a line such as `{THROUGHPUT}: 1234`")
        return _scaled(found, layout.concurrency / config["concurrency"], finished)


@dataclass(frozen=True)
class EngineBenchmark(Method):
    name = "engine"
    ran = "server"
    sends_stream = False
    benchmark: Benchmark

    @property
    def title(self) -> str:
        return self.benchmark.title

    def notes(self, option: Option) -> list[str]:
        return _scaled_note(option) + traffic_notes(option.job)

    def ranks(self, option: Option) -> int:
        return option.layout.replica_gpus

    def refusal(self, option: Option) -> str | None:
        if option.layout.replica_gpus > option.job.cluster.gpus_per_node:
            return f"{self.title} runs on one node"
        return refusal_of(self.one_replica(option), option.job.engine)

    def run(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome:
        config, folder = self.one_replica(option), context.folder.resolve()
        deployment = deployment_of(config)
        export = export_for(config).at(folder)
        for name, text in export.files.items():
            write_text(folder / name, text)
        (folder / RESULT_FILE).unlink(missing_ok=True)
        steps = self.benchmark.steps(deployment, export, folder)
        steps_file = write_text(folder / "plan.json", json.dumps(steps._asdict()))
        finished = launcher.run_command(
            Command(python_module("autotune.workloads.engine_benchmark", str(steps_file))),
            context,
            self.resources(self.ranks(option), launcher),
        )
        if failed := _engine_failure(finished):
            return failed
        try:
            found = self.benchmark.result(folder, deployment)
        except ValueError as error:
            # A server that runs out of memory under load may only fail its requests.
            cause = _engine_failure(replace(finished, exit_code=1))
            if cause and cause.status is Status.OOM:
                return cause
            return Outcome(status=Status.FAILED, reason=str(error), log=finished.log)
        return _scaled(found, option.layout.concurrency / config["concurrency"], finished)


def checked_command(plan: Plan, command: Any) -> list[str]:
    try:
        argv = shlex.split(command) if isinstance(command, str) else [str(w) for w in command]
    except (ValueError, TypeError) as error:
        raise InvalidInput(f"The command cannot be split into words: {error}.") from None
    own = {*declared(Layout), *_FILE_PLACEHOLDERS, "config"}
    placeholders.check(argv, {*plan.job.config, *own, *NODE_PLACEHOLDERS, "nodes", "folder"})
    names = placeholders.names_in(argv)
    batch_is_fixed = any(
        len(plan.request.space.get(key, ())) == 1 for key in ("max_batch", "concurrency")
    )
    if not batch_is_fixed and not names & (own - {*Sharding._fields, "replicas"}):
        raise InvalidInput(
            "The command is not told the batch. Give it {max_batch} or {concurrency}, or pin the "
            "one that it uses with --max-batch or --concurrency."
        )
    return argv


def checked_regex(regex: str) -> str:
    try:
        groups = re.compile(regex).groups
    except (re.error, TypeError) as error:
        raise InvalidInput(f"metric_regex is not a regular expression: {error}.") from None
    if not groups:
        raise InvalidInput(r"metric_regex needs a group for the number, as in '([\d.]+) tok/s'.")
    return regex


def _engine_failure(finished: Finished) -> Outcome | None:
    outcome = failure(finished, _ENGINE_OOM)
    if outcome and GPU_IN_USE in finished.output:
        reason = "another process is using the GPU's memory"
        return replace(outcome, status=Status.TRANSIENT, reason=reason)
    return outcome


def _scaled(found: Figures, times: float, finished: Finished) -> Outcome:
    value = found[THROUGHPUT] * times
    figures = {key: each for key, each in found.items() if key != THROUGHPUT}
    return Outcome(
        status=Status.OK, value=value, samples=(value,), figures=figures, log=finished.log
    )


def _scaled_note(option: Option) -> list[str]:
    count = option.layout.replicas
    note = f"One replica was measured, and its throughput multiplied for the {count} of them."
    return [note] if count > 1 else []
