"""Colossal-AI: a Booster plugin's arguments, or the legacy config for 2d, 2.5d and 3d.

Checked against the source of colossalai 0.5.0.
"""

from pprint import pformat
from typing import Any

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
from autotune.frameworks.hyperparameters import (
    MAX_GRAD_NORM,
    TRY_TRANSFORMERS,
    hyperparameters,
    model_type,
)
from autotune.frameworks.profile import Rules
from autotune.frameworks.rules import enforce, fixed_gradients
from autotune.frameworks.targets import Target
from autotune.specs.settings.training import Job, Layout

BOOSTER_FILE = "colossalai.json"
LEGACY_FILE = "colossalai_config.py"
# From shardformer/policies and shardformer/modeling, by model_type.
_WITH_POLICY = ("bloom", "falcon", "gpt2", "gptj", "llama", "mistral", "mixtral", "opt", "qwen2")
_IGNORE_SEQUENCE_PARALLELISM = ("falcon", "gptj", "mistral", "opt")
_FLASH_IS_PLAIN_CAUSAL = ("llama", "mistral", "qwen2")


def _write(job: Job, layout: Layout) -> Export:
    if layout.tensor_grid:
        content = _legacy(job, layout)
        name, text, notes = LEGACY_FILE, _legacy_text(content), _legacy_notes(job, layout)
    else:
        content = _gemini(job, layout) if layout.zero == 3 else _hybrid(job, layout)
        name, text, notes = BOOSTER_FILE, json_text(content), _booster_notes(job, layout)
    return Export(
        content=content,
        files={name: text},
        argv=[*torchrun(job), SCRIPT, "--config", name],
        env=thread_variables(layout),
        notes=(*launch_notes(job), *notes),
    )


def _uses_shardformer(layout: Layout) -> bool:
    """Shardformer replaces parts of the user's model, by a policy for each architecture."""
    return layout.zero < 3 or layout.tp > 1


def _checked(job: Job, layout: Layout) -> Layout:
    own = enforce(job, layout, "colossalai")
    if _uses_shardformer(own) and not own.tensor_grid:
        check_model(job)
    return own


def _sequence_refusal(job: Job, layout: Layout) -> str | None:
    if not layout.splits_sequence:
        return None
    kind = model_type(job)
    if kind in _IGNORE_SEQUENCE_PARALLELISM:
        return f"Colossal-AI ignores sequence parallelism for {kind}"
    if layout.pp > 1 and kind == "mixtral":
        return "Colossal-AI has no sequence parallelism in a pipeline for mixtral"
    return None


def _hybrid(job: Job, layout: Layout) -> dict[str, Any]:
    arguments = _shared_arguments(job, layout) | {
        "pp_size": layout.pp,
        # The ranks are planned as in Megatron: pipeline stages outermost, then replicas, then tp.
        "dp_outside": False,
        "zero_stage": layout.zero,
        "cpu_offload": layout.offload != "none",
    }
    if layout.dp_overlap is not None:
        arguments["overlap_communication"] = layout.dp_overlap
    if layout.splits_sequence:
        arguments["enable_sequence_parallelism"] = True
        arguments |= {"sequence_parallelism_mode": "split_gather", "sp_size": 1}
    if layout.pp > 1:
        arguments["num_microbatches"] = layout.accumulation
    if layout.chunks_per_rank > 1:
        arguments |= {"pp_style": "interleaved", "num_model_chunks": layout.chunks_per_rank}
    if not layout.is_even(job.shape.layers):
        arguments["num_layers_per_stage"] = [
            len(chunk) for chunk in layout.chunk_layers(job.shape.layers)
        ]
    return _booster(layout, "HybridParallelPlugin", arguments)


def _gemini(job: Job, layout: Layout) -> dict[str, Any]:
    arguments = _shared_arguments(job, layout) | {
        **({} if layout.dp_overlap is None else {"enable_async_reduce": layout.dp_overlap}),
        "placement_policy": "static",
        "shard_param_frac": 1.0,
        "offload_optim_frac": float(layout.offload != "none"),
        "offload_param_frac": float(layout.offload == "full"),
        "pin_memory": layout.offload != "none",
        "enable_gradient_accumulation": layout.accumulation > 1,
    }
    return _booster(layout, "GeminiPlugin", arguments)


def _shared_arguments(job: Job, layout: Layout) -> dict[str, Any]:
    return {
        "tp_size": layout.tp,
        "precision": job.precision,
        "max_norm": MAX_GRAD_NORM,
        "enable_flash_attention": job.attention == "flash",
    }


