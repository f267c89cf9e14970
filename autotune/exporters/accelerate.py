"""The YAML that `accelerate launch` reads. Checked against accelerate 1.16.0."""

from collections.abc import Mapping
from typing import Any

import yaml

from autotune.exporters import deepspeed
from autotune.exporters.adapters import adapter_files, adapter_notes
from autotune.exporters.base import Export, present, refuse
from autotune.exporters.launch import (
    MASTER_ADDR,
    NODE_RANK,
    SCRIPT,
    launch_notes,
    ranks_per_node,
    thread_variables,
)
from autotune.exporters.run import MAX_GRAD_NORM, TrainingRun
from autotune.exporters.transformers import check_fsdp, uses_deepspeed, uses_fsdp

FILE = "accelerate.yaml"
PORT = 29500


def export(config: Mapping[str, Any]) -> Export:
    run = TrainingRun.of(config)
    _check(run)
    content: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU" if run.gpus > 1 else "NO",
        "mixed_precision": "no" if run.precision == "fp32" else run.precision,
        "num_machines": run.nodes,
        "num_processes": run.nodes * ranks_per_node(run),
    }
    if uses_deepspeed(run):
        content |= {"distributed_type": "DEEPSPEED", "deepspeed_config": _deepspeed(run)}
    elif uses_fsdp(run):
        content |= {"distributed_type": "FSDP", "fsdp_config": _fsdp(run)}
    if run.tp * run.cp > 1:
        content["parallelism_config"] = _parallelism(run)
    if run.precision == "fp8":
        content["fp8_config"] = {"backend": "AO"}
    argv = ["accelerate", "launch", "--config_file", FILE]
    if not uses_deepspeed(run):
        argv += ["--gradient_accumulation_steps", str(run.accumulation)]
    if run.nodes > 1:
        content |= {"main_process_port": PORT, "rdzv_backend": "static", "same_network": True}
        argv += ["--main_process_ip", MASTER_ADDR, "--machine_rank", NODE_RANK]
    return Export(
        content=content,
        files={FILE: yaml.safe_dump(content, sort_keys=False)} | adapter_files(run),
        argv=[*argv, SCRIPT],
        env=thread_variables(run),
        notes=(*launch_notes(run), *_notes(run), *adapter_notes(run)),
    )


def _check(run: TrainingRun) -> None:
    refuse(
        (run.on_cpu, "accelerate launch starts CPU ranks only through MPI"),
        (run.pp > 1, "accelerate has no pipeline parallelism for training"),
        (run.ep > 1, "accelerate's YAML has no expert parallelism"),
        (run.tensor_grid, f"accelerate has no {run.tp_mode} tensor parallelism"),
        (run.splits_sequence, "accelerate's tensor parallelism does not split the sequence"),
        (run.recompute == "selective", "accelerate recomputes whole layers or nothing"),
    )
    if uses_deepspeed(run):
        deepspeed.check(run)
        refuse((run.tp > 1, "accelerate's YAML has no key for DeepSpeed's AutoTP"))
    else:
        check_fsdp(run)
        shards = uses_fsdp(run) and run.dp * run.cp > 1
        refuse((run.tp * run.cp > 1 and not shards, "accelerate's tp and cp need FSDP shards"))


def _deepspeed(run: TrainingRun) -> dict[str, Any]:
    settings = {
        "zero_stage": run.zero,
        "offload_optimizer_device": "none" if run.offload == "none" else "cpu",
        "offload_param_device": "cpu" if run.offload == "full" else "none",
        "gradient_accumulation_steps": run.accumulation,
        "gradient_clipping": MAX_GRAD_NORM,
        "zero3_init_flag": run.zero == 3,
    }
    # The default launcher across nodes is pdsh, over ssh.
    return settings | ({"deepspeed_multinode_launcher": "standard"} if run.nodes > 1 else {})


def _fsdp(run: TrainingRun) -> dict[str, Any]:
    return {
        "fsdp_version": 2,
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "fsdp_reshard_after_forward": run.zero == 3,
        "fsdp_offload_params": run.offload != "none",
        "fsdp_activation_checkpointing": run.recompute == "full",
        "fsdp_cpu_ram_efficient_loading": run.tp == 1 and run.weight_bits == 16,
        "fsdp_state_dict_type": "SHARDED_STATE_DICT",
    }


def _parallelism(run: TrainingRun) -> dict[str, int]:
    sizes = {"dp_replicate": 1, "dp_shard": run.dp, "tp": run.tp, "cp": run.cp}
    return {f"parallelism_config_{name}_size": size for name, size in sizes.items()}


def _notes(run: TrainingRun) -> tuple[str, ...]:
    return present(
        [
            run.nodes > 1 and f"Set NODE_RANK from 0 to {run.nodes - 1}.",
            f"Give the DataLoader a batch size of {run.micro_batch}.",
            run.recompute == "full"
            and not uses_fsdp(run)
            and "The YAML cannot turn on recomputation: use model.gradient_checkpointing_enable().",
            uses_fsdp(run)
            and run.accumulation > 1
            and "Use GradientAccumulationPlugin(sync_each_batch=True), or each rank keeps whole "
            "gradients.",
            run.tp > 1 and "Load the model already split, with transformers' tensor-parallel plan.",
            run.cp > 1 and "Run each pass inside accelerator.maybe_context_parallel.",
        ]
    )
