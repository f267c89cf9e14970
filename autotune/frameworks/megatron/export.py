"""Flags for Megatron-LM's pretrain_gpt.py. Checked against the parser of megatron-core 0.21.0."""

from functools import lru_cache
from typing import Any

from autotune.frameworks.export import (
    Export,
    flags,
    flags_after,
    launch_notes,
    present,
    thread_variables,
    torchrun,
)
from autotune.frameworks.hyperparameters import LEARNING_RATE, key_heads, traits
from autotune.frameworks.logs import Reader, Step, count_after, larger, number_after
from autotune.frameworks.megatron.model import hybrid_pattern, is_hybrid, model_notes, model_options
from autotune.frameworks.megatron.reader import PIPELINE_WAYS, TOOL, pipeline
from autotune.frameworks.profile import Rules
from autotune.frameworks.rules import enforce
from autotune.frameworks.software import expert_tp, recomputed_layers, shard_groups, software_of
from autotune.frameworks.targets import Target
from autotune.specs.settings.training import Job, Layout
from autotune.trials.command import Line

SCRIPT = "pretrain_gpt.py"
HYBRID_SCRIPT = "pretrain_hybrid.py"
SAMPLE_STEPS = 20
_RECOMPUTED = ("core_attn", "layernorm", "mlp", "moe", "moe_act", "shared_experts", "mla_up_proj")


def _write(job: Job, layout: Layout) -> Export:
    content = flags(
        shared_options(job, layout)
        | model_options(job)
        | _kernels(job, layout)
        | _experts(job, layout)
        | _parallelism(job, layout)
        | _optimizer(job, layout)
        | _activations(job, layout)
    )
    # Megatron Core raises on this one without Transformer Engine, even to check a config.
    fusions = flags({"moe-permute-fusion": job.architecture.experts > 1})
    sample = {"mock-data": True, "tokenizer-type": "NullTokenizer", "vocab-size": job.shape.vocab}
    sample |= {"train-iters": SAMPLE_STEPS, "eval-iters": 0, "eval-interval": SAMPLE_STEPS}
    sample |= {"lr": LEARNING_RATE, "log-interval": 1, "log-throughput": True}
    return Export(
        content=content,
        argv=[
            *torchrun(job),
            HYBRID_SCRIPT if is_hybrid(job) else SCRIPT,
            *content,
            *fusions,
            *flags(sample),
        ],
        env=environment(layout),
        notes=present(
            [
                *launch_notes(job, None),
                f"Run it in a checkout of Megatron-LM. It trains {SAMPLE_STEPS} steps on mock "
                "data: replace the flags from --mock-data on with your own.",
                *model_notes(job),
                "The flags are those of Megatron Core 0.21, with Transformer Engine 2.19 or later.",
                layout.dispatcher in ("deepep", "hybridep")
                and layout.ep > 1
                and f"The {layout.dispatcher} dispatcher needs the package DeepEP.",
                job.optimizer == "muon" and "Muon needs the package emerging-optimizers.",
                layout.routing == "balanced"
                and "Forced balancing routes at random: it is for benchmarks, not for training.",
            ]
        ),
    )


def environment(layout: Layout) -> dict[str, str]:
    # Before Blackwell, Megatron asserts this, to start a collective ahead of the matmul beside it.
    ordered = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if layout.tp * layout.cp > 1 else {}
    if layout.ep_overlap and layout.ep > 1:  # its two streams need queues of their own
        ordered = {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}
    offloading = {"NVTE_CPU_OFFLOAD_V1": "1"} if layout.activation_offload else {}
    return thread_variables(layout) | ordered | offloading


@lru_cache(maxsize=64)
def check_model(job: Job) -> None:
    model_options(job)


def shared_options(job: Job, layout: Layout) -> dict[str, Any]:
    """Those that Megatron-DeepSpeed, its fork, spells in the same way."""
    values = layout.settings() | {"global_batch": job.global_batch}
    return TOOL.written(values, "tp", "pp", "sequence_parallel", "micro_batch", "global_batch") | {
        "bf16": job.precision in ("bf16", "fp8", "fp4"),
        "fp16": job.precision == "fp16",
    }


def _checked(job: Job, layout: Layout) -> Layout:
    own = enforce(job, layout, "megatron")
    check_model(job)
    return own


