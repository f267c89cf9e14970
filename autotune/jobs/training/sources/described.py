"""The source for a model that a preset, a config.json or a shape describes."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import lcm
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.export import Export
from autotune.frameworks.profile import frameworks
from autotune.frameworks.targets import frameworks_under, program, targets, targets_in
from autotune.jobs.planning.clusters import (
    Comparison,
    cells_of,
    completed,
    refuse_trials,
    usual_sizes,
)
from autotune.jobs.planning.ranking import Ranking
from autotune.jobs.training import answer, problem
from autotune.jobs.training.advice import faster_software, nothing_fits, software_that_fits
from autotune.jobs.training.answer import comparison
from autotune.jobs.training.baseline_log import (
    anchored_to_log,
    changed_since_log,
    logged_lengths,
    with_log,
)
from autotune.jobs.training.generation import COLOCATED
from autotune.jobs.training.job import JOB_KEYS, resolve_job
from autotune.jobs.training.method import Method, UserCommand
from autotune.jobs.training.option import option_of
from autotune.jobs.training.plan import (
    MOST_PREDICTED_WHOLE,
    MOST_TO_CHOOSE_FROM,
    Option,
    Plan,
    make_plan,
)
from autotune.jobs.training.request import Request, identity, read_request
from autotune.jobs.training.search import Query, Source, Values
from autotune.jobs.training.space import UNSEARCHED
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.inputs.settings import declared
from autotune.specs.inputs.values import several
from autotune.specs.settings.budget import Budget
from autotune.specs.settings.training import Layout
from autotune.tuning.problem import Candidate, Settings
from autotune.tuning.running import Config, Predictions

# What a command is taken to do about a setting that it is not given.
_UNSET: dict[str, Any] = {
    "tp": 1,
    "tp_mode": "1d",
    "sequence_parallel": False,
    "pp": 1,
    "virtual_stages": 1,
    "cp": 1,
    "ep": 1,
    "zero": 0,
    "offload": "none",
    "recompute": "none",
    "micro_batch": 1,
}
_SHORT_SEQUENCE = 128
_WORTH_TELLING = ("tp", "pp", "zero", "recompute", "micro_batch", *COLOCATED)


class DescribedModel(Source):
    """Formulas predict every layout, and traces may check the best of them."""

    name = "model"

    def search(self, query: Query) -> Config:
        if not (places := cells_of(query.values)):
            return super().search(query)
        refuse_trials(query.options.trials or query.method.ran != "builtin")
        if query.trace:
            raise InvalidInput("Clusters are compared by formulas. To trace, name just one.")
        if query.log:
            raise InvalidInput("A log is of one cluster and one length. Name just those.")
        places = completed(places, query.values, sized=bool(query.budget.deadline))
        return _comparison(query.values, query.budget, places).run(places, query.options)

    def plan(self, query: Query) -> Plan:
        method, options = query.method, query.options
        detect = options.launcher == "local"
        request = read_request(query.values, detect)
        log = query.log if request.baseline and not changed_since_log(request) else None
        if log and (lengths := logged_lengths(request.job, log, method.trials)):
            request = read_request({**query.values, "sample_lengths": lengths}, detect)
        if isinstance(method, UserCommand):
            request = _narrowed(request, method.placeholders)
        if query.log:
            request = with_log(request, query.log, method.trials)
        job, is_ours = request.job, method.ran == "builtin"
        tries = options.trials != 0 and bool(options.trials or query.measure_if_able)
        our_trials = tries and is_ours and not method.why_no_gpus(job.cluster, options)
        # A trace runs our own code, so unasked it spares only our own trials, and only on GPUs.
        traces = our_trials and not job.on_cpu if query.trace is None else query.trace
        corrected = traces or our_trials or not is_ours
        most = MOST_TO_CHOOSE_FROM if corrected else MOST_PREDICTED_WHOLE
        plan = make_plan(request, most_whole=most)
        if request.baseline_files and not isinstance(method, UserCommand):
            plan = _within_the_files(plan, request.baseline_files)
        if traces:
            from autotune.jobs.training.traced import traced_plan

            plan = traced_plan(plan)
        return plan if our_trials else anchored_to_log(plan)

    def plan_of_winner(self, config: Values, settings: Settings, detect: bool) -> Plan:
        job = {key: config[key] for key in JOB_KEYS if key in config}
        layout = {key: settings[key] for key in declared(Layout) if key in settings}
        return make_plan(read_request(job | {"layouts": [layout]}, detect))

    def identity(self, plan: Plan) -> problem.Identity:
        return problem.Identity(plan.job.model.short_name, identity(plan.request))

    def candidates(self, plan: Plan, options: Sequence[Option], method: Method) -> list[Candidate]:
        return problem.guiding_candidates(plan, options, method.ran == "builtin")

    def evidence(self, ranking: Ranking[Option]) -> dict[str, Any]:
        plan, winner = ranking.plan, ranking.winner
        return {
            "program": program(winner.option.job, winner.option.layout).title,
            "assumptions": answer.assumptions(winner.option.job),
            "warnings": answer.model_warnings(winner.option, winner.figures),
            "comparison": comparison(plan),
            "faster_software": faster_software(plan, winner.option),
        }

    def why_no_answer(self, plan: Plan) -> str:
        return nothing_fits(plan)

    def what_meets_the_deadline(self, plan: Plan, budget: Budget) -> str | None:
        job = plan.job
        values = {**plan.request.values, "global_batch": job.global_batch}
        place = {"gpu": job.cluster.gpu.name, "gpus": job.cluster.gpus}
        return _comparison(values, budget, [place]).what_would_do(place)

    def export(self, config: Values, target: str | None) -> Export:
        # A search does not wait for these.
        from autotune.jobs.training.command_trials import command_export
        from autotune.jobs.training.config import read_config
        from autotune.jobs.training.export import export_for

        if str(target).strip().lower() != "command":
            return export_for(config, target)
        if not (command := (config.get("evidence") or {}).get("command")):
            raise InvalidInput("This search ran no command of yours. Export to a framework.")
        return command_export(*read_config(config), command)


SOURCE = DescribedModel()


class _Clusters(Comparison):
    speed = "tokens_per_second"

    def plan(self, values: Values) -> Plan:
        return make_plan(read_request(values, detect=False), best_only=True)

    def predictions(self, plan: Plan) -> Predictions:
        predictions = SOURCE.predictions(make_plan(plan.request))
        assert predictions
        return predictions

    def remedy(self, plan: Plan) -> str | None:
        return next((change.flag for change in software_that_fits(plan.request, False)), None)

    def sizes(self, cluster: Cluster) -> Sequence[int]:
        return usual_sizes(cluster)


def _comparison(values: Values, budget: Budget, places: Sequence[Values]) -> Comparison:
    """Every cell trains with the same global batch, or they would not learn the same."""
    notes = []
    if "global_batch" not in values:
        usual = resolve_job({**values, **places[0], "gpus": 1}, detect=False).global_batch
        shared = lcm(*(place.get("gpus", 1) for place in places))
        values = {**values, "global_batch": -(-usual // shared) * shared}
        notes.append(f"Global batch {values['global_batch']} sequences (--global-batch).")
    elif len(several(values["global_batch"])) > 1:
        raise InvalidInput("Clusters and lengths are compared at one global batch. Give just one.")
    return _Clusters(values, replace(budget, objective=budget.objective or "speed"), notes)


def _within_the_files(plan: Plan, record: Values) -> Plan:
    """Leaves out the layouts that the user's files cannot hold, unless they can hold none."""
    from autotune.frameworks.baseline.export import writability  # with the reader of every tool

    request, baseline = plan.request, plan.baseline
    if baseline and not (baseline.prediction.fits or request.logged):
        _ask_before_ruling_out(baseline, request, record)
    if request.listed or "framework" in record["asked"] or not record["writable"]:
        return plan
    can_hold = writability(record)
    if options := [option for option in plan.options if can_hold(option.config())]:
        return replace(plan, options=options)
    warning = "Your files cannot hold these layouts, so export to a framework and not to them."
    files = {**record, "writable": False, "warnings": [*record["warnings"], warning]}
    return replace(plan, request=replace(request, baseline_files=files))


