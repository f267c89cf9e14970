"""The YAML that `accelerate launch` reads. Checked against accelerate 1.16.0."""

from typing import Any

import yaml

from autotune.frameworks import deepspeed
from autotune.frameworks.adapters import adapter_files, adapter_notes
from autotune.frameworks.base import Target
from autotune.frameworks.hyperparameters import MAX_GRAD_NORM
from autotune.frameworks.torchrun import (
    SCRIPT,
    launch_notes,
    ranks_per_node,
    thread_variables,
)
from autotune.frameworks.transformers import check_fsdp, uses_deepspeed, uses_fsdp
from autotune.launch.export import MASTER_ADDR, NODE_RANK, Export, present, refuse
from autotune.settings.training import Job, Layout

FILE = "accelerate.yaml"
PORT = 29500


def export(job: Job, layout: Layout) -> Export:
    _check(job, layout)
    content: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU" if job.cluster.gpus > 1 else "NO",
        "mixed_precision": "no" if job.precision == "fp32" else job.precision,
        "num_machines": job.cluster.nodes,
        "num_processes": job.cluster.nodes * ranks_per_node(job),
    }
    if uses_deepspeed(layout):
        content |= {"distributed_type": "DEEPSPEED", "deepspeed_config": _deepspeed(job, layout)}
    elif uses_fsdp(layout):
        content |= {"distributed_type": "FSDP", "fsdp_config": _fsdp(job, layout)}
    if layout.tp * layout.cp > 1:
        content["parallelism_config"] = _parallelism(layout)
    if job.precision == "fp8":
        content["fp8_config"] = {"backend": "AO"}
    argv = ["accelerate", "launch", "--config_file", FILE]
    if not uses_deepspeed(layout):
        argv += ["--gradient_accumulation_steps", str(layout.accumulation)]
    if job.cluster.nodes > 1:
        content |= {"main_process_port": PORT, "rdzv_backend": "static", "same_network": True}
        argv += ["--main_process_ip", MASTER_ADDR, "--machine_rank", NODE_RANK]
    return Export(
        content=content,
        files={FILE: yaml.safe_dump(content, sort_keys=False)} | adapter_files(job),
        argv=[*argv, SCRIPT],
        env=thread_variables(layout),
        notes=(*launch_notes(job), *_notes(job, layout), *adapter_notes(job)),
    )


def _check(job: Job, layout: Layout) -> None:
    refuse(
        (job.on_cpu, "accelerate launch starts CPU ranks only through MPI"),
        (layout.pp > 1, "accelerate has no pipeline parallelism for training"),
        (layout.ep > 1, "accelerate's YAML has no expert parallelism"),
        (layout.tensor_grid, f"accelerate has no {layout.tp_mode} tensor parallelism"),
        (layout.splits_sequence, "accelerate's tensor parallelism does not split the sequence"),
        (layout.recompute == "selective", "accelerate recomputes whole layers or nothing"),
    )
    if uses_deepspeed(layout):
        deepspeed.check(job, layout)
        refuse((layout.tp > 1, "accelerate's YAML has no key for DeepSpeed's AutoTP"))
    else:
        check_fsdp(layout)
        shards = uses_fsdp(layout) and layout.dp * layout.cp > 1
        refuse(
            (layout.tp * layout.cp > 1 and not shards, "accelerate's tp and cp need FSDP shards")
        )


def _deepspeed(job: Job, layout: Layout) -> dict[str, Any]:
    settings = {
        "zero_stage": layout.zero,
        "offload_optimizer_device": "none" if layout.offload == "none" else "cpu",
        "offload_param_device": "cpu" if layout.offload == "full" else "none",
        "gradient_accumulation_steps": layout.accumulation,
        "gradient_clipping": MAX_GRAD_NORM,
        "zero3_init_flag": layout.zero == 3,
    }
    # The default launcher across nodes is pdsh, over ssh.
    return settings | (
        {"deepspeed_multinode_launcher": "standard"} if job.cluster.nodes > 1 else {}
    )


def _fsdp(job: Job, layout: Layout) -> dict[str, Any]:
    return {
        "fsdp_version": 2,
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "fsdp_reshard_after_forward": layout.zero == 3,
        "fsdp_offload_params": layout.offload != "none",
        "fsdp_activation_checkpointing": layout.recompute == "full",
        "fsdp_cpu_ram_efficient_loading": layout.tp == 1 and job.weight_bits == 16,
        "fsdp_state_dict_type": "SHARDED_STATE_DICT",
    }


def _parallelism(layout: Layout) -> dict[str, int]:
    sizes = {"dp_replicate": 1, "dp_shard": layout.dp, "tp": layout.tp, "cp": layout.cp}
    return {f"parallelism_config_{name}_size": size for name, size in sizes.items()}


def _notes(job: Job, layout: Layout) -> tuple[str, ...]:
    return present(
        [
            job.cluster.nodes > 1 and f"Set NODE_RANK from 0 to {job.cluster.nodes - 1}.",
            f"Give the DataLoader a batch size of {layout.micro_batch}.",
            layout.recompute == "full"
            and not uses_fsdp(layout)
            and "The YAML cannot turn on recomputation: use model.gradient_checkpointing_enable().",
            uses_fsdp(layout)
            and layout.accumulation > 1
            and "Use GradientAccumulationPlugin(sync_each_batch=True), or each rank keeps whole "
            "gradients.",
            layout.tp > 1
            and "Load the model already split, with transformers' tensor-parallel plan.",
            layout.cp > 1 and "Run each pass inside accelerator.maybe_context_parallel.",
        ]
    )


TARGET = Target(export=export, file_placeholder="accelerate_config", carries=("zero", "offload"))
