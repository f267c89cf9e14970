"""The training job of a user's own module, and its layouts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from autotune.errors import InvalidInput
from autotune.jobs.training.job import UNKNOWN_MODEL, usual_batch, usual_precision
from autotune.jobs.training.layout import default_threads
from autotune.specs.hardware.cluster import Cluster
from autotune.specs.hardware.resolve import CLUSTER_KEYS, cluster_of_config, resolve_cluster
from autotune.specs.inputs.builder import Builder, named_builder, resolve_builder
from autotune.specs.inputs.settings import declared, defaults, stated
from autotune.specs.models.shape import ModelName, Shape
from autotune.specs.settings.training import Job, Layout

JOB_KEYS = ("model", "global_batch", "precision", *CLUSTER_KEYS)
LAYOUT_KEYS = (
    *("framework", "dp", "micro_batch", "accumulation"),
    *("zero", "offload", "recompute", "threads"),
)
# The ZeRO stages and offloads that each framework has. FSDP offloads all or nothing.
STRATEGIES = {
    "torch": ((0, "none"), (2, "none"), (3, "none"), (3, "full")),
    "deepspeed": ((1, "none"), (2, "none"), (3, "none"), (2, "optimizer"), (3, "full")),
}


@dataclass(frozen=True, kw_only=True)
class UserModule:
    """What a trace found in the module."""

    builder: Builder
    parameters: int = 0
    trained_parameters: int = 0
    blocks: Mapping[str, int] = field(default_factory=dict)  # the parameters of each, by name
    block_classes: tuple[str, ...] = ()
    has_batch_norm: bool = False
    has_unused_parameters: bool = False
    flops_per_sample: float = 0.0  # forward and backward
    imported: Sequence[str] = ()  # the user's own files that building and running it loads

    @property
    def name(self) -> str:
        return self.builder.name

    def evidence(self) -> dict[str, Any]:
        """JSON-ready. With this, a stored answer is read without the user's file."""
        facts = {
            key: value for key, value in vars(self).items() if key not in ("builder", "imported")
        }
        return facts | {"block_classes": list(self.block_classes), "file": self.builder.file}


@dataclass(frozen=True, kw_only=True, eq=False)
class ModuleJob(Job):
    """It has no shape, and no tokens: a sample is whatever the inputs have `micro_batch` of."""

    module: UserModule
    seq_len: int = 1

    @classmethod
    def of(cls, module: UserModule, cluster: Cluster, **settings: Any) -> "ModuleJob":
        model = replace(UNKNOWN_MODEL, name=module.name)
        return cls(model=model, module=module, cluster=cluster, **settings)

    @cached_property
    def config(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in ("global_batch", "precision", "optimizer")}
        return {"model": self.model.name} | self.cluster.config() | own


def resolve_job(values: Mapping[str, Any], detect: bool = True) -> ModuleJob:
    """Its module is not traced yet. Settings that only a transformer has are refused."""
    refuse_others(values)
    cluster = resolve_cluster(values, detect=detect)
    own = stated(Job, {key: values.get(key) for key in ("global_batch", "precision")})
    notes, usual = [], usual_precision(cluster)
    if "global_batch" not in own:
        own["global_batch"] = usual_batch(cluster)
        notes.append(f"Global batch {own['global_batch']} samples (--global-batch).")
    if "precision" not in own:
        notes.append(f"Precision {usual} (--precision).")
    narrow = ["bf16", "fp16"] if cluster.gpu.bf16 else ["fp16"]
    able = ["fp32", "bf16"] if cluster.device == "cpu" else ["fp32", *narrow]
    if own.setdefault("precision", usual) not in able:
        raise InvalidInput(f"Here a module trains in {' or '.join(able)}, not {own['precision']}.")
    if own["global_batch"] % cluster.gpus:
        nearest = max(1, round(own["global_batch"] / cluster.gpus)) * cluster.gpus
        raise InvalidInput(
            f"{cluster.gpus} ranks cannot share a global batch of {own['global_batch']}. "
            f"Use {nearest}."
        )
    module = UserModule(builder=resolve_builder(values["model"]))
    return ModuleJob.of(module, cluster, notes=(*notes, "AdamW."), **own)


def refuse_others(values: Mapping[str, Any]) -> None:
    usual = defaults(Job, Layout)
    for key, setting in declared(ModelName, Shape, Job, Layout).items():
        if key in JOB_KEYS or key in LAYOUT_KEYS or values.get(key) is None:
            continue
        if str(values[key]).lower() != str(usual.get(key)).lower():
            raise InvalidInput(
                f"{setting.name} does not apply to a module of your own. Its `build` decides what "
                f"it is, and the search chooses {', '.join(LAYOUT_KEYS[2:])}."
            )


def layout_from(values: Mapping[str, Any], job: ModuleJob) -> Layout:
    """Without a framework, it takes the first that has the ZeRO stage and the offload."""
    refuse_others(values)
    chosen = stated(Layout, {key: values.get(key) for key in LAYOUT_KEYS})
    dp, strategy = job.cluster.gpus, (chosen.get("zero", 0), chosen.get("offload", "none"))
    able = [name for name, strategies in STRATEGIES.items() if strategy in strategies]
    if not able or chosen.setdefault("framework", able[0]) not in able:
        choices = "; ".join(
            f"{name} at zero "
            + ", ".join(f"{z}" if o == "none" else f"{z} with offload {o}" for z, o in each)
            for name, each in STRATEGIES.items()
        )
        raise InvalidInput(f"A module of your own trains on {choices}.")
    if chosen.get("recompute") == "selective":
        raise InvalidInput("A module's blocks are recomputed whole. Use recompute none or full.")
    each = job.global_batch // dp
    micro_batch = chosen.setdefault("micro_batch", max(1, each // chosen.get("accumulation", each)))
    accumulation = chosen.setdefault("accumulation", max(1, each // micro_batch))
    if chosen.setdefault("dp", dp) != dp or micro_batch * accumulation != each:
        raise InvalidInput(
            f"dp {chosen['dp']} x micro_batch {micro_batch} x accumulation {accumulation} is not a "
            f"global batch of {job.global_batch} on {dp} ranks. Change one of them."
        )
    chosen.setdefault("threads", default_threads(job, strategy[1]))
    return Layout(**chosen)


def config_of(job: ModuleJob, layout: Layout) -> dict[str, Any]:
    """Returns all that `read_config` needs."""
    return job.config | layout.settings() | {"evidence": {"module": job.module.evidence()}}


def read_config(config: Mapping[str, Any]) -> tuple[ModuleJob, Layout]:
    """It neither reads nor runs the user's file."""
    facts = dict((config.get("evidence") or config).get("module") or {})
    if "file" not in facts:
        raise InvalidInput("This config of a module lacks its evidence. Search again.")
    named = named_builder(config["model"])
    builder = Builder(**vars(named) | {"file": str(Path(facts.pop("file")))})
    own = stated(Job, {key: config.get(key) for key in ("global_batch", "precision")})
    job = ModuleJob.of(UserModule(builder=builder, **facts), cluster_of_config(config), **own)
    return job, layout_from(config, job)
