"""Flags for Megatron-LM's pretrain_gpt.py. Checked against the parser of megatron-core 0.21.0."""

from typing import Any

from autotune.frameworks.base import Target
from autotune.frameworks.hyperparameters import LEARNING_RATE, hyperparameters
from autotune.frameworks.logs import Reader, Step, count_after, larger, number_after
from autotune.frameworks.megatron_model import model_options
from autotune.frameworks.torchrun import launch_notes, thread_variables, torchrun
from autotune.launch.export import Export, flags, present, refuse
from autotune.settings.training import Job, Layout
from autotune.trials.command import Line

SCRIPT = "pretrain_gpt.py"
SAMPLE_STEPS = 20


def export(job: Job, layout: Layout) -> Export:
    _check(job, layout)
    content = flags(
        shared_options(job, layout)
        | model_options(job)
        | _kernels(job)
        | _parallelism(job, layout)
        | _memory(layout)
    )
    sample = {"mock-data": True, "tokenizer-type": "NullTokenizer", "vocab-size": job.shape.vocab}
    sample |= {"train-iters": SAMPLE_STEPS, "eval-iters": 0, "eval-interval": SAMPLE_STEPS}
    sample |= {"lr": LEARNING_RATE, "log-interval": 1, "log-throughput": True}
    rotary = hyperparameters(job).rotary
    return Export(
        content=content,
        argv=[*torchrun(job), SCRIPT, *content, *flags(sample)],
        env=environment(layout),
        notes=present(
            [
                *launch_notes(job, None),
                f"Run it in a checkout of Megatron-LM. It trains {SAMPLE_STEPS} steps on mock "
                "data: replace the flags from --mock-data on with your own.",
                job.model.model_type
                and "The transformers weights must first be converted for Megatron.",
                layout.tp > job.shape.kv_heads
                and f"tp {layout.tp} over {job.shape.kv_heads} KV heads needs Megatron Core "
                "0.16 or later.",
                rotary is not None
                and rotary.scaling
                and "The flags for rotary scaling are those of Megatron Core 0.21.",
            ]
        ),
    )


def environment(layout: Layout) -> dict[str, str]:
    # Before Blackwell, Megatron asserts this, to start a collective ahead of the matmul beside it.
    ordered = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if layout.tp * layout.cp > 1 else {}
    return thread_variables(layout) | ordered


def check_job(job: Job, layout: Layout, name: str) -> None:
    refuse(
        (layout.tensor_grid, f"{name} has no {layout.tp_mode} tensor parallelism"),
        (job.lora_rank, f"{name} has no LoRA"),
        (job.optimizer != "adamw", f"{name} has no {job.optimizer}"),
        (
            job.shape.heads % layout.tp,
            f"{job.shape.heads} heads do not split across tp {layout.tp}",
        ),
        (
            job.shape.ffn_hidden % layout.tp,
            f"an MLP {job.shape.ffn_hidden} wide does not split across tp {layout.tp}",
        ),
    )


def shared_options(job: Job, layout: Layout) -> dict[str, Any]:
    """Those that Megatron-DeepSpeed, its fork, spells in the same way."""
    return {
        "tensor-model-parallel-size": layout.tp,
        "pipeline-model-parallel-size": layout.pp,
        "sequence-parallel": layout.splits_sequence,
        "micro-batch-size": layout.micro_batch,
        "global-batch-size": job.global_batch,
        "bf16": job.precision in ("bf16", "fp8"),
        "fp16": job.precision == "fp16",
    }


def _check(job: Job, layout: Layout) -> None:
    check_job(job, layout, "Megatron")
    shape = job.shape
    refuse(
        (layout.zero > 1, f"Megatron's distributed optimizer is ZeRO-1, not ZeRO-{layout.zero}"),
        (layout.offload == "full", "Megatron offloads the optimizer, but not the weights"),
        (layout.offload != "none" and not layout.zero, "Megatron's offload needs zero 1"),
        (
            shape.kv_heads % layout.tp and layout.tp % shape.kv_heads,
            f"{shape.kv_heads} KV heads are neither a multiple nor a divisor of tp {layout.tp}",
        ),
        (
            # Above the KV heads, each rank computes a share of all q, k and v, and gathers them.
            (shape.q_width + 2 * shape.kv_width) % layout.tp,
            f"the columns of q, k and v do not split across tp {layout.tp}",
        ),
        (
            shape.is_moe and layout.tp > 1 and not layout.splits_sequence,
            "Megatron needs sequence parallelism for experts with tp",
        ),
        (
            layout.chunks_per_rank > 1 and layout.accumulation % layout.pp,
            f"interleaving needs the micro-batches in rounds of pp {layout.pp}",
        ),
    )


