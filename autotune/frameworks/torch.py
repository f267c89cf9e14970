"""Settings for a training loop of one's own in PyTorch, named after the calls that take them."""

from dataclasses import replace
from typing import Any

from autotune.frameworks.adapters import DTYPES, adapter_files, adapter_notes
from autotune.frameworks.base import Target
from autotune.frameworks.builtin import left_out, refusal
from autotune.frameworks.hyperparameters import hyperparameters
from autotune.frameworks.profile import Rules
from autotune.frameworks.torchrun import SCRIPT, launch_notes, thread_variables, torchrun
from autotune.launch.export import Export, json_text, present
from autotune.settings.training import Job, Layout

FILE = "torch.json"
LAYOUT_FILE = "layout.json"
_WORKLOAD = ["-m", "autotune.workloads.train", LAYOUT_FILE]


def export(job: Job, layout: Layout) -> Export:
    mesh = {"pp": layout.pp, "dp": layout.dp, "cp": layout.cp, "tp": layout.tp}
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
    }
    if layout.zero:
        content["fully_shard"] = {
            "reshard_after_forward": layout.zero == 3,
            "mp_policy": {"param_dtype": DTYPES[job.precision], "reduce_dtype": "float32"},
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
    if layout.pp > 1:
        content["pipelining"] = {
            "schedule": pipeline_schedule(layout),
            "n_microbatches": layout.accumulation,
            "layers": [list(chunk) for chunk in layout.chunk_layers(job.shape.layers)],
        }
    if settings := hyperparameters(job).config:
        content["model_config"] = dict(settings)
    notes = [
        f"{FILE} holds the arguments of the torch.distributed calls for your own training loop.",
        not layout.zero
        and layout.dp * layout.cp > 1
        and "Wrap your model in DistributedDataParallel.",
        job.precision == "fp8" and "Convert its linear layers with torchao.float8.",
    ]
    files = {FILE: json_text(content)} | adapter_files(job)
    own = replace(layout, framework="torch")
    program, about = [SCRIPT, "--config", FILE], launch_notes(job)
    if not refusal(job, own):
        model = {"hf_config": dict(settings)} if settings else {}
        files[LAYOUT_FILE] = json_text(job.config | own.settings() | model)
        if missing := left_out(job, own):
            about += (
                f"The model has {missing}, which the built-in workload would not build. To time "
                f"the layout without that, run `{' '.join(_WORKLOAD)}` in place of your script.",
            )
        else:
            program = _WORKLOAD
            about = (
                "The line trains this model from random weights on synthetic tokens, and prints "
                "each step's time.",
                *launch_notes(job, None),
            )
    return Export(
        content=content,
        files=files,
        argv=[*torchrun(job), *program],
        env=thread_variables(layout),
        notes=(*about, *present(notes), *adapter_notes(job)),
    )


def pipeline_schedule(layout: Layout) -> str:
    """Its name in torch.distributed.pipelining."""
    if layout.chunks_per_rank > 1:
        return "Interleaved1F1B"
    # 1F1B refuses fewer micro-batches than stages, where it would be GPipe anyway.
    return "1F1B" if layout.accumulation >= layout.pp else "GPipe"


def _grid_refusal(job: Job, layout: Layout) -> str | None:
    if layout.tp > 1 and job.runs_transformers:
        return "only DeepSpeed's AutoTP splits a transformers model unported"
    return None


def _states_refusal(job: Job, layout: Layout) -> str | None:
    if layout.zero == 0 and layout.cp * layout.ep > 1:
        return "native torch runs cp and ep under FSDP (zero 2 or 3)"
    return None


RULES = Rules(grid=_grid_refusal, states=_states_refusal)
TARGET = Target(export=export, file_placeholder="torch_config")
