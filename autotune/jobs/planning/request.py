"""What a search was asked, how a config is read back, and what must be the same to resume."""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import MISSING, dataclass, field
from typing import Any, Generic, TypeVar

from autotune.costs.constants import Constants
from autotune.errors import InvalidInput
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.hardware.resolve import cluster_of_config
from autotune.specs.inputs.columns import IGNORED_KEYS
from autotune.specs.inputs.files import AnyPath, read_yaml
from autotune.specs.inputs.settings import Setting, declared, defaults, stated
from autotune.specs.inputs.values import given, reject_unknown, several
from autotune.specs.models.resolve import model_of_config
from autotune.specs.models.shape import Shape
from autotune.specs.settings.job import BaseJob, BaseLayout
from autotune.trials.outcome import Outcome

JobT = TypeVar("JobT", bound=BaseJob)
LayoutT = TypeVar("LayoutT", bound=BaseLayout)
Values = Mapping[str, Any]
Space = dict[str, list[Any]]

MAX_LISTED_LAYOUTS = 20_000

# The settings of format 1. A later one enters a study only where it is in use, so that the studies
# that are older than it still resume.
_FIRST_OF_BOTH = """
    model model_type family layers hidden heads kv_heads head_dim ffn_hidden vocab tied_embeddings
    experts experts_per_token bias qk_norm learned_positions sliding_window gpu gpus gpus_per_node
    inter_node_gbps node_memory_gib node_cores device memory_limit precision tp pp
"""
_FIRST_OF_TRAINING = """
    seq_len global_batch attention optimizer lora_rank lora_targets weight_bits framework dp tp_mode
    tp_depth virtual_stages stage_layers cp ep micro_batch accumulation zero offload recompute
    sequence_parallel threads
"""
_FIRST_OF_SERVING = """
    engine kv_precision input_tokens output_tokens max_ttft_ms max_tpot_ms request_rate
    checkpoint_precision replicas max_batch concurrency
"""
FIRST_SETTINGS = frozenset((_FIRST_OF_BOTH + _FIRST_OF_TRAINING).split())
_FIRST_SERVING_SETTINGS = frozenset((_FIRST_OF_BOTH + _FIRST_OF_SERVING).split())
_NOT_THE_MODEL = ("transformers_version", "_name_or_path")


@dataclass(frozen=True, kw_only=True)
class Request(Generic[JobT, LayoutT]):
    values: Values = field(default_factory=dict)  # the job's settings, as given
    jobs: tuple[JobT, ...]  # several where batches are compared
    pins: Mapping[str, list[Any]] = field(default_factory=dict)
    space: Space = field(default_factory=dict)
    # Lines that replace the space's, for later settings that the user's command cannot be told.
    held: Space = field(default_factory=dict)
    listed: tuple[tuple[JobT, LayoutT], ...] | None = None  # from `layouts=`
    baseline: Values | None = None  # the settings that were given for it
    logged: Outcome | None = None  # what a log of it shows, with a value in the search's metric
    baseline_files: Values | None = None  # where they were read from, if from a tool's files
    constants: Constants
    profile: AnyPath | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def job(self) -> JobT:
        return self.jobs[0]


def pinned(setting: Setting, value: Any, words: Collection[str] = ()) -> list[Any]:
    """Returns the values that a pin or a space's line allows. `words` stand beside plain values."""
    if setting.is_list:
        nested = isinstance(value, list | tuple) and all(isinstance(v, list | tuple) for v in value)
        values = value if nested and value else [value]
    else:
        values = [] if value is None else several(value)
    if not values:
        raise InvalidInput(f"{setting.name} has no values. Give at least one, or leave it out.")
    parsed = (w if (w := str(v).strip().lower()) in words else setting.parse(v) for v in values)
    return list(dict.fromkeys(parsed))


