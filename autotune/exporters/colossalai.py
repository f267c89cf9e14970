"""Colossal-AI: a Booster plugin's arguments, or the legacy config for 2d, 2.5d and 3d.

Checked against the source of colossalai 0.5.0.
"""

from collections.abc import Mapping
from pprint import pformat
from typing import Any

from autotune.exporters.base import Export, json_text, present, refuse
from autotune.exporters.hyperparameters import UNPORTED
from autotune.exporters.launch import SCRIPT, launch_notes, thread_variables, torchrun
from autotune.exporters.run import MAX_GRAD_NORM, TrainingRun

BOOSTER_FILE = "colossalai.json"
LEGACY_FILE = "colossalai_config.py"
# From shardformer/policies and shardformer/modeling, by model_type.
_WITH_POLICY = ("bloom", "falcon", "gpt2", "gptj", "llama", "mistral", "mixtral", "opt", "qwen2")
_IGNORE_SEQUENCE_PARALLELISM = ("falcon", "gptj", "mistral", "opt")
_FLASH_IS_PLAIN_CAUSAL = ("llama", "mistral", "qwen2")


def export(config: Mapping[str, Any]) -> Export:
    run = TrainingRun.of(config)
    refuse(
        (run.cp > 1 or run.ep > 1, "cp and ep are not exported for Colossal-AI"),
        (run.recompute == "selective", "Colossal-AI recomputes whole layers or nothing"),
        (run.lora_rank, "LoRA is not exported for Colossal-AI"),
        (run.optimizer != "adamw", f"{run.optimizer} is not exported for Colossal-AI"),
        (run.precision == "fp8", "fp8 is not exported for Colossal-AI"),
    )
    if run.tensor_grid:
        content = _legacy(run)
        name, text, notes = LEGACY_FILE, _legacy_text(content), _legacy_notes(run)
    else:
        if _uses_shardformer(run):
            _check_shardformer(run)
        content = _gemini(run) if run.zero == 3 else _hybrid(run)
        name, text, notes = BOOSTER_FILE, json_text(content), _booster_notes(run)
    return Export(
        content=content,
        files={name: text},
        argv=[*torchrun(run), SCRIPT, "--config", name],
        env=thread_variables(run),
        notes=(*launch_notes(run), *notes),
    )


def _uses_shardformer(run: TrainingRun) -> bool:
    """Shardformer replaces parts of the user's model, by a policy for each architecture."""
    return run.zero < 3 or run.tp > 1


def _check_shardformer(run: TrainingRun) -> None:
    model, kv_heads = run.hyperparameters, run.shape.kv_heads
    kind = model.model_type
    refuse(
        (kv_heads % run.tp, f"{kv_heads} KV heads do not split across tp {run.tp}"),
        (
            run.splits_sequence and kind in _IGNORE_SEQUENCE_PARALLELISM,
            f"Colossal-AI ignores sequence parallelism for {kind}",
        ),
        (
            run.splits_sequence and run.pp > 1 and kind == "mixtral",
            "Colossal-AI has no sequence parallelism in a pipeline for mixtral",
        ),
    )
    if run.attention == "flash" and kind in _FLASH_IS_PLAIN_CAUSAL:
        dropping = "Colossal-AI's flash attention would drop the model's"
        refuse(
            (model.window, f"{dropping} sliding window"),
            (model.dropout and model.dropout.attention, f"{dropping} attention dropout"),
            remedy=UNPORTED,
        )


def _hybrid(run: TrainingRun) -> dict[str, Any]:
    refuse(
        (run.pp > 1 and run.zero > 1, "Colossal-AI has no ZeRO-2 in a pipeline"),
        (run.offload == "full", "Colossal-AI offloads weights only in Gemini (zero 3)"),
        (run.offload != "none" and not run.zero, "Colossal-AI's offload needs a ZeRO stage"),
        (run.zero and run.precision == "fp32", "Colossal-AI's ZeRO trains in 16 bits only"),
    )
    arguments = _shared_arguments(run) | {
        "pp_size": run.pp,
        # The ranks are planned as in Megatron: pipeline stages outermost, then replicas, then tp.
        "dp_outside": False,
        "zero_stage": run.zero,
        "cpu_offload": run.offload != "none",
    }
    if run.splits_sequence:
        arguments["enable_sequence_parallelism"] = True
        arguments |= {"sequence_parallelism_mode": "split_gather", "sp_size": 1}
    if run.pp > 1:
        arguments["num_microbatches"] = run.accumulation
    if run.chunks_per_rank > 1:
        arguments |= {"pp_style": "interleaved", "num_model_chunks": run.chunks_per_rank}
    if not run.is_even:
        arguments["num_layers_per_stage"] = [len(chunk) for chunk in run.chunk_layers]
    return _booster(run, "HybridParallelPlugin", arguments)