def _booster(layout: Layout, plugin: str, arguments: dict[str, Any]) -> dict[str, Any]:
    batch_size, accumulation = _loader_batch(layout)
    return {
        "plugin": plugin,
        "arguments": arguments,
        "batch_size": batch_size,
        "gradient_accumulation": accumulation,
        "gradient_checkpointing": layout.recompute == "full",
    }


def _loader_batch(layout: Layout) -> tuple[int, int]:
    """(sequences in a loader's batch, batches in a step). A pipeline cuts up one batch itself."""
    if layout.pp > 1:
        return layout.micro_batch * layout.accumulation, 1
    return layout.micro_batch, layout.accumulation


def _booster_notes(job: Job, layout: Layout) -> tuple[str, ...]:
    kind = hyperparameters(job).model_type if _uses_shardformer(layout) else None
    return present(
        [
            'In it, build Booster(plugin=getattr(colossalai.booster.plugin, config["plugin"])'
            '(**config["arguments"])), and apply the other three keys yourself.',
            (layout.zero == 3 or layout.offload != "none")
            and "Use colossalai.nn.optimizer.HybridAdam. Neither Gemini nor offload works with "
            "torch's optimizers.",
            kind
            and kind not in _WITH_POLICY
            and f"Colossal-AI has no Shardformer policy for {kind}, so you must write one.",
        ]
    )


def _legacy(job: Job, layout: Layout) -> dict[str, Any]:
    mode = layout.tp_mode
    tensor: dict[str, Any] = {"size": layout.tp, "mode": mode}
    if mode == "2.5d":
        tensor["depth"] = layout.tp_depth
    batch_size, accumulation = _loader_batch(layout)
    content = {
        "parallel": {"pipeline": layout.pp, "tensor": tensor},
        "BATCH_SIZE": batch_size,
        "SEQ_LEN": job.seq_len,
        "model": {"checkpoint": layout.recompute == "full"},
        "clip_grad_norm": MAX_GRAD_NORM,
    }
    if settings := hyperparameters(job).config:
        content["MODEL_CONFIG"] = dict(settings)
    if layout.pp > 1:
        content["NUM_MICRO_BATCHES"] = layout.accumulation
    if accumulation > 1:
        content["gradient_accumulation"] = accumulation
    if job.precision != "fp32":
        content["fp16"] = {"mode": "naive"}
    return content


def _legacy_text(content: dict[str, Any]) -> str:
    lines = ["from colossalai.legacy.amp import AMP_TYPE", ""]
    for name, value in content.items():
        text = '{"mode": AMP_TYPE.NAIVE}' if name == "fp16" else pformat(value, sort_dicts=False)
        lines.append(f"{name} = {text}")
    return "\n".join(lines) + "\n"


def _legacy_notes(job: Job, layout: Layout) -> tuple[str, ...]:
    return present(
        [
            "In it, call colossalai.legacy.launch_from_torch(config=args.config), and build the "
            f"model from colossalai.legacy.nn. Colossal-AI no longer maintains {layout.tp_mode}.",
            bool(hyperparameters(job).config)
            and "Give it the settings in MODEL_CONFIG, which has the keys of config.json.",
            job.precision == "bf16" and "The legacy engine has no bf16, so this trains in fp16.",
        ]
    )


def _states_refusal(job: Job, layout: Layout) -> str | None:
    if layout.zero == 3 and layout.sequence_parallel:
        return "Colossal-AI's Gemini has no sequence parallelism"
    if layout.zero and job.precision == "fp32":
        return "Colossal-AI's ZeRO trains in 16 bits only"
    return fixed_gradients(job, layout)


def check_model(job: Job) -> None:
    """Raises where no layout that Shardformer splits would train the model as it is."""
    model = hyperparameters(job)
    if job.attention == "flash" and model.model_type in _FLASH_IS_PLAIN_CAUSAL:
        dropping = "Colossal-AI's flash attention would drop the model's"
        refuse(
            (model.window, f"{dropping} sliding window"),
            (model.dropout and model.dropout.attention, f"{dropping} attention dropout"),
            remedy=TRY_TRANSFORMERS,
        )


RULES = Rules(grid=_sequence_refusal, states=_states_refusal)
TARGET = Target(
    name="colossalai",
    title="your own loop on Colossal-AI",
    own_loop=True,
    check=_checked,
    write=_write,
    file_placeholder="colossalai_config",
)
