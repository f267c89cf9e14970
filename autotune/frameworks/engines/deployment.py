"""A serving job and its layout, as every engine's module sees them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from autotune.frameworks.engines.line import key_named
from autotune.frameworks.engines.memory import Memory, step_tokens, whole_gpu_gib
from autotune.frameworks.engines.profile import Engine, engine
from autotune.frameworks.export import ByHand, Export, present, refuse
from autotune.frameworks.user_files.keys import Tool
from autotune.specs.inputs.settings import defaults
from autotune.specs.models.resolve import hub_name, preset_names, resolve_model
from autotune.specs.models.shape import Model
from autotune.specs.settings.serving import PRECISIONS, QUANTISED, Job, Layout

NO_MODEL = "MODEL"
FIRST_PORT = 8000
# These describe the traffic, the limits, the files or the machine, so no engine has to be told.
_DESCRIPTIVE = (
    *("engine", "workload", "longest_request", "prefix_hit_rate", "distinct_prefixes"),
    *("request_rate", "max_ttft_ms", "max_tpot_ms", "percentile", "replicas"),
    *("checkpoint_precision", "file_gib", "ram_gb_per_second"),
)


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

    def written(self, tool: Tool, **own: Any) -> dict[str, Any]:
        """Returns the value of each of the tool's keys, by the table that its reader uses too.

        `own` holds what the engine's module has worked out. Raises Refusal for a setting in use
        that the table does not list.
        """
        job, layout = self.job, self.layout
        config = job.config | layout.settings()
        listed = {name for key in tool.keys for name in (key.setting, *key.serves.split())}
        for name, usual in defaults(Job, Layout).items():
            unlisted = name not in listed and name not in _DESCRIPTIVE and config[name] != usual
            refuse((unlisted, f"{tool.title} has no setting for {name} {config[name]}"))
        for name in ("precision", "kv_precision"):
            foreign = config[name] not in PRECISIONS and not self.engine.offloads
            refuse((foreign, f"{config[name]} is a type of llama.cpp's"))
        config |= {
            "experts": job.architecture.experts,
            "nodes": self.replica_nodes,
            "max_batched_tokens": self.step_tokens,
            "max_model_len": self.max_length,
            "quantised_on_loading": self.to_quantise in self.engine.quantises,
            "cache_has_scales": getattr(job.model.quantisation, "cache_precision", None) == "fp8",
        }
        config |= {**tool.view(config), **own}
        content = {}
        for key in tool.keys:
            value = key.write(config, {}) if key.write and key.adds else None
            if value is not None and (value != key.usual or key.setting in ("tp", "pp")):
                content[key.names.split()[0].replace("_", tool.separator)] = value
        return self.with_knobs(content, tool)

    def with_knobs(self, content: Mapping[str, Any], tool: Tool) -> dict[str, Any]:
        """Returns an export's flags with those from `set` in their place."""
        changed = dict(content)
        for name, value in knob_flags(self.engine, dict(self.layout.knobs)).items():
            key = key_named(tool, name)
            own = (each for each in content if key and key_named(tool, each) is key)
            changed[next(own, name.replace("_", tool.separator))] = value
        return {name: value for name, value in changed.items() if value is not None}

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
    def cut_length(self) -> int | None:
        """The length limit, where the KV cache forces one below the model's own."""
        own, length = self.job.model.max_seq_len, self.max_length
        return length if own and length and length < own and not self.job.max_model_len else None

    @property
    def length_note(self) -> str | None:
        if not self.cut_length:
            return None
        return (
            f"The length limit is cut from the model's {self.job.model.max_seq_len:,} tokens to "
            f"{self.cut_length:,}, which the KV cache holds. Longer requests are rejected; "
            "--max-model-len plans for them."
        )

    @property
    def replica_nodes(self) -> int:
        return -(-self.layout.replica_gpus // self.job.cluster.gpus_per_node)

    @property
    def replicas_on_a_node(self) -> int:
        return replicas_on_a_node(self.job.config | self.layout.settings())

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
        if alone:
            argv = [*export.argv, "--port", str(FIRST_PORT)]
            export = replace(export, argv=argv, env=export.env | _own_gpus(0, layout))
        return replace(export, notes=(*export.notes, *notes))

    def each_server(self, export: Export) -> list[Export]:
        """Returns an export for each server on a node, unless the engine starts them all itself."""
        if "CUDA_VISIBLE_DEVICES" not in export.env:
            return [export]
        return [
            replace(
                export,
                argv=[*export.argv[:-1], str(FIRST_PORT + replica)],
                env=export.env | _own_gpus(replica, self.layout),
            )
            for replica in range(self.replicas_on_a_node)
        ]


def replicas_on_a_node(config: Mapping[str, Any]) -> int:
    """Returns those on the fullest node, when they are spread evenly over the fewest."""
    room = max(1, config["gpus_per_node"] // (config["tp"] * config["pp"]))
    nodes = -(-config["replicas"] // room)
    return int(-(-config["replicas"] // nodes))


def knob_flags(profile: Engine, knobs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags that give these values. None stands for a flag that has to go."""
    found = {}
    for name, value in knobs.items():
        found[name] = value
        if isinstance(value, bool) and re.fullmatch(profile.on_by_default, name):
            found |= {name: value or None, f"no-{name}": not value or None}
    return found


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
    if model.gguf:
        return os.path.expanduser(name)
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