def _gemini(run: TrainingRun) -> dict[str, Any]:
    refuse(
        (run.pp > 1, "Colossal-AI's Gemini (zero 3) has no pipeline"),
        (run.splits_sequence, "Colossal-AI's Gemini (zero 3) has no sequence parallelism"),
        (run.precision == "fp32", "Colossal-AI's Gemini (zero 3) trains in 16 bits only"),
    )
    arguments = _shared_arguments(run) | {
        "placement_policy": "static",
        "shard_param_frac": 1.0,
        "offload_optim_frac": float(run.offload != "none"),
        "offload_param_frac": float(run.offload == "full"),
        "pin_memory": run.offload != "none",
        "enable_gradient_accumulation": run.accumulation > 1,
    }
    return _booster(run, "GeminiPlugin", arguments)


def _shared_arguments(run: TrainingRun) -> dict[str, Any]:
    return {
        "tp_size": run.tp,
        "precision": run.precision,
        "max_norm": MAX_GRAD_NORM,
        "enable_flash_attention": run.attention == "flash",
    }


def _booster(run: TrainingRun, plugin: str, arguments: dict[str, Any]) -> dict[str, Any]:
    batch_size, accumulation = _loader_batch(run)
    return {
        "plugin": plugin,
        "arguments": arguments,
        "batch_size": batch_size,
        "gradient_accumulation": accumulation,
        "gradient_checkpointing": run.recompute == "full",
    }


def _loader_batch(run: TrainingRun) -> tuple[int, int]:
    """(sequences in a loader's batch, batches in a step). A pipeline cuts up one batch itself."""
    if run.pp > 1:
        return run.micro_batch * run.accumulation, 1
    return run.micro_batch, run.accumulation


def _booster_notes(run: TrainingRun) -> tuple[str, ...]:
    kind = run.hyperparameters.model_type if _uses_shardformer(run) else None
    return present(
        [
            'In it, build Booster(plugin=getattr(colossalai.booster.plugin, config["plugin"])'
            '(**config["arguments"])), and apply the other three keys yourself.',
            (run.zero == 3 or run.offload != "none")
            and "Use colossalai.nn.optimizer.HybridAdam. Neither Gemini nor offload works with "
            "torch's optimizers.",
            kind
            and kind not in _WITH_POLICY
            and f"Colossal-AI has no Shardformer policy for {kind}, so you must write one.",
        ]
    )


def _legacy(run: TrainingRun) -> dict[str, Any]:
    mode = run.tp_mode
    refuse(
        (run.zero or run.offload != "none", f"{mode} runs without ZeRO or offload"),
        (run.chunks_per_rank > 1, f"{mode} has no virtual stages"),
        (not run.is_even, f"{mode} needs as many layers on every stage"),
    )
    tensor: dict[str, Any] = {"size": run.tp, "mode": mode}
    if mode == "2.5d":
        tensor["depth"] = run.tp_depth
    batch_size, accumulation = _loader_batch(run)
    content = {
        "parallel": {"pipeline": run.pp, "tensor": tensor},
        "BATCH_SIZE": batch_size,
        "SEQ_LEN": run.seq_len,
        "model": {"checkpoint": run.recompute == "full"},
        "clip_grad_norm": MAX_GRAD_NORM,
    }
    if settings := run.hyperparameters.config:
        content["MODEL_CONFIG"] = dict(settings)
    if run.pp > 1:
        content["NUM_MICRO_BATCHES"] = run.accumulation
    if accumulation > 1:
        content["gradient_accumulation"] = accumulation
    if run.precision != "fp32":
        content["fp16"] = {"mode": "naive"}
    return content


def _legacy_text(content: dict[str, Any]) -> str:
    lines = ["from colossalai.legacy.amp import AMP_TYPE", ""]
    for name, value in content.items():
        text = '{"mode": AMP_TYPE.NAIVE}' if name == "fp16" else pformat(value, sort_dicts=False)
        lines.append(f"{name} = {text}")
    return "\n".join(lines) + "\n"


def _legacy_notes(run: TrainingRun) -> tuple[str, ...]:
    return present(
        [
            "In it, call colossalai.legacy.launch_from_torch(config=args.config), and build the "
            f"model from colossalai.legacy.nn. Colossal-AI no longer maintains {run.tp_mode}.",
            bool(run.hyperparameters.config)
            and "Give it the settings in MODEL_CONFIG, which has the keys of config.json.",
            run.precision == "bf16" and "The legacy engine has no bf16, so this trains in fp16.",
        ]
    )
