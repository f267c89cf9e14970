"""Exports a serving config to an engine, or as a Slurm batch script around the engine's line."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from autotune.costs.constants import Constants
from autotune.errors import InvalidInput
from autotune.frameworks import slurm
from autotune.frameworks.engine_registry import MODULES
from autotune.frameworks.engines.deployment import Deployment
from autotune.frameworks.engines.profile import engine
from autotune.frameworks.export import Export, Refusal, launch_line, refuse
from autotune.frameworks.llamacpp.placement import PlacedMemory
from autotune.jobs.serving.constants import CONSTANTS
from autotune.jobs.serving.job import read_config
from autotune.jobs.serving.layout import knobs_in, refusal, uses_host
from autotune.jobs.serving.local.space import default_context
from autotune.jobs.serving.memory import served_length
from autotune.jobs.serving.planner import without_default_step
from autotune.jobs.serving.predict import memory_of
from autotune.specs.inputs.values import choice, given
from autotune.specs.settings.serving import Job, Layout

_OWN_LINE_TARGETS = (None, "command", "baseline")


def targets() -> list[str]:
    return [*MODULES, "slurm"]


def export_for(config: Mapping[str, Any], target: str | None = None) -> Export:
    """Raises InvalidInput, with the reason, where the target cannot express the config."""
    if (line := config.get("evidence", {}).get("server_line")) and target in _OWN_LINE_TARGETS:
        return Export(content=line, argv=line)
    if "tp" not in config:
        raise InvalidInput("This server was measured as it is, so there is no layout to export.")
    own = choice("engine", config["engine"], MODULES)
    target = own if target is None else choice("target", target, targets())
    if target == "slurm":
        return _batch_script(config)
    try:
        return MODULES[target].export(deployment_of(config, target))
    except Refusal as refused:
        again = refused.remedy or "search again without it"
        own_is_able = own != target and not refusal_of(config, own)
        advice = f"Export it to {own}, or {again}" if own_is_able else again[0].upper() + again[1:]
        raise InvalidInput(
            f"Cannot export this layout to {target}: {refused.reason}. {advice}."
        ) from None


def refusal_of(config: Mapping[str, Any], target: str) -> str | None:
    """Returns why an engine cannot run the config, or None where it can."""
    try:
        MODULES[target].export(deployment_of(config, target))
    except Refusal as refused:
        return refused.reason
    return None


def deployment_of(config: Mapping[str, Any], target: str | None = None) -> Deployment:
    """Returns the config as an engine would run it. By default, that is the config's own."""
    job, layout = read_config(config)
    layout = replace(without_default_step(job, layout), knobs=knobs_in(config))
    # A study can still be exported once the profile that it was searched with is gone.
    profile = config.get("profile")
    constants = CONSTANTS.load(profile if profile and os.path.isfile(profile) else None)
    planned_for = engine(job.engine)
    if target and target != job.engine:
        refuse((layout.knobs, f"the flags of --set are {planned_for.title}'s"))
        refuse((job.model.gguf, "the model is a GGUF file"))
        refuse((uses_host(job, layout.sharding) and not job.on_cpu, "it keeps weights in RAM"))
        layout = replace(layout, gpu_layers=None, threads=None)
        job = _on_other_engine(job, layout, constants, target)
    if engine(job.engine).offloads and not job.max_model_len:
        job = replace(job, max_model_len=default_context(job, layout.pp, layout.max_batch))
    if reason := refusal(job, layout.sharding):
        raise Refusal(reason)
    memory = memory_of(job, layout.sharding, layout.max_batch, constants)
    return Deployment(
        job=job,
        layout=layout,
        memory=memory,
        max_length=served_length(job, layout.sharding, memory),
        planned_for=planned_for,
    )


def _on_other_engine(job: Job, layout: Layout, constants: Constants, name: str) -> Job:
    """Each engine's memory flag has its own meaning, so one that is set keeps its KV cache."""
    other = replace(job, engine=name, gpu_memory_utilization=None)
    if not job.gpu_memory_utilization:
        return other
    planned, own = (
        memory_of(e, layout.sharding, layout.max_batch, constants) for e in (job, other)
    )
    return replace(other, gpu_memory_utilization=own.rule.flag_for(planned.kv_pool_gib))


def launch_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an answer's evidence of its export: the line of each server on a node, and notes."""
    if config["engine"] not in MODULES:
        return {"launch": [], "launch_notes": []}
    try:
        deployment = deployment_of(config)
        export = MODULES[config["engine"]].export(deployment)
    except Refusal as refused:
        return {"launch": [], "launch_notes": [f"There is no launch line: {refused.reason}."]}
    notes = [note for note in export.notes if "CUDA_VISIBLE_DEVICES" not in note]
    notes += [f"`autotune export` writes {name}." for name in export.files if name in export.argv]
    lines = [launch_line(server) for server in deployment.each_server(export)]
    return given({"launch": lines, "launch_notes": notes, "cut_length": deployment.cut_length})


def _batch_script(config: Mapping[str, Any]) -> Export:
    inner, deployment = export_for(config), deployment_of(config)
    job, layout, memory = deployment.job, deployment.layout, deployment.memory
    nodes = deployment.replica_nodes
    per_node = -(-layout.replica_gpus // nodes) * deployment.replicas_on_a_node
    # Weights on their way to a GPU pass through RAM. CPU ranks also keep their KV cache there.
    cached = layout.max_batch * memory.sequence_gib
    rank_gib = sum(memory.held) + cached if job.on_cpu else memory.held.weights
    threads = 1
    if isinstance(memory, PlacedMemory) and uses_host(job, layout.sharding):
        rank_gib = memory.ram_gib / per_node + (0.0 if job.on_cpu else memory.held.weights)
        threads = -(-(layout.threads or job.cluster.node_cores) // per_node)
    allocation = slurm.Allocation(
        nodes=nodes,
        ranks_per_node=per_node,
        model_gib=per_node * rank_gib,
        lines=_script_lines(deployment, inner),
        threads=threads,
        tasks_per_node=per_node if nodes > 1 and deployment.engine.mpi else 1,
        copies=-(-layout.replicas // deployment.replicas_on_a_node),
    )
    if (started := allocation.copies * deployment.replicas_on_a_node) > layout.replicas:
        note = (
            f"The array's jobs are alike, so it starts {started} replicas, not {layout.replicas}."
        )
        inner = replace(inner, notes=(*inner.notes, note))
    options = config.get("evidence", {}).get("slurm_options", ())
    return slurm.batch_script(inner, job, allocation, options)


def _script_lines(deployment: Deployment, export: Export) -> list[str]:
    servers = [
        " ".join([*slurm.assignments(server), slurm.command_words(server)])
        for server in deployment.each_server(export)
    ]
    if len(servers) > 1:
        return [*(f"{server} &" for server in servers), "wait -n"]
    if deployment.replica_nodes == 1:
        return servers
    (line,) = servers
    if deployment.engine.mpi:
        return [f"{slurm.SRUN} --ntasks={deployment.layout.replica_gpus} --mpi=pmix env {line}"]
    if flag := deployment.engine.worker_flag:
        line += f' $([ "$NODE_RANK" = 0 ] || echo {flag})'
    function = ["serve() {", "    NODE_RANK=$SLURM_NODEID", f"    {line}", "}"]
    return [*function, f'{slurm.SRUN} bash -c "$(declare -f serve); serve"']
