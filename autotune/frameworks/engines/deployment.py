"""A serving job and its layout, as every engine's module sees them."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from autotune.frameworks.engines.memory import Memory, step_tokens, whole_gpu_gib
from autotune.frameworks.engines.profile import Engine, engine
from autotune.frameworks.export import ByHand, Export, present
from autotune.specs.models.resolve import hub_name, preset_names, resolve_model
from autotune.specs.models.shape import Model
from autotune.specs.settings.serving import QUANTISED, Job, Layout

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
NO_MODEL = "MODEL"
FIRST_PORT = 8000


@dataclass(frozen=True, kw_only=True)
class Deployment:
    job: Job  # with the target as its engine
    layout: Layout
    memory: Memory  # as predicted, and within `memory_limit` where there is one
    max_length: int | None  # of a request. None leaves it to the engine.
    planned_for: Engine  # the one that the layout was searched for

    @property
    def engine(self) -> Engine:
        return engine(self.job.engine)

    @cached_property
    def model(self) -> str:
        return _checkpoint(self.job.model) or NO_MODEL

    @property
    def copy_batch(self) -> int:
        """The batch of one copy of attention."""
        return -(-self.layout.max_batch // self.layout.attention_dp)

    @property
    def step_tokens(self) -> int:
        """Of one copy of attention."""
        return step_tokens(self.job, self.layout.sharding)

    @property
    def memory_flag(self) -> float:
        """The value of the engine's own memory flag that gives the planned KV cache."""
        asked, memory = self.job.gpu_memory_utilization, self.memory
        as_asked = asked and memory.rule.pool_gib(asked) == memory.room_gib
        return asked if asked and as_asked else memory.rule.flag_for(memory.kv_pool_gib)

    @property
    def length_note(self) -> str | None:
        own, length = self.job.model.max_seq_len, self.max_length
        if not own or not length or length >= own or self.job.max_model_len:
            return None
        return (
            f"The length limit is cut from the model's {own:,} tokens to {length:,}, which the KV "
            "cache holds. Longer requests are rejected; --max-model-len plans for them."
        )

    @property
    def replica_nodes(self) -> int:
        return -(-self.layout.replica_gpus // self.job.cluster.gpus_per_node)

    @property
    def replicas_on_a_node(self) -> int:
        room = self.job.cluster.gpus_per_node // self.layout.replica_gpus
        nodes = -(-self.layout.replicas // max(1, room))
        return -(-self.layout.replicas // nodes)

    @property
    def to_quantise(self) -> str | None:
        """The precision that the weights need and the checkpoint does not have."""
        job = self.job
        return (
            job.precision if job.precision in QUANTISED and not job.checkpoint_precision else None
        )

    @property
    def gpu_gib(self) -> float:
        """All of the GPU, of which the engines' memory flags are shares."""
        return whole_gpu_gib(self.job)

    def finish(self, export: Export, *, starts: int, loads_checkpoint: bool = True) -> Export:
        """Adds what the user must still do. The launch line `starts` so many of the replicas."""
        job, layout = self.job, self.layout
        alone = starts < self.replicas_on_a_node
        nodes = -(-layout.replicas // self.replicas_on_a_node)
        hosts = "sets of nodes" if self.replica_nodes > 1 else "nodes"
        last = layout.replicas - (nodes - 1) * self.replicas_on_a_node
        fewer = f" The last needs only {last} of its {self.replicas_on_a_node}."
        notes = present(
            [
                loads_checkpoint
                and self.model == NO_MODEL
                and f"Put a model's name or folder in place of {NO_MODEL}.",
                loads_checkpoint
                and needs_other_checkpoint(job)
                and f"Name a checkpoint whose weights are in {job.precision}.",
                self.length_note,
                alone
                and ByHand(
                    f"That starts one replica. Start {self.replicas_on_a_node} on a node, each "
                    "with its own CUDA_VISIBLE_DEVICES and --port."
                ),
                nodes > 1
                and ByHand(
                    f"Do the same on {nodes} {hosts}, for {layout.replicas} replicas."
                    + (fewer if last < self.replicas_on_a_node else "")
                ),
                starts < layout.replicas and "Spread the requests evenly over the servers.",
                self.planned_for != self.engine
                and f"The layout was chosen for {self.planned_for.title}. Search with --engine "
                f"{job.engine} for this engine's own.",
            ]
        )
        env = _own_gpus(0, layout) if alone else {}
        return replace(export, env=export.env | env, notes=(*export.notes, *notes))

    def each_server(self, export: Export) -> list[Export]:
        """Returns an export for each server on a node, unless the engine starts them all itself."""
        if "CUDA_VISIBLE_DEVICES" not in export.env:
            return [export]
        return [
            replace(
                export,
                argv=[*export.argv, "--port", str(FIRST_PORT + replica)],
                env=export.env | _own_gpus(replica, self.layout),
            )
            for replica in range(self.replicas_on_a_node)
        ]


def needs_other_checkpoint(job: Job) -> bool:
    """Returns whether the engine cannot make the job's weights from those that are stored."""
    if job.checkpoint_precision:
        return job.checkpoint_precision != job.precision
    return job.precision in QUANTISED and job.precision not in engine(job.engine).quantises


def _checkpoint(model: Model) -> str | None:
    """Returns the name or folder from which an engine would load the model that was planned."""
    name = model.name
    if name is None:
        return None
    if name in preset_names():
        return hub_name(name) if resolve_model({"model": name}).shape == model.shape else None
    # A model that shape keys have changed has no model_type, and no checkpoint.
    changed = not model.model_type
    # Given a folder, an engine reads its config.json and no other file.
    other_file = name.lower().endswith(".json") and Path(name).name != "config.json"
    return None if changed or other_file else os.path.expanduser(hub_name(name) or name)


def _own_gpus(replica: int, layout: Layout) -> dict[str, str]:
    first = replica * layout.replica_gpus
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(first, first + layout.replica_gpus)))}