@dataclass(frozen=True, kw_only=True)
class Reader(Generic[JobT, LayoutT]):
    """Reads the layouts that the user wrote out for one kind of job."""

    job_keys: tuple[str, ...]
    layout: type[LayoutT]
    layout_from: Callable[[Values, JobT], LayoutT]

    def listed(
        self, entries: Any, jobs_for: Callable[[Values], Collection[JobT]], pins: Space
    ) -> tuple[tuple[tuple[JobT, LayoutT], ...], tuple[str, ...]]:
        """Returns the layouts, and a note on those that cannot exist.

        A pin fills in what an entry leaves out, and drops an entry that contradicts it. `jobs_for`
        gives the jobs of an entry, from the job's settings in it.
        """
        single = {key: values[0] for key, values in pins.items() if len(values) == 1}
        found, refusals = {}, []
        for index, entry in enumerate(self._entries(entries)):
            for job in jobs_for({key: entry[key] for key in self.job_keys if key in entry}):
                try:
                    layout = self.layout_from(single | entry, job)
                except InvalidInput as error:
                    refusals.append(f"layouts[{index}]: {error}")
                    continue
                if all(getattr(layout, key) in values for key, values in pins.items()):
                    found[json.dumps(job.config), layout] = (job, layout)
        if not found:
            raise InvalidInput(
                refusals[0] if refusals else "layouts holds none that the pins allow."
            )
        note = f"{len(refusals)} listed layout(s) cannot exist and are left out."
        return tuple(found.values()), (f"{note} {refusals[0]}",) if refusals else ()

    def baseline(self, value: Any, derived: Collection[str]) -> dict[str, Any]:
        """Takes a dict, text such as "tp=2,pp=2", or a YAML or JSON file.

        A whole config may be for another number of GPUs, so its `derived` settings are dropped.
        """
        if isinstance(value, str) and "=" in value and not os.path.exists(value):
            pairs = (word.partition("=") for word in value.replace(",", " ").split())
            value = {key.replace("-", "_"): text for key, _, text in pairs}
        elif isinstance(value, str | os.PathLike):
            value = read_yaml(value)
        if not isinstance(value, Mapping):
            raise InvalidInput("baseline: it must be settings, as in tp=2,pp=2, or a file of them.")
        entry = self._checked(value, "baseline")
        kept = (key for key in declared(self.layout) if key not in derived or "gpus" not in value)
        return {key: entry[key] for key in kept if key in entry}

    def _entries(self, entries: Any) -> Iterator[dict[str, Any]]:
        is_list = isinstance(entries, Collection) and not isinstance(entries, str | Mapping)
        if not is_list or not 1 <= len(entries) <= MAX_LISTED_LAYOUTS:
            raise InvalidInput(
                f'layouts must be a list of 1 to {MAX_LISTED_LAYOUTS:,} dicts, as in [{{"tp": 2}}].'
            )
        return (self._checked(entry, f"layouts[{index}]") for index, entry in enumerate(entries))

    def _checked(self, entry: Any, where: str) -> dict[str, Any]:
        try:
            if not isinstance(entry, Mapping):
                raise InvalidInput(f"it must be a dict of settings, not {entry!r:.60}.")
            reject_unknown(
                entry, (*declared(self.layout), *self.job_keys, *IGNORED_KEYS, "profile")
            )
            return given(entry) | stated(self.layout, entry)
        except InvalidInput as error:
            raise InvalidInput(f"{where}: {error}") from None


def read_config(
    config: Mapping[str, Any], job: type[JobT], layout: type[LayoutT], command: str
) -> tuple[JobT, LayoutT]:
    required = [k for k, each in declared(layout, job, Shape).items() if each.default is MISSING]
    if missing := [key for key in (*required, "gpus") if key not in given(config)]:
        raise InvalidInput(
            f"This is not a config from `{command}`: it has no {', '.join(missing[:4])}."
        )
    model, cluster = model_of_config(config), cluster_of_config(config)
    return job(model=model, cluster=cluster, **stated(job, config)), layout(
        **stated(layout, config)
    )


def _is_first(key: str, values: Mapping[str, Any]) -> bool:
    serves = "engine" in values or "replicas" in values
    return key in (_FIRST_SERVING_SETTINGS if serves else FIRST_SETTINGS)


def without_later_defaults(values: Mapping[str, Any], *owners: type) -> dict[str, Any]:
    unused = defaults(Shape, Cluster, *owners).items()
    return {k: v for k, v in values.items() if _is_first(k, values) or (k, v) not in unused}


def job_identity(request: Request[Any, Any], section: str) -> dict[str, Any]:
    """Holds what the user's files said too, but nothing that ships with autotune."""
    job, profile = request.job, request.profile
    read = job.model.hf_config if job.model.source != "preset" else None
    config = {k: v for k, v in (read or {}).items() if k not in _NOT_THE_MODEL}
    config |= {"hf_quant_config": job.model.quant_config} if job.model.quant_config else {}
    sections = read_yaml(profile) if profile else {}
    own = sections.get(section) or {}
    later = [each for each in (own.get("software"), sections.get("kernels")) if each]
    constants = [own.get("constants"), *later] if later else own.get("constants")
    return {
        **{k: v for k, v in job.config.items() if _is_first(k, job.config) or k in request.values},
        "gpu_figures": job.cluster.gpu_figures,
        "model_config_digest": digest(config) if config else None,
        "profile_digest": digest(constants) if constants else None,
    }


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
