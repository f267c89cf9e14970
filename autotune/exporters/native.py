"""Settings for a training loop of one's own in PyTorch, named after the calls that take them."""

from collections.abc import Mapping
from typing import Any

from autotune.exporters.adapters import DTYPES, adapter_files, adapter_notes
from autotune.exporters.base import Export, json_text, present
from autotune.exporters.builtin import left_out, unsupported
from autotune.exporters.launch import SCRIPT, launch_notes, thread_variables, torchrun
from autotune.exporters.run import TrainingRun

FILE = "torch.json"
LAYOUT_FILE = "layout.json"
_WORKLOAD = ["-m", "autotune.workloads.train", LAYOUT_FILE]


def export(config: Mapping[str, Any]) -> Export:
    run = TrainingRun.of(config)
    mesh = {"pp": run.pp, "dp": run.dp, "cp": run.cp, "tp": run.tp}
    content: dict[str, Any] = {
        "init_device_mesh": {
            "device_type": run.device,
            "mesh_shape": list(mesh.values()),
            "mesh_dim_names": list(mesh),
        },
        "micro_batch": run.micro_batch,
        "accumulation": run.accumulation,
        "precision": run.precision,
        "optimizer": run.optimizer,
        "recompute": run.recompute,
    }
    if run.zero:
        content["fully_shard"] = {
            "reshard_after_forward": run.zero == 3,
            "mp_policy": {"param_dtype": DTYPES[run.precision], "reduce_dtype": "float32"},
            "offload_policy": "OffloadPolicy" if run.offload == "none" else "CPUOffloadPolicy",
        }
    if run.tp > 1:
        content["tensor_parallel"] = {
            "mode": run.tp_mode,
            "depth": run.tp_depth,
            "sequence_parallel": run.splits_sequence,
        }
    if run.ep > 1:
        content["expert_parallel"] = {"size": run.ep}
    if run.pp > 1:
        content["pipelining"] = {
            "schedule": pipeline_schedule(run),
            "n_microbatches": run.accumulation,
            "layers": [list(chunk) for chunk in run.chunk_layers],
        }
    if settings := run.hyperparameters.config:
        content["model_config"] = dict(settings)
    notes = [
        f"{FILE} holds the arguments of the torch.distributed calls for your own training loop.",
        not run.zero and run.dp * run.cp > 1 and "Wrap your model in DistributedDataParallel.",
        run.precision == "fp8" and "Convert its linear layers with torchao.float8.",
    ]
    files = {FILE: json_text(content)} | adapter_files(run)
    layout = {key: value for key, value in config.items() if key != "evidence"}
    layout["framework"] = "torch"
    if settings:
        layout["hf_config"] = dict(settings)
    program, about = [SCRIPT, "--config", FILE], launch_notes(run)
    if not unsupported(layout):
        files[LAYOUT_FILE] = json_text(layout)
        if missing := left_out(TrainingRun.of(layout)):
            about += (
                f"The model has {missing}, which the built-in workload would not build. To time "
                f"the layout without that, run `{' '.join(_WORKLOAD)}` in place of your script.",
            )
        else:
            program = _WORKLOAD
            about = (
                "The line trains this model from random weights on synthetic tokens, and prints "
                "each step's time.",
                *launch_notes(run, None),
            )
    return Export(
        content=content,
        files=files,
        argv=[*torchrun(run), *program],
        env=thread_variables(run),
        notes=(*about, *present(notes), *adapter_notes(run)),
    )


def pipeline_schedule(run: TrainingRun) -> str:
    """Its name in torch.distributed.pipelining."""
    if run.chunks_per_rank > 1:
        return "Interleaved1F1B"
    # 1F1B refuses fewer micro-batches than stages, where it would be GPipe anyway.
    return "1F1B" if run.accumulation >= run.pp else "GPipe"
