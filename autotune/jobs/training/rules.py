"""Which layouts a search proposes: those that a framework runs, and that we can predict."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from autotune.frameworks import rules, transformers_model
from autotune.frameworks.export import Refusal
from autotune.frameworks.hyperparameters import traits
from autotune.frameworks.profile import Rule, framework, frameworks, module_of, own_rules
from autotune.frameworks.targets import targets
from autotune.specs.settings.training import Job, Layout

# These optimizers work on whole matrices or come from other packages, unless Megatron has them.
_DATA_PARALLEL_OPTIMIZERS = ("adamw-8bit", "adafactor", "muon")


def refusal(job: Job, layout: Layout) -> str | None:
    return rules.first_refusal((*GRID_RULES, *STATE_RULES, *BATCH_RULES), job, layout)


def has_own_data(job: Job) -> bool:
    """Whether its batches are more than full rows of text, which a pretraining framework takes."""
    return bool(
        job.sample_lengths
        or job.joins_samples
        or job.group_by_length
        or job.image_tokens
        or job.trained_parts
    )


@lru_cache(maxsize=256)
def needs_porting(job: Job, name: str) -> str | None:
    """Why the framework's own export could not build this model, whatever the layout.

    A user who names the framework may have their own model code, so this is not a refusal.
    """
    if has_own_data(job) and not framework(name).runs_transformers_models:
        return "its export trains all of a model, on full rows of text"
    check = getattr(module_of(name), "check_model", None)
    try:
        if check:
            check(job)
    except Refusal as refused:
        return refused.reason
    return None


@lru_cache(maxsize=256)
def has_native(job: Job, name: str) -> bool:
    """Whether a framework that takes transformers' model also has code of its own for it."""
    return any(
        has_model(job)
        for target in framework(name).targets
        if (has_model := getattr(module_of(target), "has_model", None))
    )


def default_framework(job: Job, settings: Mapping[str, Any]) -> str:
    """Returns the first framework that runs these settings, else the generic profile."""
    for name, profile in frameworks().items():
        if profile.searched and not refusal(job, Layout(framework=name, **settings)):
            return name
    return "other" if settings.get("tp_mode", "1d") == "1d" else "colossalai"


def _job_kind(job: Job, layout: Layout) -> str | None:
    if layout.tp_mode != "1d" and not traits(job).dense_gpt:
        return f"{layout.tp_mode} has layers for dense GPT-family models only"
    if not framework(layout.framework).runs_transformers_models:
        return None
    if job.lora_rank and layout.implementation == "native":
        return "LoRA is planned for transformers' own model code, with peft"
    if job.lora_rank or job.optimizer in _DATA_PARALLEL_OPTIMIZERS:
        what = "LoRA" if job.lora_rank else job.optimizer
        if layout.tp * layout.pp * layout.ep > 1:
            return f"{what} is planned with data and context parallelism only"
    return None


def _task(job: Job, layout: Layout) -> str | None:
    if not job.trains("language") and not framework(layout.framework).runs_transformers_models:
        return "a frozen language model is planned for DeepSpeed and native torch only"
    if job.task == "lm":
        return None
    if not transformers_model.is_used(job, layout):
        return f"{job.task.upper()} is planned for transformers' model code, on torch or DeepSpeed"
    if layout.dp < job.cluster.gpus or layout.ep > 1:
        return f"{job.task.upper()} is planned with data parallelism only"
    return None


def generation_refusal(job: Job, layout: Layout) -> str | None:
    tp = layout.vllm_tp
    if job.generation != "colocate":
        if tp or layout.gpu_memory_utilization or layout.vllm_sleep:
            return (
                "gpu_memory_utilization, vllm_tp and vllm_sleep belong to task grpo with "
                "generation colocate"
            )
    elif tp and job.cluster.ranks_per_node % tp:
        return f"vllm_tp {tp} does not divide a node's {job.cluster.ranks_per_node} GPUs"
    elif tp and job.shape.heads % tp:
        return f"{job.shape.heads} heads do not split across vllm_tp {tp}"
    return None


def software_warnings(job: Job, layout: Layout) -> list[str]:
    """Returns what has to be installed for a layout with experts to run as it is predicted."""
    warnings = []
    if layout.ep > 1 and layout.dispatcher in ("deepep", "hybridep"):
        package = "DeepEP's hybrid-ep branch" if layout.dispatcher == "hybridep" else "DeepEP"
        warnings.append(f"It needs {package} installed. --dispatcher alltoall plans without it.")
    if job.architecture.experts > 1 and layout.zero == 3 and layout.framework == "deepspeed":
        warnings.append(
            "Experts under DeepSpeed's ZeRO-3 need transformers 5, which is assumed. On 4 "
            "(--transformers-release 4) they are many times slower: use expert parallelism there."
            if job.stacks_experts
            else "transformers 4 has ZeRO-3 fetch every expert by itself, and real runs have been "
            "slower still than this. Upgrade to transformers 5, or use expert parallelism."
        )
    return warnings


def _sharded_on_one_gpu(job: Job, layout: Layout) -> str | None:
    is_fsdp = layout.zero and framework(layout.framework).fsdp
    if is_fsdp and job.cluster.gpus == 1 and transformers_model.is_used(job, layout):
        return "the Trainer runs FSDP only on two GPUs or more"
    return None


def _named_target(job: Job, layout: Layout) -> str | None:
    return targets()[job.target].refusal(job, layout) if job.target else None


def _short_pipeline(job: Job, layout: Layout) -> str | None:
    profile = framework(layout.framework)
    if layout.accumulation < layout.pp and profile.needs_full_pipeline:
        return f"{profile.title} needs a micro-batch for each of {layout.pp} stages"
    return None


GRID_RULES: tuple[Rule, ...] = (
    _task,
    *rules.GRID_RULES,
    _job_kind,
    generation_refusal,
    lambda job, layout: own_rules(layout.framework).planned(job, layout),
)
STATE_RULES: tuple[Rule, ...] = (*rules.STATE_RULES, _sharded_on_one_gpu, _named_target)
BATCH_RULES: tuple[Rule, ...] = (rules.batch_refusal, _short_pipeline)
