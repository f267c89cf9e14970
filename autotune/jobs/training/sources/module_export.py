"""Exports a module's layout: the settings for the user's own loop, and a line that trains it."""

from collections.abc import Mapping
from typing import Any

from autotune.errors import InvalidInput
from autotune.frameworks import slurm
from autotune.frameworks.deepspeed.export import BUCKET_ELEMENTS, PREFETCH_ELEMENTS
from autotune.frameworks.export import (
    SCRIPT,
    Export,
    json_text,
    launch_notes,
    present,
    ranks_per_node,
    thread_variables,
    torchrun,
)
from autotune.frameworks.hyperparameters import LEARNING_RATE, MAX_GRAD_NORM
from autotune.frameworks.transformers_model import DTYPES
from autotune.jobs.training.sources.module_job import STRATEGIES, ModuleJob, config_of, read_config
from autotune.specs.hardware.cluster import GIB
from autotune.specs.settings.training import Layout

LAYOUT_FILE = "layout.json"


def export_for(config: Mapping[str, Any], target: str | None = None) -> Export:
    job, layout = read_config(config)
    if target not in (None, layout.framework, "slurm"):
        again = f" Search again with --framework {target}." if target in STRATEGIES else ""
        raise InvalidInput(
            f"This module's layout exports to {layout.framework} or slurm, not {target}.{again}"
        )
    export = _export(job, layout)
    if target != "slurm":
        return export
    evidence, ranks = config.get("evidence") or {}, ranks_per_node(job)
    predicted = evidence.get("predicted") or evidence.get("figures") or config
    variables = [f"export {each}" for each in slurm.assignments(export)]
    run = slurm.Allocation(
        nodes=job.cluster.nodes,
        ranks_per_node=ranks,
        model_gib=max(ranks * 4 * job.module.parameters / GIB, predicted.get("host_memory_gib", 0)),
        lines=[*variables, f"{slurm.SRUN} {slurm.command_words(export)}"],
        threads=layout.threads,
    )
    return slurm.batch_script(export, job, run, evidence.get("slurm_options", ()))


def deepspeed_settings(job: ModuleJob, layout: Layout) -> dict[str, Any]:
    bucket = min(BUCKET_ELEMENTS, job.module.parameters)  # each is allocated whole
    zero = {"stage": layout.zero, "overlap_comm": layout.zero > 1, "reduce_bucket_size": bucket}
    if layout.zero == 3:
        zero["stage3_prefetch_bucket_size"] = min(PREFETCH_ELEMENTS, bucket)
    else:
        zero["allgather_bucket_size"] = bucket
    offloaded = {"none": [], "optimizer": ["optimizer"], "full": ["optimizer", "param"]}
    host = {
        f"offload_{what}": {"device": "cpu", "pin_memory": not job.on_cpu}
        for what in offloaded[layout.offload]
    }
    params: dict[str, Any] = {"lr": LEARNING_RATE, "weight_decay": 0.0}
    if job.on_cpu or not host:  # torch's kernel is built already, and DeepSpeed's needs nvcc
        params |= {"torch_adam": True, "fused": True}
    return {
        "train_batch_size": job.global_batch,
        "train_micro_batch_size_per_gpu": layout.micro_batch,
        "gradient_accumulation_steps": layout.accumulation,
        "gradient_clipping": MAX_GRAD_NORM,
        "bf16": {"enabled": job.precision == "bf16"},
        "fp16": {"enabled": job.precision == "fp16", "initial_scale_power": 7},
        "zero_optimization": zero | host,
        "optimizer": {"type": "AdamW", "params": params},
    }


def _torch_settings(job: ModuleJob, layout: Layout) -> dict[str, Any]:
    """Named after the calls that take them."""
    model, dtype = job.module, DTYPES[job.precision]
    content: dict[str, Any] = {
        "micro_batch": layout.micro_batch,
        "accumulation": layout.accumulation,
        "precision": job.precision,
        "optimizer": job.optimizer,
        "recompute": layout.recompute,
        "blocks": list(model.blocks),
    }
    if layout.zero:
        # Batch normalisation needs its weights in the type of its running statistics.
        gathered = "float32" if model.has_batch_norm else dtype
        content["fully_shard"] = {
            "reshard_after_forward": layout.zero == 3,
            "mp_policy": {"param_dtype": gathered, "reduce_dtype": "float32"},
            "offload_policy": "OffloadPolicy" if layout.offload == "none" else "CPUOffloadPolicy",
        }
    elif layout.dp > 1:
        content["DistributedDataParallel"] = {
            "gradient_as_bucket_view": True,
            "find_unused_parameters": model.has_unused_parameters,
        }
    return content


def _export(job: ModuleJob, layout: Layout) -> Export:
    model, file = job.module, f"{layout.framework}.json"
    content = (_torch_settings if layout.framework == "torch" else deepspeed_settings)(job, layout)
    files, blocks = {file: json_text(content)}, " and ".join(model.block_classes)
    if model.builder.in_a_file:
        files[LAYOUT_FILE] = json_text(config_of(job, layout))
        program = ["-m", "autotune.workloads.module", LAYOUT_FILE]
        about = f"The line trains {model.name} on the inputs that it returns, and times each step."
    else:
        program, about = [SCRIPT], f"{SCRIPT} stands for your training script."
    notes = [
        about,
        f"{file} holds the settings for your own training loop.",
        job.precision != "fp32" and f"Call the module under torch.autocast in {job.precision}.",
        layout.recompute == "full" and f"Wrap each {blocks} in torch's checkpoint_wrapper.",
        "fully_shard" in content
        and blocks
        and f"Call fully_shard on each {blocks}, then the root.",
    ]
    return Export(
        content=content,
        files=files,
        argv=[*torchrun(job), *program],
        env=thread_variables(layout),
        notes=(*present(notes), *launch_notes(job, None)),
    )
