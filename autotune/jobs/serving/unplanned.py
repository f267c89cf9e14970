"""Measure a server without predicting it: one that is running, or the user's line with its knobs.

Neither needs a model that we know, or features for which we have formulas.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.engine_registry import TOOLS, engine_started_by
from autotune.frameworks.engines.deployment import knob_flags
from autotune.frameworks.engines.line import value_in, with_flags
from autotune.frameworks.engines.profile import engine
from autotune.jobs.planning.request import digest, pinned
from autotune.jobs.serving.answer import measured_load
from autotune.jobs.serving.job import DEFAULT_TOKENS, workload_fields
from autotune.jobs.serving.plan import METRIC
from autotune.jobs.serving.server_trials import (
    TRAFFIC_KEYS,
    on_loopback,
    run_loads,
    steady_outcome,
    stream_outcome,
)
from autotune.jobs.serving.space import read_knobs
from autotune.specs.inputs.settings import declared, defaults, stated
from autotune.specs.inputs.shell import shell_line
from autotune.specs.inputs.values import given
from autotune.specs.settings.serving import Job, Layout, Trials
from autotune.trials import command as placeholders
from autotune.trials.command import ONE_PROCESS
from autotune.trials.context import TrialContext
from autotune.trials.launcher import Launcher
from autotune.trials.load import PORT, LoadPlan
from autotune.trials.outcome import Outcome, Status
from autotune.tuning.problem import Candidate, Problem, Run, Runner, Settings
from autotune.tuning.running import Config, RunOptions, run_measured
from autotune.tuning.standings import Standing, standings, ties

NAME = "unplanned"  # of this way of measuring, in a study
_TRAFFIC = ("input_tokens", "output_tokens", "workload", "request_rate", *TRAFFIC_KEYS)
_TRIAL_SECONDS, _SEARCH_SECONDS = 1800, 3600
_MOST_DEFAULT_TRIALS = 16


@dataclass(frozen=True, kw_only=True)
class Target:
    """The server at `url`, or the one that `command` starts, and the traffic to send it."""

    url: str | None
    command: Sequence[str]
    model: str | None
    knobs: Mapping[str, Sequence[Any]]
    concurrencies: Sequence[int]
    traffic: Mapping[str, Any]  # the settings of a job that describe its requests and limits
    lengths: Sequence[Sequence[int]]
    notes: Sequence[str]

    @cached_property
    def engine(self) -> str | None:
        return engine_started_by(self.command)

    @cached_property
    def as_it_stands(self) -> Settings | None:
        """The knobs' values in the user's line. A line with placeholders for them has none."""
        if placeholders.names_in(self.command) & self.knobs.keys():
            return None
        found = {}
        for name, values in self.knobs.items():
            own = value_in(self.command, name, TOOLS.get(self.engine or ""))
            same = (
                each for each in values if placeholders.as_text(each) == placeholders.as_text(own)
            )
            found[f"--{name}"] = next(same, own)
        return found

    @cached_property
    def choices(self) -> list[Settings]:
        names = [f"--{name}" for name in self.knobs]
        found = [dict(zip(names, each, strict=True)) for each in product(*self.knobs.values())]
        return found if self.as_it_stands in (None, *found) else [self.as_it_stands or {}, *found]

    def line(self, settings: Settings, port: str) -> list[str]:
        values = {name[2:]: value for name, value in settings.items()}
        argv = placeholders.fill_all(self.command, values | {"port": port, "model": self.model})
        if settings == self.as_it_stands:
            return argv
        flags = {k: v for k, v in values.items() if k not in placeholders.names_in(self.command)}
        flags = knob_flags(engine(self.engine), flags) if self.engine else flags
        return with_flags(argv, flags, TOOLS.get(self.engine or ""))

    def measure(self, settings: Settings, launcher: Launcher, context: TrialContext) -> Outcome:
        traffic, line = self.traffic, self.line(settings, PORT)
        plan = LoadPlan(
            url=self.url,
            model=self.model,
            lengths=self.lengths,
            concurrencies=self.concurrencies,
            **{key: traffic[key] for key in ("request_rate", *TRAFFIC_KEYS)},
        )
        line = on_loopback(line, self.engine) if self.engine else line
        loads, outcome = run_loads(plan, line, launcher, context, ONE_PROCESS)
        if outcome.status is not Status.OK:
            return outcome
        if self.concurrencies:
            each = [steady_outcome(load, outcome) for load in loads]
            outcome = max(each, key=lambda one: (one.status is Status.OK, one.value))
            rows = [one.figures["loads"][0] for one in each]
            own = {"load": outcome.figures["loads"][0], "loads": rows}
            outcome = replace(outcome, figures=outcome.figures | own)
        else:
            outcome = stream_outcome(loads, plan, outcome, traffic["output_tokens"])
        # A running server has no rival, so its figures are the answer whatever they are.
        return replace(outcome, status=Status.OK) if self.url else outcome

    def runner(self, options: RunOptions) -> Runner:
        launcher = options.open_launcher()
        if launcher.remote:
            raise InvalidInput("A server that is not planned is measured from this machine only.")

        def measure(settings: Settings, context: TrialContext) -> Outcome:
            limit = options.trial_timeout or _TRIAL_SECONDS
            context = replace(context, timeout_seconds=min(limit, context.timeout_seconds or limit))
            return self.measure(settings, launcher, context)

        return Runner(measure=measure, close=launcher.close)


def read_target(values: Mapping[str, Any], command: Sequence[str], why: str = "") -> Target:
    """`why` says what kept the line from being planned, where that was tried."""
    url, knobs, notes = stated(Trials, values).get("url"), read_knobs(values), list[str]()
    if why:
        notes.append(f"Your line is measured as it stands, since it cannot be planned ({why})")
    changing = [key for key in (*declared(Layout), "set", "baseline", "benchmark") if key in values]
    if url and (other := [key for key in changing if key != "concurrency"] or command[:1]):
        raise InvalidInput(f"url measures a server as it runs, so leave out {other[0]}.")
    placeholders.check(command, {*knobs, "port", *values.keys() & {"model"}})
    own = stated(Job, {key: values.get(key) for key in _TRAFFIC})
    own |= workload_fields(own, notes)
    if taken := [f"{key} {usual}" for key, usual in DEFAULT_TOKENS.items() if key not in own]:
        notes.append(f"Defaults: {', '.join(taken)}.")
    own = defaults(Job) | DEFAULT_TOKENS | own
    counts = (
        pinned(declared(Layout)["concurrency"], values["concurrency"])
        if "concurrency" in values
        else []
    )
    if counts and own["request_rate"]:
        raise InvalidInput("A load has either a request_rate or a concurrency. Leave one out.")
    return Target(
        url=url,
        command=command,
        model=str(values["model"]) if "model" in values else None,
        knobs=knobs,
        concurrencies=sorted(counts),
        traffic={key: own[key] for key in _TRAFFIC},
        lengths=own.get("workload_lengths") or [(own["input_tokens"], own["output_tokens"])],
        notes=notes,
    )


def run(target: Target, options: RunOptions) -> Config:
    from autotune.tuning.samplers.guided import GuidedSampler  # it loads SciPy

    if options.trials == 0:
        raise InvalidInput("Nothing is predicted of this server, so trials cannot be 0.")
    choices = target.choices
    job = {
        **target.traffic,
        "url": target.url,
        "command": list(target.command),
        "model": target.model,
        "set": {name: list(values) for name, values in target.knobs.items()},
        "concurrency": list(target.concurrencies),
        "workload_digest": digest(target.lengths),
        "measured_by": NAME,
    }
    problem = Problem(
        kind="inference",
        name=target.engine or "server",
        job=job,
        metric=METRIC,
        direction="maximize",
        dimensions={key: list(dict.fromkeys(each[key] for each in choices)) for key in choices[0]},
    )
    candidates = [Candidate(settings=each, value=1.0) for each in choices]
    sampler = GuidedSampler(candidates, "maximize", seed=options.seed, baseline=target.as_it_stands)
    options = options.with_defaults(
        trials=min(_MOST_DEFAULT_TRIALS, len(choices) + 2) if choices[1:] else 1,
        timeout=None if options.trials else _SEARCH_SECONDS,
    )
    runner = target.runner(options)
    return run_measured(problem, runner, sampler, lambda runs: _answer(target, runs), options)


def runner_for(
    job: Mapping[str, Any], config: Config, options: RunOptions
) -> tuple[Runner, Settings]:
    target = read_target(given({key: value or None for key, value in job.items()}), job["command"])
    return target.runner(options), {f"--{name}": each for name, each in config["set"].items()}


def _answer(target: Target, runs: Sequence[Run]) -> Config:
    ranked = standings(runs, "maximize")
    tied = ties(ranked) if ranked[1:] else []
    # The line stays as it stands unless another beat it by more than the noise.
    best = next((each for each in tied if each.settings == target.as_it_stands), ranked[0])
    entries = [_entry(target, each) for each in ranked]
    for run in {run.key: run for run in runs}.values():
        if run.outcome and all(run.settings != each.settings for each in ranked):
            failure = {"status": run.outcome.status, "why": run.outcome.reason.partition("\n")[0]}
            entries.append({"settings": run.settings, "basis": "measured", "figures": {}} | failure)
    winner = entries.pop(ranked.index(best))
    figures, wanted = dict(winner["figures"]), target.traffic["request_rate"]
    own = figures.pop("load")
    load = {"request_rate": wanted, "held": own["held"], "why": own["why"]}
    if not target.concurrencies:
        load = measured_load(wanted, figures["requests_per_second"], own, figures["loads"])
    evidence = {
        "ran": "server",
        "measured_with": "our load client",
        "figures": figures,
        "load": load,
        "loads": figures.pop("loads"),
        "alternatives": entries,
        "ties": [each.settings for each in (ranked[0], *tied) if tied and each is not best],
        "why": [],
        "assumptions": list(target.notes),
        "warnings": figures.pop("warnings"),
        "launch": [],
    }
    if target.command:
        line = target.line(best.settings, "8000")
        evidence |= {"server_line": line, "launch": [shell_line(line)]}
    theirs = (each for each in (winner, *entries) if each["settings"] == target.as_it_stands)
    if target.knobs and (baseline := next(theirs, None)):
        speed = baseline["figures"].get(METRIC)
        gain = speed and figures[METRIC] / speed
        evidence["baseline"] = baseline | {"gain": gain, "kept": baseline is winner}
    return {
        "url": target.url,
        "model": target.model,
        "engine": target.engine,
        **target.traffic,
        "concurrency": own.get("concurrency"),
        "set": {name[2:]: value for name, value in best.settings.items()},
        "evidence": evidence,
    }


def _entry(target: Target, standing: Standing) -> dict[str, Any]:
    outcome = standing.median_outcome
    speed = {METRIC: outcome.value, "runs": len(standing.values)}
    speed["requests_per_second"] = (outcome.value or 0) / target.traffic["output_tokens"]
    return {
        "settings": standing.settings,
        "basis": "measured",
        "status": "ok",
        "figures": {k: v for k, v in outcome.figures.items() if k != "fleet_size"} | speed,
        "why": "",
    }
