"""The source for a command with placeholders and no model. Every figure of it is measured."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod
from pathlib import PurePath
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks.export import Export
from autotune.frameworks.targets import frameworks_under, targets, targets_in
from autotune.jobs.planning.ranking import Ranking
from autotune.jobs.planning.request import Request, pinned
from autotune.jobs.training.command_trials import command_export
from autotune.jobs.training.constants import CONSTANTS
from autotune.jobs.training.job import LONGEST_DEFAULT_SEQ_LEN, _evenly_filled
from autotune.jobs.training.layout import cores_per_rank, layout_from, needs_more_memory
from autotune.jobs.training.method import UserCommand
from autotune.jobs.training.option import Option, bare_prediction
from autotune.jobs.training.plan import Plan
from autotune.jobs.training.problem import Identity
from autotune.jobs.training.rules import refusal
from autotune.jobs.training.search import Query, Source, Values
from autotune.jobs.training.sources.unknown_model import UNKNOWN_MODEL, usual_batch, usual_precision
from autotune.specs.hardware.resolve import resolve_cluster
from autotune.specs.inputs.settings import declared, stated
from autotune.specs.inputs.values import given, several
from autotune.specs.models.resolve import MODEL_KEYS
from autotune.specs.settings.budget import Budget
from autotune.specs.settings.training import Job, Layout
from autotune.trials.placeholders import names_in
from autotune.tuning.problem import Settings, settings_key
from autotune.tuning.running import Config
from autotune.tuning.sampler import Sampler
from autotune.tuning.samplers.coordinate import CoordinateSampler

DEFAULT_TRIALS = 12
_SEARCH_SECONDS, _TRIAL_SECONDS = 3600, 1800
_NEED_A_MODEL = ("baseline", "baseline_log", "layouts", "space", "profile", "trace")
MAX_LAYOUTS = 20_000
_LARGEST_MICRO_BATCH = 256  # where no global batch bounds it
# Each in the order in which a search walks them, from the plainest.
_CHOICES: dict[str, list[Any]] = {
    "zero": [0, 1, 2, 3],
    "offload": ["none", "optimizer", "full"],
    "recompute": ["none", "full"],
    "sequence_parallel": [False, True],
    "virtual_stages": [1, 2, 4],
    "compile": [False, True],
}
_DEGREES = ("tp", "pp", "cp", "ep")
_SAVE_MEMORY = ("zero", "offload", "recompute", *_DEGREES)  # at their later values


@dataclass(frozen=True)
class _Space:
    """What is known of the job, and which of its settings reach the command."""

    job: Job
    stated: dict[str, Any]  # the settings of the job that the user gave or the command takes
    keys: tuple[str, ...]  # the layout's settings that reach the command, or are pinned
    fixed_batch: bool  # otherwise a step is one micro-batch of each replica

    def option(self, settings: Settings) -> "_Unpredicted":
        own, job = stated(Layout, settings), self.job
        if not self.fixed_batch:
            dp = job.cluster.gpus // prod(own.get(key, 1) for key in ("tp", "pp", "cp"))
            job = replace(job, global_batch=max(1, dp) * own.get("micro_batch", 1))
        ep = own.pop("ep", 1)  # which no known number of experts bounds
        layout = replace(layout_from({"framework": "other"} | own, job), ep=ep)
        return _Unpredicted(job, layout, bare_prediction(0.0), space=self, chosen=settings)


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class _Unpredicted(Option):
    space: _Space
    chosen: Settings

    @property
    def value(self) -> float:
        return 1.0  # nothing tells one from another

    def figures(self) -> dict[str, Any]:
        return {}

    def rates(self, step_seconds: float) -> dict[str, float]:
        rate, seq_len = self.job.global_batch / step_seconds, self.space.stated.get("seq_len")
        tokens = {"tokens_per_second": rate * seq_len} if seq_len else {}
        return {"samples_per_second": rate, **tokens}

    def config(self) -> dict[str, Any]:
        """It holds nothing that was only guessed."""
        job, space = self.job, self.space
        guessed = () if job.cluster.detected or job.on_cpu else ("node_memory_gib", "node_cores")
        return (
            {"model": None}
            | {key: value for key, value in job.cluster.config().items() if key not in guessed}
            | space.stated
            | {key: value for key, value in self.layout.settings().items() if key in space.keys}
        )


@dataclass(frozen=True, kw_only=True)
class _Plan(Plan):
    has_predictions = False
    options: Sequence[_Unpredicted]
    command: Sequence[str]
    choices: Mapping[str, list[Any]]

    def settings(self, option: Option) -> Settings:
        assert isinstance(option, _Unpredicted)
        return option.chosen

    def trial_settings(self, option: Option) -> Settings:
        return self.settings(option)

    def find(self, settings: Mapping[str, Any]) -> Option | None:
        return self._by_settings.get(settings_key(settings))

    @cached_property
    def _by_settings(self) -> dict[str, _Unpredicted]:
        return {settings_key(option.chosen): option for option in self.options}


class NoModel(Source):
    name = "none"

    def search(self, query: Query) -> Config:
        options = query.options
        asked = [key for key in (*_NEED_A_MODEL, *declared(Budget)) if query.values.get(key)]
        if options.trials == 0 or asked:
            what = f"--{asked[0].replace('_', '-')}" if asked else "A prediction"
            raise InvalidInput(f"{what} needs a model. Name it, as in --model llama-3-8b.")
        bounded = not options.trials and options.launcher == "local"
        options = options.with_defaults(
            trials=DEFAULT_TRIALS,
            timeout=_SEARCH_SECONDS if bounded else None,
            trial_timeout=_TRIAL_SECONDS,
        )
        return super().search(replace(query, options=options))

    def plan(self, query: Query) -> Plan:
        method = query.method
        assert isinstance(method, UserCommand)
        space = _read_space(query.values, method.placeholders, query.options.launcher == "local")
        choices = _choices(space, query.values, method.placeholders)
        return _plan(_options(space, choices, method), method.command, choices)

    def plan_of_winner(self, config: Values, settings: Settings, detect: bool) -> Plan:
        option = _space_of(config, detect).option(settings)
        return _plan([option], config["evidence"]["command"], {})

    def predictions(self, plan: Plan, also: Sequence[Option] = ()) -> None:
        return None

    def identity(self, plan: Plan) -> Identity:
        assert isinstance(plan, _Plan)
        scripts = [word for word in plan.command if word.endswith((".py", ".sh"))]
        job = {"model": None, **plan.options[0].space.stated, "choices": plan.choices}
        name = PurePath((scripts or plan.command)[0]).stem
        return Identity(name, job | plan.job.cluster.config())

    def sampler(self, plan: Plan) -> Sampler:
        assert isinstance(plan, _Plan)
        return CoordinateSampler(
            [option.chosen for option in plan.options],
            plan.choices,
            lambda a, b: self.needs_more_memory(plan, a, b),
            batch="micro_batch",
            save_memory=_SAVE_MEMORY,
        )

    def needs_more_memory(self, plan: Plan, a: Settings, b: Settings) -> bool:
        whole = (plan.option(each).layout.settings() | {"accumulation": 1} for each in (a, b))
        return needs_more_memory(*whole)

    def evidence(self, ranking: Ranking[Option]) -> dict[str, Any]:
        return {"assumptions": list(ranking.plan.job.notes)}

    def export(self, config: Values, target: str | None) -> Export:
        if target is not None and str(target).strip().lower() != "command":
            raise InvalidInput(
                f"This search had no model, so it exports only its own command, not {target}. "
                "Leave the target out, or search again with --model."
            )
        option = _space_of(config, detect=False).option(dict(config))
        return command_export(option.job, option.layout, config["evidence"]["command"])


SOURCE = NoModel()


def _plan(
    options: Sequence[_Unpredicted], command: Sequence[str], choices: Mapping[str, list[Any]]
) -> _Plan:
    request = Request[Job, Layout](jobs=(options[0].space.job,), constants=CONSTANTS.load(None))
    return _Plan(request=request, options=options, command=command, choices=choices)


def _space_of(config: Values, detect: bool) -> _Space:
    return _read_space(given(config), names_in(config["evidence"]["command"]), detect)


def _read_space(values: Values, placeholders: Collection[str], detect: bool) -> _Space:
    exported = [targets()[name] for name in targets_in(placeholders)]
    needs_model = sorted({*placeholders} & {*MODEL_KEYS, "stage_layers", "lora_targets"})
    needs_model += [
        t.flags_placeholder or t.file_placeholder or "" for t in exported if not t.carries
    ]
    if needs_model:
        raise InvalidInput(
            f"{{{needs_model[0]}}} needs a model. Name it, as in --model llama-3-8b."
        )
    if "seq_len" in placeholders and "seq_len" not in values:
        raise InvalidInput("The command takes {seq_len}. Give it, as in --seq-len 2048.")
    for key in ("gpu", "gpus", "global_batch", "seq_len"):
        if len(several(values.get(key, ()))) > 1:
            raise InvalidInput(f"Comparing several values of {key} needs a model. Give just one.")
    carried = {*placeholders, *(key for target in exported for key in target.carries or ())}
    carried |= {"micro_batch"} if "accumulation" in carried else set()
    carried |= {"framework"} if exported else set()
    fixed_batch = bool(exported or {"accumulation", "global_batch"} & {*carried, *values})
    own, notes = stated(Job, values), list[str]()
    cluster = _evenly_filled(resolve_cluster(values, detect=detect), notes)
    told = {*own, *placeholders, *(["precision"] if exported else ())}
    told |= {"global_batch"} if fixed_batch else set()
    usual = {"global_batch": usual_batch(cluster), "precision": usual_precision(cluster)}
    for key in sorted(usual.keys() & (told - own.keys())):
        words = key.split("_")
        notes.append(f"{' '.join(words).capitalize()} {usual[key]} (--{'-'.join(words)}).")
    if not fixed_batch and "micro_batch" in carried:
        notes.append(
            "A step is one micro-batch of each replica, so the global batch varies with it. To "
            "hold that, give --global-batch and pass {accumulation}."
        )
    elif not fixed_batch:
        notes.append("A step counts as one sample for each replica (--global-batch).")
    own = {"seq_len": LONGEST_DEFAULT_SEQ_LEN, **usual, **own}
    job = Job(model=UNKNOWN_MODEL, cluster=cluster, notes=tuple(notes), **own)
    return _Space(
        job=job,
        stated={key: job.config[key] for key in declared(Job) if key in told},
        keys=tuple(key for key in declared(Layout) if key in carried or key in values),
        fixed_batch=fixed_batch,
    )


def _choices(space: _Space, values: Values, placeholders: Collection[str]) -> dict[str, list[Any]]:
    """Returns the values of each setting that is chosen. dp and accumulation follow from them."""
    job, exported = space.job, targets_in(placeholders)
    gpus, cores = job.cluster.gpus, cores_per_rank(job)
    sizes = range(1, min(job.global_batch, 2**16) + 1)
    usual: dict[str, list[Any]] = _CHOICES | {
        **{key: [n for n in range(1, gpus + 1) if gpus % n == 0] for key in _DEGREES},
        "micro_batch": [size for size in sizes if job.global_batch % size == 0]
        if space.fixed_batch
        else [2**n for n in range(_LARGEST_MICRO_BATCH.bit_length())],
        "threads": sorted({cores, *(2**n for n in range(cores.bit_length()))}),
        "framework": frameworks_under(exported[-1]) if exported else [],
    }
    if job.on_cpu:
        usual["offload"] = ["none"]
    if exported:  # which choose these for a model that they know
        usual |= {key: usual[key][:1] for key in ("compile", "cp") if key not in placeholders}
    found = {}
    for key in space.keys:
        if key in values:
            found[key] = pinned(declared(Layout)[key], values[key])
        elif usual.get(key):
            found[key] = usual[key]
        elif key in placeholders and key not in ("dp", "accumulation"):
            raise InvalidInput(
                f"The command takes {{{key}}}. List its values with --{key.replace('_', '-')}."
            )
    if prod(map(len, found.values())) > MAX_LAYOUTS:
        raise InvalidInput(f"The placeholders give over {MAX_LAYOUTS:,} layouts. Pin some of them.")
    return found


def _options(
    space: _Space, choices: Mapping[str, list[Any]], method: UserCommand
) -> list[_Unpredicted]:
    found, reasons = [], []
    for settings in _combinations(choices):
        try:
            option = space.option(settings)
        except InvalidInput as error:
            reasons.append(str(error).rstrip("."))
            continue
        layout = option.layout
        # What the command does about the settings that it is not given is its own affair.
        if "offload" in choices and "zero" not in choices:
            layout = replace(layout, zero=3)
        if reason := _refusal(option.job, layout) or method.refusal(option):
            reasons.append(reason)
        else:
            found.append(option)
    if not found:
        raise InvalidInput(f"No layout is valid on {space.job.cluster.gpus} GPUs: {reasons[0]}.")
    return found


def _refusal(job: Job, layout: Layout) -> str | None:
    """Any ep that divides the ranks will do, since the number of experts is unknown."""
    if (ranks := layout.shards * layout.tp) % layout.ep:
        return f"ep {layout.ep} does not divide the {ranks} GPUs of a stage"
    return refusal(job, replace(layout, ep=1))


def _combinations(chosen: Mapping[str, list[Any]]) -> Iterator[Settings]:
    for values in product(*chosen.values()):
        yield {k: list(v) if type(v) is tuple else v for k, v in zip(chosen, values, strict=True)}
