"""Flags for Megatron-LM's pretrain_gpt.py. Checked against the parser of megatron-core 0.21.0."""

from collections.abc import Mapping
from typing import Any

from autotune.exporters.base import Export, flags, present, refuse
from autotune.exporters.launch import launch_notes, thread_variables, torchrun
from autotune.exporters.megatron_model import model_options
from autotune.exporters.run import LEARNING_RATE, TrainingRun

SCRIPT = "pretrain_gpt.py"
SAMPLE_STEPS = 20


def export(config: Mapping[str, Any]) -> Export:
    run = TrainingRun.of(config)
    _check(run)
    content = flags(
        shared_options(run) | model_options(run) | _kernels(run) | _parallelism(run) | _memory(run)
    )
    sample = {"mock-data": True, "tokenizer-type": "NullTokenizer", "vocab-size": run.shape.vocab}
    sample |= {"train-iters": SAMPLE_STEPS, "eval-iters": 0, "eval-interval": SAMPLE_STEPS}
    sample |= {"lr": LEARNING_RATE, "log-interval": 1, "log-throughput": True}
    rotary = run.hyperparameters.rotary
    return Export(
        content=content,
        argv=[*torchrun(run), SCRIPT, *content, *flags(sample)],
        env=environment(run),
        notes=present(
            [
                *launch_notes(run, None),
                f"Run it in a checkout of Megatron-LM. It trains {SAMPLE_STEPS} steps on mock "
                "data: replace the flags from --mock-data on with your own.",
                run.model_type and "The transformers weights must first be converted for Megatron.",
                run.tp > run.shape.kv_heads
                and f"tp {run.tp} over {run.shape.kv_heads} KV heads needs Megatron Core 0.16 or "
                "later.",
                rotary is not None
                and rotary.scaling
                and "The flags for rotary scaling are those of Megatron Core 0.21.",
            ]
        ),
    )


def environment(run: TrainingRun) -> dict[str, str]:
    # Before Blackwell, Megatron asserts this, to start a collective ahead of the matmul beside it.
    ordered = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if run.tp * run.cp > 1 else {}
    return thread_variables(run) | ordered


def check_job(run: TrainingRun, name: str) -> None:
    refuse(
        (run.tensor_grid, f"{name} has no {run.tp_mode} tensor parallelism"),
        (run.lora_rank, f"{name} has no LoRA"),
        (run.optimizer != "adamw", f"{name} has no {run.optimizer}"),
        (run.shape.heads % run.tp, f"{run.shape.heads} heads do not split across tp {run.tp}"),
        (
            run.shape.ffn_hidden % run.tp,
            f"an MLP {run.shape.ffn_hidden} wide does not split across tp {run.tp}",
        ),
    )


def shared_options(run: TrainingRun) -> dict[str, Any]:
    """Those that Megatron-DeepSpeed, its fork, spells in the same way."""
    return {
        "tensor-model-parallel-size": run.tp,
        "pipeline-model-parallel-size": run.pp,
        "sequence-parallel": run.splits_sequence,
        "micro-batch-size": run.micro_batch,
        "global-batch-size": run.global_batch,
        "bf16": run.precision in ("bf16", "fp8"),
        "fp16": run.precision == "fp16",
    }


def _check(run: TrainingRun) -> None:
    check_job(run, "Megatron")
    shape = run.shape
    refuse(
        (run.zero > 1, f"Megatron's distributed optimizer is ZeRO-1, not ZeRO-{run.zero}"),
        (run.offload == "full", "Megatron offloads the optimizer, but not the weights"),
        (run.offload != "none" and not run.zero, "Megatron's offload needs zero 1"),
        (
            shape.kv_heads % run.tp and run.tp % shape.kv_heads,
            f"{shape.kv_heads} KV heads are neither a multiple nor a divisor of tp {run.tp}",
        ),
        (
            # Above the KV heads, each rank computes a share of all q, k and v, and gathers them.
            (shape.q_width + 2 * shape.kv_width) % run.tp,
            f"the columns of q, k and v do not split across tp {run.tp}",
        ),
        (
            shape.is_moe and run.tp > 1 and not run.splits_sequence,
            "Megatron needs sequence parallelism for experts with tp",
        ),
        (
            run.chunks_per_rank > 1 and run.accumulation % run.pp,
            f"interleaving needs the micro-batches in rounds of pp {run.pp}",
        ),
    )


def _kernels(run: TrainingRun) -> dict[str, Any]:
    options = {
        # Left to choose, Transformer Engine takes the faster of FlashAttention and cuDNN.
        "attention-backend": "unfused" if run.attention == "eager" else None,
        "fp8-format": "hybrid" if run.precision == "fp8" else None,
        # Its attention is causal without one, and a mask takes seq_len squared bytes a sequence.
        "no-create-attention-mask-in-dataloader": True,
    }
    if run.shape.is_moe:
        options["moe-grouped-gemm"] = run.precision in ("bf16", "fp8")
        options["moe-token-dispatcher-type"] = "alltoall"
    return options


def _parallelism(run: TrainingRun) -> dict[str, Any]:
    options: dict[str, Any] = {"context-parallel-size": run.cp if run.cp > 1 else None}
    options["expert-model-parallel-size"] = run.ep if run.shape.is_moe else None
    counts = [len(chunk) for chunk in run.chunk_layers]
    if run.is_even:
        interleaved = run.chunks_per_rank > 1
        options["num-layers-per-virtual-pipeline-stage"] = counts[0] if interleaved else None
    elif run.chunks_per_rank == 1 and len(set(counts[1:-1])) <= 1:
        options["decoder-first-pipeline-num-layers"] = counts[0]
        options["decoder-last-pipeline-num-layers"] = counts[-1]
    else:
        stages = "|".join(f"t*{count}" if count else "" for count in counts)
        options["pipeline-model-parallel-layout"] = f"E{stages}L"
    return options


def _memory(run: TrainingRun) -> dict[str, Any]:
    full, offloaded = run.recompute == "full", run.offload != "none"
    replicated = run.dp * run.cp > 1
    return {
        "use-distributed-optimizer": run.zero == 1,
        "overlap-grad-reduce": replicated,
        "overlap-param-gather": replicated and run.zero == 1,
        "optimizer-cpu-offload": offloaded,
        "use-precision-aware-optimizer": offloaded,
        "recompute-granularity": None if run.recompute == "none" else run.recompute,
        "recompute-method": "uniform" if full else None,
        "recompute-num-layers": 1 if full else None,
    }
