"""The YAML that `accelerate launch` reads. Checked against accelerate 1.16.0."""

from typing import Any

import yaml

from autotune.frameworks import transformers_model
from autotune.frameworks.export import (
    MASTER_ADDR,
    NODE_RANK,
    SCRIPT,
    ByHand,
    Export,
    json_text,
    launch_notes,
    present,
    ranks_per_node,
    refuse,
    thread_variables,
)
from autotune.frameworks.hyperparameters import MAX_GRAD_NORM
from autotune.frameworks.software import shard_groups, software_of
from autotune.frameworks.targets import SCRIPT_SETTINGS, Target
from autotune.frameworks.torch.export import OPTIMIZERS
from autotune.frameworks.transformers import export as transformers
from autotune.frameworks.transformers.export import fsdp_recomputes, uses_deepspeed, uses_fsdp
from autotune.frameworks.transformers_model import adapter_files, model_notes, script_notes
from autotune.specs.settings.training import Job, Layout

FILE = "accelerate.yaml"
PORT = 29500


def _write(job: Job, layout: Layout) -> Export:
    content: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU" if job.cluster.gpus > 1 else "NO",
        "mixed_precision": transformers.mixed_precision(job, layout) or "no",
        "num_machines": job.cluster.nodes,
        "num_processes": job.cluster.nodes * ranks_per_node(job),
    }
    if uses_deepspeed(layout):
        content |= {"distributed_type": "DEEPSPEED", "deepspeed_config": _deepspeed(job, layout)}
    elif uses_fsdp(layout):
        content |= {"distributed_type": "FSDP", "fsdp_config": _fsdp(job, layout)}
    if layout.tp * layout.cp * shard_groups(layout) > 1:
        content["parallelism_config"] = _parallelism(job, layout)
    if software_of(job, layout).compile:
        content["dynamo_config"] = {"dynamo_backend": "INDUCTOR"}
    if job.precision == "fp8":
        content["fp8_config"] = {"backend": "AO"}
    argv = ["accelerate", "launch", "--config_file", FILE]
    if not uses_deepspeed(layout):
        argv += ["--gradient_accumulation_steps", str(layout.accumulation)]
    if job.cluster.nodes > 1:
        content |= {"main_process_port": PORT, "rdzv_backend": "static", "same_network": True}
        argv += ["--main_process_ip", MASTER_ADDR, "--machine_rank", NODE_RANK]
    files = {FILE: yaml.safe_dump(content, sort_keys=False)}
    if _serves_trainer(job, layout):
        files[transformers.FILE] = json_text(transformers.training_arguments(job, layout))
    return Export(
        content=content,
        files=files | adapter_files(job),
        argv=[*argv, SCRIPT],
        env=thread_variables(layout),
        notes=(*launch_notes(job), *_notes(job, layout), *script_notes(job, groups=True)),
    )


def _serves_trainer(job: Job, layout: Layout) -> bool:
    """Whether the Trainer needs this YAML, having no argument of its own for the layout."""
    beyond = layout.cp * shard_groups(layout) > 1 or job.precision == "fp8"
    return beyond and transformers_model.is_used(job, layout) and job.optimizer != "muon"


def _checked(job: Job, layout: Layout) -> Layout:
    refuse(
        (job.on_cpu, "accelerate launch starts CPU ranks only through MPI"),
        (layout.pp > 1, "accelerate has no pipeline parallelism for training"),
        (layout.ep > 1, "accelerate's YAML has no expert parallelism"),
        (layout.splits_sequence, "accelerate's tensor parallelism does not split the sequence"),
        (layout.fused_loss == "chunked" and job.task == "lm", "the chunked loss is TRL's own"),
        (layout.recompute == "selective", "accelerate recomputes whole layers or nothing"),
    )
    own = transformers.on_its_engine(job, layout)
    if uses_deepspeed(own):
        keyless = "accelerate's YAML has no key for DeepSpeed's"
        refuse(
            (layout.tp > 1, f"{keyless} AutoTP"),
            (job.optimizer in ("adamw-bf16", "muon"), f"{keyless} {job.optimizer}"),
            (layout.grad_precision == "fp32" != job.precision, f"{keyless} fp32 gradients"),
            (layout.dp_overlap is False and layout.zero == 3, f"{keyless} overlap_comm"),
        )
    else:
        shards = uses_fsdp(own) and layout.shards > 1
        refuse(
            (layout.tp * layout.cp > 1 and not shards, "accelerate's tp and cp need FSDP shards"),
            (job.precision == "fp4", "accelerate does not train in fp4"),
        )
    return own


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
        "fsdp_activation_checkpointing": fsdp_recomputes(job, layout),
        "fsdp_cpu_ram_efficient_loading": layout.tp == 1 and job.weight_bits >= 16,
        "fsdp_state_dict_type": "SHARDED_STATE_DICT",
    }


def _parallelism(job: Job, layout: Layout) -> dict[str, Any]:
    groups = shard_groups(layout)
    sizes: dict[str, Any] = {"dp_replicate_size": groups, "dp_shard_size": layout.dp // groups}
    if uses_deepspeed(layout):
        sizes |= {"sp_size": layout.cp, "sp_backend": "deepspeed"}
        sizes["sp_attn_implementation"] = transformers_model.attention_implementation(job, layout)
    else:
        sizes |= {"tp_size": layout.tp, "cp_size": layout.cp}
    return {f"parallelism_config_{name}": value for name, value in sizes.items()}


def _notes(job: Job, layout: Layout) -> tuple[str, ...]:
    pieces = layout.cp * (1 if uses_deepspeed(layout) else 2)
    first = [
        job.cluster.nodes > 1 and ByHand(f"Set NODE_RANK from 0 to {job.cluster.nodes - 1}."),
        layout.cp > 1 and f"Pad each batch to a multiple of {pieces} tokens.",
        _serves_trainer(job, layout)
        and f"With the Trainer, {transformers.FILE} holds the TrainingArguments, which cover the "
        "batch, the optimizer, recomputation and the loss. A loop of your own sets them as below.",
        uses_deepspeed(layout)
        and layout.zero == 2
        and software_of(job, layout).dp_overlap
        and "The YAML has no key for overlap_comm, which the plan counts on at ZeRO-2. The "
        "transformers and deepspeed exports set it.",
        f"Give the DataLoader a batch size of {layout.micro_batch}.",
        job.optimizer != "adamw" and f"Use {OPTIMIZERS[job.optimizer]}.",
        uses_fsdp(layout)
        and layout.accumulation > 1
        and "Use GradientAccumulationPlugin(sync_each_batch=True), or each rank keeps whole "
        "gradients.",
        layout.tp > 1 and "Load the model already split, with transformers' tensor-parallel plan.",
        layout.cp > 1
        and uses_fsdp(layout)
        and "Run each pass inside accelerator.maybe_context_parallel.",
    ]
    return (*present(first), *model_notes(job, layout, recomputes=fsdp_recomputes(job, layout)))


TARGET = Target(
    name="accelerate",
    title="your script under accelerate",
    check=_checked,
    write=_write,
    settings=SCRIPT_SETTINGS,
    suits=transformers.suits,
    file_placeholder="accelerate_config",
    carries=("zero", "offload", "cp", "dp_shard", "compile"),
)
