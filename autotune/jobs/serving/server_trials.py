"""Trials of a real server: our own export or the user's line, started on loopback and loaded."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from autotune.frameworks.engine_registry import MODULES, TOOLS
from autotune.frameworks.engines.deployment import knob_flags, needs_other_checkpoint
from autotune.frameworks.engines.line import flags_in, key_named, with_flags
from autotune.frameworks.engines.profile import engine
from autotune.jobs.serving.export import deployment_of, export_for, refusal_of
from autotune.jobs.serving.method import Method, engine_failure, scaled_note
from autotune.jobs.serving.plan import METRIC
from autotune.jobs.serving.planner import Option
from autotune.specs.inputs.files import write_text
from autotune.specs.settings.serving import Layout
from autotune.trials.classify import missing
from autotune.trials.command import Command, Ending, Resources, python_module
from autotune.trials.context import TrialContext
from autotune.trials.events import PREFIX, EventReader, without_events
from autotune.trials.launcher import Launcher
from autotune.trials.load import KEY_VARIABLE, PORT, Load, LoadPlan, held_loads
from autotune.trials.outcome import Outcome, Status
from autotune.trials.ranks import LOOPBACK

TRAFFIC_KEYS = ("prefix_hit_rate", "distinct_prefixes", "max_ttft_ms", "max_tpot_ms", "percentile")
_ENGINES_KEY_VARIABLES = ("VLLM_API_KEY", "LLAMA_API_KEY")
_LOAD_FIGURES = ("ttft_ms", "tpot_ms", "percentiles", "requests", "errors")


@dataclass(frozen=True)
class Server(Method):
    """It starts our export for one replica, or on a CPU for each of them."""

    name = "engine"
    ran = "server"
    # The outcomes of loads that have shared another trial's start.
    _spare: dict[Layout, Outcome] = field(default_factory=dict, kw_only=True)

    @property
    def title(self) -> str:
        return f"a real {engine(self.plan.job.engine).title} server"

    def why_unable(self, launcher: str) -> str | None:
        job, title = self.plan.job, engine(self.plan.job.engine).title
        builtin = "--benchmark builtin measures our torch decoder in its place"
        if job.engine not in MODULES:
            return f"autotune cannot start {title}; {builtin}, and --url a running server"
        if launcher == "local" and not shutil.which(program := MODULES[job.engine].PROGRAM):
            return f"{program} is not on PATH; install it, or {builtin}"
        if job.engine == "llamacpp":
            return None if job.model.gguf else f"{program} needs a GGUF file as the model"
        if job.model.source == "shape" or not job.model.hub_name:
            return f"{title} needs a model with weights, from the Hub or a folder"
        if needs_other_checkpoint(job):
            return f"{title} needs a checkpoint whose weights are in {job.precision}"
        return None

    def refusal(self, option: Option) -> str | None:
        if option.layout.replica_gpus > option.job.cluster.gpus_per_node:
            return "a trial's server runs on one node"
        return refusal_of(self.one_replica(option), option.job.engine)

    def notes(self, option: Option) -> list[str]:
        return [] if option.job.on_cpu else scaled_note(option)

    def ranks(self, option: Option) -> int:
        return option.layout.gpus if option.job.on_cpu else option.layout.replica_gpus

    def work_seconds(self, option: Option) -> float:
        return super().work_seconds(option) * (10 if option.job.request_rate else 1)

    def line(self, option: Option, folder: Path) -> list[str]:
        """Returns the words that start one replica, and writes any file that they name."""
        export = export_for(self.one_replica(option))
        for name in export.files.keys() & export.argv:
            write_text(folder / name, export.files[name])
        return export.at(folder).argv

    def measure(self, option: Option, launcher: Launcher, context: TrialContext) -> Outcome:
        job, layout = option.job, option.layout
        if spare := self._spare.pop(layout, None):
            return spare
        copies = 1 if job.on_cpu else layout.replicas  # of what is measured, in the whole layout
        others = (each.layout for each in self.plan.options if each.layout != layout)
        alike = [each for each in others if replace(each, concurrency=layout.concurrency) == layout]
        layouts = [layout, *(alike if "concurrency" in self.plan.request.space else ())]
        plan = LoadPlan(
            servers=layout.replicas // copies,
            vocab=job.architecture.vocab,
            lengths=job.lengths,
            concurrencies=[-(-e.concurrency // copies) for e in layouts if not job.request_rate],
            request_rate=job.request_rate,
            fleet_sizes=[*range(1, copies + 1)] if self.plan.sizes_fleet else [copies],
            predicted_capacity=None
            if job.on_cpu
            else option.prediction.requests_per_second / copies,
            **{key: getattr(job, key) for key in TRAFFIC_KEYS},
        )
        line = on_loopback(self.line(option, context.folder.resolve()), job.engine)
        resources = self.resources(self.ranks(option), launcher)
        loads, ending = run_loads(plan, line, launcher, context, resources)
        if ending.status is not Status.OK:
            return ending
        if job.request_rate:
            return stream_outcome(loads, plan, ending, job.output_tokens)
        outcomes = {
            each: steady_outcome(load, ending, each.concurrency / (load.concurrency or 1))
            for each, load in zip(layouts, loads, strict=False)
        }
        self._spare.update(outcomes)
        return self._spare.pop(layout)


@dataclass(frozen=True)
class OwnLine(Server):
    """It starts the user's own line, in which it changes only the flags of the layout."""

    name = "line"
    finds_its_gpus = True
    argv: Sequence[str]

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"command": list(self.argv)}

    def why_unable(self, launcher: str) -> str | None:
        return None

    def refusal(self, option: Option) -> str | None:
        copies = option.layout.attention_dp
        if option.job.engine == "trtllm" and copies != self._theirs.layout.attention_dp:
            return "trtllm-serve has no flag for attention_dp"
        return super().refusal(option)

    def line(self, option: Option, folder: Path) -> list[str]:
        return self._tuned(option, self.one_replica(option))

    def their_line(self, option: Option) -> list[str]:
        return self._tuned(option, option.exportable())

    def _tuned(self, option: Option, config: Mapping[str, Any]) -> list[str]:
        """Returns their line with each flag in which our exports of the two layouts differ."""
        job, tool = option.job, TOOLS[option.job.engine]
        old, new = (flags_in(export_for(c).argv) for c in (self._theirs.exportable(), config))
        changes: dict[str, Any] = {k: new.get(k) for k in new | old if old.get(k) != new.get(k)}
        if option is not self.plan.baseline:  # what their line leaves to the engine is now chosen
            cuts = job.engine == "vllm" and deployment_of(config).cut_length
            chosen = ("max_batch", "stage_batch", *(["max_model_len"] if cuts else []))
            keys = {name: key_named(tool, name) for name in new}
            changes |= {
                name: new[name] for name, key in keys.items() if key and key.setting in chosen
            }
        changes.pop("port", None)
        changes |= knob_flags(engine(job.engine), dict(option.layout.knobs))
        return with_flags(self.argv, changes, tool)

    @property
    def _theirs(self) -> Option:
        option = self.plan.baseline or self.plan.failing_baseline
        assert option is not None
        return option