def _ask_before_ruling_out(baseline: Option, request: Request, record: Values) -> None:
    """Raises InvalidInput if the user's run would fit, were our assumptions about it kinder."""
    job, layout, assumed = baseline.job, baseline.layout, record["assumed"]
    if "seq_len" in assumed:
        job = replace(job, seq_len=_SHORT_SEQUENCE + (job.max_completion_length or 0))
    if "recompute" in assumed:
        layout = replace(layout, recompute="full")
    if assumed and option_of(request, job, layout).prediction.fits:
        raise InvalidInput(
            "baseline: whether your run fits depends on what your files do not say. Add "
            f"{' and '.join(assumed.values())}.\n{' '.join(record['read'])}"
        )


def _narrowed(request: Request, placeholders: Collection[str]) -> Request:
    """Pins whatever the command cannot be told and the user has not pinned.

    A trial of `pp=4` through a command with no `{pp}` would measure something else under that name.
    """
    exported = targets_in(placeholders)
    if not exported:
        unreached = {key: v for key, v in UNSEARCHED.items() if key not in placeholders}
        request = replace(request, held=unreached)
    if request.listed:
        return request
    unset = _UNSET | COLOCATED if request.job.generation == "colocate" else _UNSET
    reached = {
        *placeholders,
        *(key for name in exported for key in targets()[name].carries or unset),
    }
    if "accumulation" in reached or "accumulation" in request.pins:
        reached.add("micro_batch")
    pins: dict[str, list[Any]] = {
        key: [value] for key, value in unset.items() if key not in reached
    }
    if request.baseline_files and request.baseline:
        # The user's files tell what the command does, and their pins only what it could do.
        known = {
            *unset,
            "activation_offload",
            "tp_overlap",
            "ep_overlap",
        } & request.baseline.keys()
        held = known - reached - {*request.baseline_files["asked"]}
        request = replace(
            request, pins={**request.pins, **{k: [request.baseline[k]] for k in held}}
        )
    if "framework" not in reached:
        pins["framework"] = (
            frameworks_under(exported[-1]) if exported else [_likely_framework(request, reached)]
        )
    if len(named := request.pins.get("framework", [])) == 1:
        # A framework that has only one way to shard needs no placeholder for it.
        runs = frameworks()[named[0]].runs
        pins = {key: pin for key, pin in pins.items() if pin[0] in runs.get(key, pin)}
    told = [f"{k} {pins[k][0]}" for k in _WORTH_TELLING if k in pins and k not in request.pins]
    notes = []
    if told:
        notes.append(
            "Your command has no placeholder for these, so it is taken to run with "
            f"{', '.join(told)}. Pin any that differ."
        )
    if len(pins.get("framework", ())) == 1 and "framework" not in request.pins:
        notes.append(f"Your command is taken to use {pins['framework'][0]} (--framework).")
    return replace(request, pins=pins | dict(request.pins), notes=(*request.notes, *notes))


def _likely_framework(request: Request, reached: Collection[str]) -> str:
    keys = {*reached, *request.pins}
    if "tp_mode" in keys:
        return "colossalai"
    if request.job.on_cpu:
        return "torch"
    if keys & {"tp", "pp", "cp", "ep"} and not request.job.runs_transformers:
        return "megatron"
    return "deepspeed" if keys & {"zero", "offload", "tp"} else "torch"
