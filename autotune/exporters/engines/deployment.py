"""What every engine's exporter needs to know of a serving config."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from autotune.exporters.base import Export, present, refuse
from autotune.hardware.catalogue import find_gpu
from autotune.models.resolve import hub_name, presets, resolve_model
from autotune.models.shape import Shape
from autotune.serving.constants import load_constants
from autotune.serving.engines import find_engine
from autotune.serving.job import QUANTISED, Job, needs_other_checkpoint, resolve_job
from autotune.serving.layout import Layout, layout_from, violation
from autotune.serving.memory import Memory, replica_memory
from autotune.serving.rates import rates_for

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
NO_MODEL = "MODEL"
GGUF = "MODEL.gguf"  # llama.cpp takes a converted file, whatever the model
FIRST_PORT = 8000
_LENGTH_STEP = 256  # models' limits are multiples of it, so rounding up never passes one


@dataclass(frozen=True, kw_only=True)
class Deployment:
    job: Job  # with the target as its engine
    layout: Layout
    model: str
    checkpoint_precision: str | None
    profile: str | None  # of `calibrate`, if the search had one and it is still there
    planned_for: str  # the title of the engine that the config was searched for

    @classmethod
    def of(cls, config: Mapping[str, Any], engine: str) -> Self:
        # The shape is in the config, so the model need not be found again.
        unnamed = {"model": None} if "layers" in config else {}
        job = resolve_job({**config, **unnamed, "engine": engine}, detect=False)
        layout = layout_from(config, job)
        fault = violation(job, layout.tp, layout.pp)
        refuse((fault, str(fault)))
        profile = config.get("profile")
        return cls(
            job=job,
            layout=layout,
            model=GGUF if engine == "llamacpp" else _checkpoint(config, job.shape) or NO_MODEL,
            checkpoint_precision=config.get("checkpoint_precision"),
            profile=profile if profile and os.path.isfile(profile) else None,
            planned_for=find_engine(config.get("engine", engine)).title,
        )

    @property
    def max_length(self) -> int:
        return -(-self.job.sequence_tokens // _LENGTH_STEP) * _LENGTH_STEP

    @property
    def replica_nodes(self) -> int:
        return -(-self.layout.replica_gpus // self.job.cluster.gpus_per_node)

    @property
    def replicas_on_a_node(self) -> int:
        room = self.job.cluster.gpus_per_node // self.layout.replica_gpus
        return max(1, min(room, self.layout.replicas))

    @property
    def to_quantise(self) -> str | None:
        """The precision that the weights need and the checkpoint does not have."""
        precision = self.job.precision
        return precision if precision in QUANTISED and not self.checkpoint_precision else None

    @property
    def memory(self) -> Memory:
        """Within `memory_limit`, where there is one."""
        runtime_gib = rates_for(self.job, load_constants(self.profile)).runtime_gib
        layout = self.layout
        return replica_memory(self.job, layout.tp, layout.pp, layout.max_batch, runtime_gib)

    @property
    def gpu_gib(self) -> float:
        """All of the GPU, of which the engines' memory flags are shares."""
        if self.job.on_cpu:
            return self.job.cluster.node_memory_gib
        return find_gpu(self.job.cluster.gpu.name).gpu.memory_gib

    def finish(self, export: Export, *, starts: int) -> Export:
        """Adds what the user must still do. The launch line `starts` so many of the replicas."""
        job, layout = self.job, self.layout
        alone = starts < self.replicas_on_a_node
        nodes = -(-layout.replicas // self.replicas_on_a_node)
        hosts = "sets of nodes" if self.replica_nodes > 1 else "nodes"
        notes = present(
            [
                self.model == NO_MODEL and f"Put a model's name or folder in place of {NO_MODEL}.",
                self.model != GGUF
                and needs_other_checkpoint(job, self.checkpoint_precision)
                and f"Name a checkpoint whose weights are in {job.precision}.",
                alone
                and f"That starts one replica. Start {self.replicas_on_a_node} on a node, each "
                "with its own CUDA_VISIBLE_DEVICES and --port.",
                nodes > 1 and f"Do the same on {nodes} {hosts}, for {layout.replicas} replicas.",
                starts < layout.replicas and "Spread the requests evenly over the servers.",
                self.planned_for != job.engine.title
                and f"The layout was chosen for {self.planned_for}. Search with --engine "
                f"{job.engine.name} for this engine's own.",
            ]
        )
        env = _own_gpus(0, layout) if alone else {}
        return replace(export, env=export.env | env, notes=(*export.notes, *notes))


def each_server(export: Export, config: Mapping[str, Any]) -> list[Export]:
    """One export for each server on a node, where the engine does not start them all itself."""
    if "CUDA_VISIBLE_DEVICES" not in export.env:
        return [export]
    deployment = Deployment.of(config, config["engine"])
    return [
        replace(
            export,
            argv=[*export.argv, "--port", str(FIRST_PORT + replica)],
            env=export.env | _own_gpus(replica, deployment.layout),
        )
        for replica in range(deployment.replicas_on_a_node)
    ]


def _checkpoint(config: Mapping[str, Any], shape: Shape) -> str | None:
    """The name or folder from which an engine would load the model that was planned."""
    name = config.get("model")
    if name is None:
        return None
    if name in presets():
        return hub_name(name) if resolve_model({"model": name}).shape == shape else None
    # A model that shape keys have changed has no model_type, and no checkpoint.
    changed = "layers" in config and not config.get("model_type")
    # Given a folder, an engine reads its config.json and no other file.
    other_file = name.lower().endswith(".json") and Path(name).name != "config.json"
    return None if changed or other_file else os.path.expanduser(hub_name(name) or name)


def _own_gpus(replica: int, layout: Layout) -> dict[str, str]:
    first = replica * layout.replica_gpus
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(first, first + layout.replica_gpus)))}
