"""Settings for a training loop of one's own in PyTorch, named after the calls that take them."""

from dataclasses import replace
from typing import Any

from autotune.frameworks import builtin, transformers_model
from autotune.frameworks.export import (
    SCRIPT,
    Export,
    json_text,
    launch_notes,
    present,
    refuse,
    thread_variables,
    torchrun,
)
from autotune.frameworks.hyperparameters import hyperparameters
from autotune.frameworks.profile import Rules
from autotune.frameworks.rules import fixed_gradients
from autotune.frameworks.software import expert_tp, shard_groups, software_of
from autotune.frameworks.targets import DATA_SETTINGS, SHARED_SETTINGS, Target
from autotune.frameworks.transformers_model import DTYPES, adapter_files, model_notes, script_notes
from autotune.specs.inputs.settings import plain
from autotune.specs.settings.training import Job, Layout

FILE = "torch.json"
LAYOUT_FILE = "layout.json"
_WORKLOAD = "-m autotune.workloads.train"
OPTIMIZERS = {
    "adamw": "torch.optim.AdamW",
    "adamw-bf16": "torch.optim.AdamW on bf16 weights",
    "adamw-bf16-moments": "an AdamW that keeps its moments in bf16",
    "adamw-8bit": "an 8-bit AdamW: bitsandbytes', or torchao's under FSDP",
    "adafactor": "transformers.Adafactor",
    "muon": "torch.optim.Muon for the blocks' matrices, and AdamW for the rest",
}