def on_loopback(argv: Sequence[str], engine_name: str) -> list[str]:
    return with_flags(argv, {"host": LOOPBACK, "port": PORT}, TOOLS[engine_name])


def run_loads(
    plan: LoadPlan,
    line: Sequence[str],
    launcher: Launcher,
    context: TrialContext,
    resources: Resources,
) -> tuple[list[Load], Outcome]:
    """Returns the loads, and how the trial ended. That is OK if the loads can be used."""
    line = ["env", *line] if line and "=" in line[0] else line  # as a shell takes NAME=VALUE
    plan_file = write_text(context.folder.resolve() / "plan.json", json.dumps(asdict(plan)))
    keys = [flags_in(line).get("api-key"), *map(os.environ.get, _ENGINES_KEY_VARIABLES)]
    env = {} if plan.url else {KEY_VARIABLE: next((str(key) for key in keys if key), None)}
    reader, events = EventReader(), list[dict[str, Any]]()
    finished = launcher.run_command(
        Command(python_module("autotune.workloads.server_trial", str(plan_file), *line), env),
        context,
        resources,
        lambda text, stream: events.extend(filter(None, [reader.read(text)])),
        [PREFIX],
    )
    finished = replace(finished, output=without_events(finished.output))
    loads = [Load(**event) for event in events if "failed" not in event]
    warnings = []
    if finished.ending is Ending.TIMED_OUT and loads:
        warnings.append(f"Its trial {finished.detail}, so it sent fewer loads than planned.")
    elif failed := engine_failure(finished):
        return loads, failed
    if any(load.client_limited for load in loads):
        warnings.append(
            "The load client could not keep up, so the server may be faster than was measured. "
            "Give the client an idle core."
        )
    if not any(load.ttft_ms and not load.errors for load in loads):
        # A server that runs out of memory under load may only fail its requests.
        cause = engine_failure(replace(finished, ending=Ending.EXITED, exit_code=1))
        if cause and cause.status is Status.OOM:
            return loads, cause
        reasons = [event.get("failed") or event["why"] for event in events]
        if not reasons:
            return loads, missing(finished, "a load's result")
        if not (plan.url and any(load.ttft_ms for load in loads)):
            return loads, Outcome(status=Status.FAILED, reason=reasons[0], log=finished.log)
    return loads, Outcome(status=Status.OK, figures={"warnings": warnings}, log=finished.log)