def _kernels(job: Job, layout: Layout) -> dict[str, Any]:
    software = software_of(job, layout)
    fused, kernel = software.fused_loss != "none", software.attention_kernel
    options: dict[str, Any] = {
        # Left to choose, Transformer Engine takes the faster of FlashAttention and cuDNN.
        "attention-backend": "unfused" if job.attention == "eager" else kernel and "flash",
        "flash-attention-version": kernel and kernel.removeprefix("fa"),
        # Its attention is causal without one, and a mask takes seq_len squared bytes a sequence.
        "no-create-attention-mask-in-dataloader": True,
        "cross-entropy-loss-fusion": fused,
        # Megatron's own fused loss still makes an fp32 copy of the logits.
        "cross-entropy-fusion-impl": "te" if fused else None,
    }
    if job.precision == "fp8":
        by_block = software.fp8_recipe in ("blockwise", "mxfp8")
        options["fp8-format"] = "e4m3" if by_block else "hybrid"
        options["fp8-recipe"] = software.fp8_recipe
    if job.precision == "fp4":
        options |= {"fp4-format": "e2m1", "fp4-recipe": "nvfp4"}
    if software.cuda_graphs == "partial":
        # The number of tokens that an expert gets varies, so experts stay outside the graphs.
        routed = job.architecture.experts > 1
        modules = ["attn", "moe_router", "moe_preprocess"] if routed else ["attn", "mlp"]
        options |= {"cuda-graph-impl": "transformer_engine", "cuda-graph-modules": modules}
    if software.cuda_graphs == "full":
        options |= {"cuda-graph-impl": "full_iteration", "no-check-for-nan-in-loss-and-grad": True}
    return options | {"te-rng-tracker": software.cuda_graphs != "none"}


def _experts(job: Job, layout: Layout) -> dict[str, Any]:
    if job.architecture.experts == 1:
        return {}
    software, tensor = software_of(job, layout), expert_tp(layout)
    options = {
        "expert-model-parallel-size": layout.ep,
        "expert-tensor-parallel-size": None if tensor == layout.tp else tensor,
        "moe-grouped-gemm": job.precision not in ("fp16", "fp32"),
        "moe-token-dispatcher-type": "alltoall",
        "moe-router-force-load-balancing": software.routing == "balanced",
        "overlap-moe-expert-parallel-comm": layout.ep > 1 and software.ep_overlap,
    }
    if layout.ep > 1 and software.dispatcher != "alltoall":
        options |= {"moe-token-dispatcher-type": "flex", "moe-router-dtype": "fp32"}
        options["moe-flex-dispatcher-backend"] = software.dispatcher
    return options


def _parallelism(job: Job, layout: Layout) -> dict[str, Any]:
    options: dict[str, Any] = {"tp-comm-overlap": layout.tp > 1 and layout.tp_overlap}
    if layout.cp > 1:
        options["context-parallel-size"] = layout.cp
        options["cp-comm-type"] = "a2a" if software_of(job, layout).cp_mode == "ulysses" else None
    if layout.pp == 1:
        return options
    if is_hybrid(job):
        pattern = hybrid_pattern(job.architecture.blocks)
        chunks = layout.chunk_layers(job.architecture.layers)
        cut = "|".join(pattern[chunk.start : chunk.stop] for chunk in chunks)
        return options | {"hybrid-layer-pattern": cut}
    return options | TOOL.written(
        pipeline(layout, job.shape.layers, job.mtp_layers), *PIPELINE_WAYS
    )


def _optimizer(job: Job, layout: Layout) -> dict[str, Any]:
    software, groups = software_of(job, layout), shard_groups(layout)
    offloaded, narrow = layout.offload != "none", job.optimizer == "adamw-bf16-moments"
    overlaps = layout.shards > 1 and software.dp_overlap
    wide = software.grad_precision == "fp32"
    return {
        "optimizer": "muon" if job.optimizer == "muon" else None,
        **TOOL.written(layout.settings(), "zero", "offload"),
        "num-distributed-optimizer-instances": groups if groups > 1 else None,
        "overlap-grad-reduce": overlaps,
        "overlap-param-gather": overlaps and layout.zero == 1,
        "grad-reduce-in-bf16": not wide and job.precision != "fp16",
        "accumulate-allreduce-grads-in-fp32": wide and job.precision == "fp16",
        "use-precision-aware-optimizer": offloaded or narrow,
        "exp-avg-dtype": "bf16" if narrow else None,
        "exp-avg-sq-dtype": "bf16" if narrow else None,
    }


def _activations(job: Job, layout: Layout) -> dict[str, Any]:
    values = layout.settings() | {"recompute_layers": recomputed_layers(job, layout)}
    recomputation = ("recompute", "recompute_method", "recompute_layers", "recompute_modules")
    options = TOOL.written(values, *recomputation)
    if layout.activation_offload:
        routed = ["expert_fc1", "moe_act"] if job.architecture.experts > 1 else []
        options["fine-grained-activation-offloading"] = True
        options["offload-modules"] = ["qkv_linear", "core_attn", "attn_proj", *routed]
    return options