def _write(job: Job, layout: Layout) -> Export:
    software, groups = software_of(job, layout), shard_groups(layout)
    replicas = {"dp_replicate": groups} if groups > 1 else {}
    mesh = {"pp": layout.pp, **replicas, "dp": layout.dp // groups, "cp": layout.cp}
    mesh["tp"] = layout.tp
    content: dict[str, Any] = {
        "init_device_mesh": {
            "device_type": job.cluster.device,
            "mesh_shape": list(mesh.values()),
            "mesh_dim_names": list(mesh),
        },
        "micro_batch": layout.micro_batch,
        "accumulation": layout.accumulation,
        "precision": job.precision,
        "optimizer": job.optimizer,
        "recompute": layout.recompute,
        "software": {key: value for key, value in plain(software).items() if value is not None},
    }
    if layout.recompute_layers:
        content["recompute_layers"] = layout.recompute_layers
    if job.mtp_layers:
        content["mtp_layers"] = job.mtp_layers
    if layout.zero:
        content["fully_shard"] = {
            "reshard_after_forward": layout.zero == 3,
            "mp_policy": {
                "param_dtype": DTYPES[job.precision],
                "reduce_dtype": DTYPES[software.grad_precision or "fp32"],
            },
            "offload_policy": "OffloadPolicy" if layout.offload == "none" else "CPUOffloadPolicy",
        }
    if layout.tp > 1:
        content["tensor_parallel"] = {
            "mode": layout.tp_mode,
            "depth": layout.tp_depth,
            "sequence_parallel": layout.splits_sequence,
        }
    if layout.ep > 1:
        content["expert_parallel"] = {"size": layout.ep}
    if job.architecture.experts > 1 and expert_tp(layout) != layout.tp:
        content["expert_parallel"] = {"size": layout.ep, "tensor_size": expert_tp(layout)}
    if layout.pp > 1:
        content["pipelining"] = {
            "schedule": pipeline_schedule(layout),
            "n_microbatches": layout.accumulation,
            "layers": [list(chunk) for chunk in layout.chunk_layers(job.architecture.layers)],
        }
    if settings := hyperparameters(job).config:
        content["model_config"] = dict(settings)
    notes = [
        f"{FILE} holds the arguments of the torch.distributed calls for your own training loop.",
        not layout.zero
        and layout.dp * layout.cp > 1
        and "Wrap your model in DistributedDataParallel.",
        job.precision in ("fp8", "fp4")
        and f"Convert its linear layers to {software.fp8_recipe or 'nvfp4'} with torchao.",
        job.optimizer != "adamw" and f"Use {OPTIMIZERS[job.optimizer]}.",
        software.compile and "Call compile() on each block.",
    ]
    files = {FILE: json_text(content)} | adapter_files(job)
    if not builtin.refusal(job, layout):
        model = {"hf_config": dict(settings)} if settings else {}
        files[LAYOUT_FILE] = json_text(job.config | layout.settings() | model)
        missing = builtin.left_out(job, layout)
        notes.append(
            f"To time the layout first, on random weights and tokens, run `{_WORKLOAD}` on "
            f"{LAYOUT_FILE} in place of your script."
            + (f" That leaves out {missing}." if missing else "")
        )
    return Export(
        content=content,
        files=files,
        argv=[*torchrun(job), SCRIPT, "--config", FILE],
        env=thread_variables(layout),
        notes=(*launch_notes(job), *present(notes), *model_notes(job, layout), *script_notes(job)),
    )


def _checked(job: Job, layout: Layout) -> Layout:
    """A loop of one's own can run any layout, so the rules of FSDP are not asked."""
    uneven = layout.dp % shard_groups(layout)
    refuse((uneven, f"dp_shard must be a multiple of cp, {layout.cp}"))
    return replace(layout, framework="torch")


def pipeline_schedule(layout: Layout) -> str:
    """Its name in torch.distributed.pipelining."""
    if layout.chunks_per_rank > 1:
        return "Interleaved1F1B"
    # 1F1B refuses fewer micro-batches than stages, where it would be GPipe anyway.
    return "1F1B" if layout.accumulation >= layout.pp else "GPipe"


def _unplanned(job: Job, layout: Layout) -> str | None:
    if layout.tp > 1 and transformers_model.is_used(job, layout):
        return "only DeepSpeed's AutoTP splits a transformers model unported"
    tensor = expert_tp(layout)
    if not (job.model.is_plain or transformers_model.is_used(job, layout)):
        # Only torchtitan has native code for such a model.
        if layout.cp > 1:
            return "on native torch, cp is planned for plain decoders only"
        if job.architecture.experts > 1 and tensor > 1:
            return "torchtitan keeps each expert whole, so it needs expert_tp 1"
    return None


def _grid_refusal(job: Job, layout: Layout) -> str | None:
    tensor = expert_tp(layout)
    folded = job.architecture.experts > 1 and tensor != layout.tp
    if folded and (tensor > 1 or layout.ep % layout.tp):
        return f"on native torch expert_tp is tp, or 1 with ep a multiple of tp {layout.tp}"
    if layout.cuda_graphs == "full" and job.architecture.experts > 1:
        return "experts that drop no token wait for the host, which a CUDA graph cannot"
    if job.optimizer == "adamw-bf16-moments" and job.on_cpu:
        return "torch's AdamW keeps bf16 moments beside fp32 weights only on a GPU"
    return None


def _states_refusal(job: Job, layout: Layout) -> str | None:
    if layout.zero == 0 and layout.cp * layout.ep > 1:
        return "native torch runs cp and ep under FSDP (zero 2 or 3)"
    if job.optimizer == "muon" and layout.zero:
        return "torch's Muon works on whole matrices, which FSDP would cut up"
    if layout.dp_shard and layout.dp_shard < layout.shards:
        if layout.dp_shard % layout.cp:
            return "FSDP shards over the context ranks, so dp_shard must be a multiple of cp"
        if layout.dp_shard * layout.tp % (layout.ep * expert_tp(layout)):
            return f"ep {layout.ep} does not fit inside a group of dp_shard {layout.dp_shard}"
        if layout.dp_shard == layout.cp and transformers_model.is_used(job, layout):
            return "accelerate cannot replicate a model that only its context ranks shard"
    if layout.cuda_graphs == "full" and layout.offload != "none":
        return "offload waits for the host, which a CUDA graph cannot"
    if layout.recompute == "selective" and layout.recompute_modules not in (None, ("per_op",)):
        return "native torch's selective recomputation is per_op"
    return fixed_gradients(job, layout)


RULES = Rules(grid=_grid_refusal, states=_states_refusal, planned=_unplanned)
TARGET = Target(
    name="torch",
    title="your own PyTorch loop",
    own_loop=True,
    check=_checked,
    write=_write,
    settings=(*SHARED_SETTINGS, *DATA_SETTINGS, "trained_parts"),
    file_placeholder="torch_config",
)