def _kernels(job: Job) -> dict[str, Any]:
    options = {
        # Left to choose, Transformer Engine takes the faster of FlashAttention and cuDNN.
        "attention-backend": "unfused" if job.attention == "eager" else None,
        "fp8-format": "hybrid" if job.precision == "fp8" else None,
        # Its attention is causal without one, and a mask takes seq_len squared bytes a sequence.
        "no-create-attention-mask-in-dataloader": True,
    }
    if job.shape.is_moe:
        options["moe-grouped-gemm"] = job.precision in ("bf16", "fp8")
        options["moe-token-dispatcher-type"] = "alltoall"
    return options


def _parallelism(job: Job, layout: Layout) -> dict[str, Any]:
    options: dict[str, Any] = {"context-parallel-size": layout.cp if layout.cp > 1 else None}
    options["expert-model-parallel-size"] = layout.ep if job.shape.is_moe else None
    counts = [len(chunk) for chunk in layout.chunk_layers(job.shape.layers)]
    if layout.is_even(job.shape.layers):
        interleaved = layout.chunks_per_rank > 1
        options["num-layers-per-virtual-pipeline-stage"] = counts[0] if interleaved else None
    elif layout.chunks_per_rank == 1 and len(set(counts[1:-1])) <= 1:
        options["decoder-first-pipeline-num-layers"] = counts[0]
        options["decoder-last-pipeline-num-layers"] = counts[-1]
    else:
        stages = "|".join(f"t*{count}" if count else "" for count in counts)
        options["pipeline-model-parallel-layout"] = f"E{stages}L"
    return options


def _memory(layout: Layout) -> dict[str, Any]:
    full, offloaded = layout.recompute == "full", layout.offload != "none"
    replicated = layout.dp * layout.cp > 1
    return {
        "use-distributed-optimizer": layout.zero == 1,
        "overlap-grad-reduce": replicated,
        "overlap-param-gather": replicated and layout.zero == 1,
        "optimizer-cpu-offload": offloaded,
        "use-precision-aware-optimizer": offloaded,
        "recompute-granularity": None if layout.recompute == "none" else layout.recompute,
        "recompute-method": "uniform" if full else None,
        "recompute-num-layers": 1 if full else None,
    }


class Log(Reader):
    """Reads the lines of megatron/training/training.py, and of Megatron-DeepSpeed's fork of it."""

    hints = ("elapsed time per iteration", r"memory \(MB\)", "using world size")
    states_step_time = True

    def read(self, line: Line) -> Step | None:
        self.world_size = count_after(r"using world size: *", line) or self.world_size
        if "memory (MB)" in line:
            reserved, allocated = (
                number_after("max reserved: *", line),
                number_after("max allocated: *", line),
            )
            self.peak_memory_gib = larger(self.peak_memory_gib, reserved and reserved / 1024)
            self.tensor_memory_gib = larger(self.tensor_memory_gib, allocated and allocated / 1024)
        milliseconds = number_after(r"elapsed time per iteration \(ms\): *", line)
        number = count_after(r"iteration +", line)
        if milliseconds is None or number is None:
            return None
        self.global_batch = count_after(r"global batch size: *", line) or self.global_batch
        return Step(
            number=number,
            seconds=milliseconds / 1000,
            count=self._since_last(number, line.at)[0],
            skipped=bool(number_after(r"number of skipped iterations: *", line)),
        )


# Its content is its flags, without the mock data of its launch line.
TARGET = Target(export=export, flags_placeholder="megatron_args", reader=Log)