def _grid_refusal(job: Job, layout: Layout) -> str | None:
    shape, routed = job.shape, job.architecture.experts > 1
    # Above the KV heads, each rank computes a share of all q, k and v, and gathers them.
    if layout.tp > shape.kv_heads and (shape.q_width + 2 * shape.kv_width) % layout.tp:
        return f"the columns of q, k and v do not split across tp {layout.tp}"
    if reason := _mixer_refusal(job, layout):
        return reason
    if traits(job).expert_bias and expert_tp(layout) > 1:
        return "Megatron's experts have biases only at expert_tp 1"
    if layout.ep_overlap and layout.ep > 1:
        if layout.pp > 1 and layout.virtual_stages == 1:
            return "Megatron's ep_overlap needs virtual stages in a pipeline"
        if job.precision == "fp32":
            return "Megatron's ep_overlap needs 16 bits"
    if layout.cuda_graphs == "full" and routed:
        return "experts that drop no token wait for the host, so take cuda_graphs partial"
    return None


def _mixer_refusal(job: Job, layout: Layout) -> str | None:
    model, ranks = traits(job), layout.tp * layout.cp
    for part in model.recurrences:
        # Context ranks trade their tokens for heads. Mamba can repeat its groups among them.
        splits = ((part.heads, ranks), (key_heads(part), ranks if part.delta_rule else layout.tp))
        for heads, parts in splits:
            if heads % parts:
                return f"{heads} recurrent heads do not split across {parts} ranks"
    if layout.cp == 1:
        return None
    if model.sparse:
        return "context parallelism is not exported for Megatron's sparse attention"
    if 0 < model.window < job.seq_len and software_of(job, layout).cp_mode == "ring":
        return "Transformer Engine's ring attention has no sliding window: use cp_mode ulysses"
    return None


def _states_refusal(job: Job, layout: Layout) -> str | None:
    if job.optimizer == "adamw-bf16-moments" and not layout.zero:
        return "Megatron keeps bf16 moments only in its distributed optimizer (zero 1)"
    if job.optimizer == "muon" and layout.offload != "none":
        return "Megatron cannot offload Muon"
    if layout.dp_shard and (groups := shard_groups(layout)) > 1:
        if job.optimizer == "muon":
            return "Megatron's Muon has no dp_shard"
        copies = layout.shards * layout.tp // (layout.ep * expert_tp(layout))
        if job.architecture.experts > 1 and copies % groups:
            return f"an expert's {copies} replica(s) do not split into {groups} dp_shard groups"
    if layout.recompute == "full":
        if layout.cuda_graphs == "partial":
            return "Megatron has no full recomputation with cuda_graphs partial"
        if layout.ep_overlap and layout.ep > 1 and not job.shape.gated:
            return "Megatron's ep_overlap cannot recompute a GPT's dropout"
        if layout.activation_offload:
            return "Megatron offloads activations or recomputes whole layers, but not both"
    graphed = layout.cuda_graphs not in (None, "none")
    if layout.recompute == "selective" and graphed and not job.shape.gated:
        return "Megatron cannot recompute a GPT's dropout inside a CUDA graph"
    if layout.recompute == "selective" and layout.recompute_modules:
        return _modules_refusal(job, layout, set(layout.recompute_modules))
    return None


def _modules_refusal(job: Job, layout: Layout, modules: set[str]) -> str | None:
    if unknown := sorted(modules.difference(_RECOMPUTED)):
        return f"Megatron recomputes {', '.join(_RECOMPUTED)}, but not {unknown[0]}"
    if "mla_up_proj" in modules and not traits(job).latent:
        return "mla_up_proj belongs to latent attention, which the model lacks"
    if "moe_act" in modules and (job.architecture.experts == 1 or job.value_bytes > 2):
        return "moe_act belongs to experts in 16 bits or fewer"
    delayed = job.precision == "fp8" and layout.fp8_recipe == "delayed"
    if delayed and modules & {"moe_act", "layernorm"}:
        return "Megatron cannot recompute moe_act or layernorm under delayed scaling"
    if "moe" in modules and (layout.ep_overlap or layout.cuda_graphs == "partial"):
        return "Megatron cannot recompute moe with ep_overlap or cuda_graphs partial"
    return None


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


def _own_flags(export: Export) -> list[str]:
    """Those of the launch line, without its mock data."""
    words = flags_after(SCRIPT if SCRIPT in export.argv else HYBRID_SCRIPT, export)
    return words[: words.index("--mock-data")]


RULES = Rules(grid=_grid_refusal, states=_states_refusal)
TARGET = Target(
    name="megatron",
    title="Megatron-LM",
    check=_checked,
    write=_write,
    flags_placeholder="megatron_args",
    flags=_own_flags,
    reader=Log,
)
