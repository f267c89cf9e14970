"""The config that PatrickStar's `initialize_engine` takes (version 0.4.6)."""

from autotune.frameworks.export import (
    SCRIPT,
    Export,
    json_text,
    launch_notes,
    present,
    thread_variables,
    torchrun,
)
from autotune.frameworks.hyperparameters import LEARNING_RATE, MAX_GRAD_NORM, traits
from autotune.frameworks.profile import Rules
from autotune.frameworks.rules import enforce, fixed_gradients
from autotune.frameworks.targets import Target
from autotune.specs.models.architecture import Architecture
from autotune.specs.settings.training import Job, Layout

FILE = "patrickstar.json"
CHUNK_STEP = 2**20  # elements


def _write(job: Job, layout: Layout) -> Export:
    adam = {"lr": LEARNING_RATE, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0}
    scaling = {"loss_scale": 0, "initial_scale_power": 16, "loss_scale_window": 1000}
    content = {
        "optimizer": {"type": "AdamW", "params": adam | {"use_hybrid_adam": True}},
        "fp16": {"enabled": True, **scaling, "hysteresis": 2, "min_loss_scale": 1},
        "gradient_clipping": MAX_GRAD_NORM,
        "default_chunk_size": _chunk_elements(job.architecture),
        "release_after_init": False,
        "use_cpu_embedding": False,
        "client": {
            "mem_tracer": {"use_async_mem_monitor": True, "with_static_partition": False},
            "opts": {
                "with_mem_saving_comm": True,
                "with_mem_cache": True,
                "with_async_move": False,
            },
        },
    }
    notes = [
        "In it, pass the JSON to patrickstar.runtime.initialize_engine as config, and give the "
        f"DataLoader a batch size of {layout.micro_batch}.",
        layout.recompute == "full" and "Turn on gradient checkpointing in the model.",
        job.precision == "bf16" and "PatrickStar has no bf16, so this trains in fp16.",
    ]
    return Export(
        content=content,
        files={FILE: json_text(content)},
        argv=[*torchrun(job), SCRIPT, "--config", FILE],
        env=thread_variables(layout),
        notes=(*launch_notes(job), *present(notes)),
    )


def _chunk_elements(model: Architecture) -> int:
    """A chunk must hold any one module. Whole layers fill it with the least waste."""
    layer = max(sum(part.parameters for part in block.parts) for block in model.kinds)
    layers = -(-model.table_parameters // layer)
    return -(-layers * layer // CHUNK_STEP) * CHUNK_STEP


def _grid_refusal(job: Job, layout: Layout) -> str | None:
    return "PatrickStar trains in fp16 only" if job.precision == "fp32" else None


def _unplanned(job: Job, layout: Layout) -> str | None:
    if not traits(job).dense_gpt:
        return "PatrickStar has layers for dense GPT-family models only"
    return None


RULES = Rules(grid=_grid_refusal, states=fixed_gradients, planned=_unplanned)
TARGET = Target(
    name="patrickstar",
    title="your own loop on PatrickStar",
    own_loop=True,
    check=lambda job, layout: enforce(job, layout, "patrickstar"),
    write=_write,
    file_placeholder="patrickstar_config",
)