def steady_outcome(load: Load, ending: Outcome, copies: float = 1.0) -> Outcome:
    """`copies` of what was measured make up the layout."""
    row = row_of(load, held=not load.why)
    return replace(
        ending,
        status=Status.FAILED if load.errors else Status.REJECTED if load.why else Status.OK,
        value=copies * load.output_tokens_per_second,
        samples=tuple(copies * each for each in load.rounds),
        figures=ending.figures | _figures(row) | {"loads": [row]},
        reason=load.why,
    )


def stream_outcome(
    loads: Sequence[Load], plan: LoadPlan, ending: Outcome, output_tokens: float
) -> Outcome:
    """Its value is the capacity of the largest fleet, in tokens a second.

    Its latencies are those of the smallest fleet that holds the rate, which has `fleet_size`
    members. If none does they are the largest fleet's, and without a rate those at the capacity.
    """
    held, wanted, most = held_loads(loads), plan.request_rate, plan.fleet_sizes[-1]
    rows = {load.rate: row_of(load, held=load in held) for load in loads}
    capacity = held[-1].rate if held else 0.0
    able = (n for n in plan.fleet_sizes if wanted and rows.get(wanted / n, {}).get("held"))
    size = next(able, None)
    own = rows.get(wanted / (size or most) if wanted else capacity) or rows[max(rows)]
    # The true capacity lies between the highest rate that was held and the next.
    bounds = [capacity, *sorted(rate for rate in rows if rate > capacity)[:1]]
    figures = {"loads": [rows[rate] for rate in sorted(rows)], "load": own, "fleet_size": size}
    return replace(
        ending,
        status=Status.OK if held else Status.REJECTED,
        value=capacity * most * output_tokens,
        samples=tuple(rate * most * output_tokens for rate in bounds if held),
        figures=ending.figures | _figures(own) | figures,
        reason="" if held else rows[min(rows)]["why"],
    )


def row_of(load: Load, *, held: bool) -> dict[str, Any]:
    """Returns a load's figures for an answer. A rate that was held was served in full."""
    row = {key: value for key, value in asdict(load).items() if value is not None}
    if held and load.rate:
        row[METRIC] *= load.rate / load.requests_per_second
        row["requests_per_second"] = load.rate
    if not held and not load.why:
        row["why"] = "a longer or a lighter load showed that the server cannot keep it up"
    return row | {"held": held}


def _figures(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key: row[key] for key in _LOAD_FIGURES if key in row}
