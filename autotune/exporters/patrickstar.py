"""The config that PatrickStar's `initialize_engine` takes (version 0.4.6)."""

from collections.abc import Mapping
from typing import Any

from autotune.exporters.base import Export, json_text, present, refuse
from autotune.exporters.launch import SCRIPT, launch_notes, thread_variables, torchrun
from autotune.exporters.run import LEARNING_RATE, MAX_GRAD_NORM, TrainingRun
from autotune.models.shape import Shape

FILE = "patrickstar.json"
CHUNK_STEP = 2**20  # elements


def export(config: Mapping[str, Any]) -> Export:
    run = TrainingRun.of(config)
    refuse(
        (run.gpus != run.dp or run.ep > 1, "PatrickStar has data parallelism only"),
        (
            (run.zero, run.offload) != (3, "full"),
            "PatrickStar always shards and offloads everything (zero 3, offload full)",
        ),
        (run.accumulation > 1, "PatrickStar's gradients overwrite its weights, so none accumulate"),
        (run.recompute == "selective", "PatrickStar recomputes whole layers or nothing"),
        (run.precision not in ("fp16", "bf16"), "PatrickStar trains in fp16 only"),
        (run.lora_rank or run.optimizer != "adamw", "PatrickStar trains all weights, with Adam"),
    )
    adam = {"lr": LEARNING_RATE, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0}
    scaling = {"loss_scale": 0, "initial_scale_power": 16, "loss_scale_window": 1000}
    content = {
        "optimizer": {"type": "AdamW", "params": adam | {"use_hybrid_adam": True}},
        "fp16": {"enabled": True, **scaling, "hysteresis": 2, "min_loss_scale": 1},
        "gradient_clipping": MAX_GRAD_NORM,
        "default_chunk_size": _chunk_elements(run.shape),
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
        f"DataLoader a batch size of {run.micro_batch}.",
        run.recompute == "full" and "Turn on gradient checkpointing in the model.",
        run.precision == "bf16" and "PatrickStar has no bf16, so this trains in fp16.",
    ]
    return Export(
        content=content,
        files={FILE: json_text(content)},
        argv=[*torchrun(run), SCRIPT, "--config", FILE],
        env=thread_variables(run),
        notes=(*launch_notes(run), *present(notes)),
    )


def _chunk_elements(shape: Shape) -> int:
    """A chunk must hold any one module. Whole layers fill it with the least waste."""
    layers = -(-shape.embedding_parameters // shape.layer_parameters)
    return -(-layers * shape.layer_parameters // CHUNK_STEP) * CHUNK_STEP
