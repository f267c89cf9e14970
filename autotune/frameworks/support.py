"""Which settings a framework and a GPU can take. The search's rules and the exports share these.

Each function returns the reason for refusing a layout, or None. A software setting is checked only
where the user named it, since its default is what the framework launches.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from autotune.frameworks.export import Refusal
from autotune.frameworks.profile import Rule, framework
from autotune.frameworks.software import named_software, software_of
from autotune.specs.inputs.settings import declared
from autotune.specs.settings.training import Job, Layout, Software

_NOTHING_NAMED = named_software(Software())
_SOFTWARE = tuple(declared(Software))
_HOPPER_ON = ("hopper", "blackwell")
# The generations that have each kernel. Sources: the READMEs of Dao-AILab/flash-attention and
# deepseek-ai/DeepEP, and Transformer Engine's recipes.
_GENERATIONS = {
    ("attention_kernel", "fa2"): ("ampere", "ada", *_HOPPER_ON, "cdna2", "cdna3", "cdna4"),
    ("attention_kernel", "fa3"): ("hopper",),
    ("attention_kernel", "fa4"): _HOPPER_ON,
    ("fp8_recipe", "blockwise"): _HOPPER_ON,
    ("fp8_recipe", "mxfp8"): ("blackwell",),
    ("dispatcher", "deepep"): _HOPPER_ON,
    ("dispatcher", "hybridep"): _HOPPER_ON,
}


def enforce(job: Job, layout: Layout, name: str, *rules: Rule) -> Layout:
    """Raises a Refusal unless framework `name` takes the layout. Returns it on that framework."""
    own = replace(layout, framework=name)
    for rule in (job_refusal, software_refusal, partial_refusal, *rules):
        if reason := rule(job, own):
            raise Refusal(reason)
    return own


def lacking(name: str, values: Any, keys: Iterable[str]) -> str | None:
    """The first of these settings whose value the framework's profile does not list."""
    profile = framework(name)
    for key in keys:
        value, offered = getattr(values, key), profile.runs.get(key)
        if offered is None or value is None or value in offered:
            continue
        if not offered:
            return f"{profile.title} has no {key}"
        listed = " or ".join(str(each).lower() for each in offered)
        return f"{profile.title} takes {key} {listed}, not {str(value).lower()}"
    return None


def job_refusal(job: Job, layout: Layout) -> str | None:
    profile = framework(layout.framework)
    if job.precision not in profile.runs.get("precision", [job.precision]):
        return f"{profile.title} does not train in {job.precision}"
    if job.lora_rank and not profile.runs_unported:
        return "LoRA is planned for DeepSpeed and native torch only"
    if job.weight_bits < 16 and job.precision in ("fp8", "fp4"):
        return f"bitsandbytes multiplies its weights in 16 bits, not in {job.precision}"
    if job.optimizer not in profile.runs.get("optimizer", [job.optimizer]):
        return f"{profile.title} has no {job.optimizer}"
    if job.optimizer == "adamw-bf16" and job.precision in ("fp16", "fp32"):
        return f"adamw-bf16 keeps the weights in bf16, so it cannot train in {job.precision}"
    if job.mtp_layers and "mtp_layers" in profile.runs:
        return f"{profile.title} does not train extra prediction layers"
    return None


def applying(job: Job, layout: Layout) -> dict[str, Any]:
    """The software settings that the user named, less those with nothing to act on."""
    values = named_software(layout)
    if values == _NOTHING_NAMED:
        return {}
    idle = {
        "cp_mode": layout.cp == 1,
        "fp8_recipe": job.precision != "fp8",
        "dispatcher": layout.ep == 1,
        "ep_overlap": layout.ep == 1,
        "routing": job.architecture.experts == 1,
        "tp_overlap": layout.tp == 1,
    }
    pairs = zip(_SOFTWARE, values, strict=True)
    return {key: value for key, value in pairs if value is not None and not idle.get(key)}


def software_refusal(job: Job, layout: Layout) -> str | None:
    named = applying(job, layout)
    if not named:
        return None
    if reason := lacking(layout.framework, layout, named):
        return reason
    gpu, kernel = job.cluster.gpu, named.get("attention_kernel")
    for (key, value), generations in _GENERATIONS.items():
        if named.get(key) == value and gpu.generation not in generations:
            return f"{key} {value} does not run on {gpu.name}: it needs {_gpus(generations)}"
    if kernel and job.attention != "flash":
        return f"attention_kernel {kernel} is a kernel of flash attention, not of eager"
    if kernel not in (None, "sdpa") and job.precision == "fp32":
        return "FlashAttention needs 16 bits"
    if named.get("grad_precision") == "bf16" and job.precision == "fp32":
        return "fp32 training has fp32 gradients"
    if named.get("dispatcher", "alltoall") != "alltoall" and gpu.link != "nvlink":
        return f"dispatcher {layout.dispatcher} needs NVLink, which {gpu.name} lacks"
    if named.get("tp_overlap") and not layout.splits_sequence:
        return "tp_overlap needs sequence parallelism"
    if job.on_cpu and named.get("cuda_graphs", "none") != "none":
        return "CPU ranks have no CUDA graphs"
    if job.on_cpu and named.get("activation_offload"):
        return "CPU ranks keep their activations on the host already"
    return None


def _gpus(generations: tuple[str, ...]) -> str:
    if len(generations) > len(_HOPPER_ON):
        return f"{generations[0].title()} or later"
    return " or ".join(each.title() for each in generations)


def fixed_gradients(job: Job, layout: Layout) -> str | None:
    """A rule for the frameworks that have no switch for the gradients' precision."""
    if layout.grad_precision is None:
        return None
    usual = software_of(job, replace(layout, grad_precision=None)).grad_precision
    if layout.grad_precision == usual:
        return None
    title = framework(layout.framework).title
    return f"{title} has no switch for grad_precision, which is {usual} with these weights"


def partial_refusal(job: Job, layout: Layout) -> str | None:
    """Of sharding over some of the replicas, and of recomputing some of the layers."""
    if layout.recompute_layers is not None:
        if layout.recompute != "full":
            return "recompute_layers needs recompute full"
        most = max(map(len, layout.chunk_layers(job.architecture.layers)))
        if layout.recompute_layers > most:
            return f"recompute_layers {layout.recompute_layers} is more than a stage's {most}"
        if layout.recompute_layers < most and (
            reason := lacking(layout.framework, layout, ["recompute_layers"])
        ):
            return reason
    if layout.dp_shard is None or layout.dp_shard == layout.shards:
        return None
    if not layout.zero:
        return "dp_shard needs a ZeRO stage"
    if layout.shards % layout.dp_shard:
        return f"dp_shard {layout.dp_shard} does not divide dp x cp, {layout.shards}"
    if layout.dp_shard == 1:
        return "dp_shard 1 shards nothing, which is zero 0"
    return lacking(layout.framework, layout, ["dp_shard"])


def shard_groups(layout: Layout) -> int:
    """How many groups of ranks each hold a whole sharded copy of the states."""
    return max(1, layout.shards // layout.dp_shard) if layout.dp_shard else 1


def recomputed_layers(job: Job, layout: Layout) -> int | None:
    """How many layers of each virtual stage are recomputed, where that is not all of them."""
    if layout.recompute != "full" or layout.recompute_layers is None:
        return None
    most = max(map(len, layout.chunk_layers(job.architecture.layers)))
    return layout.recompute_layers if layout.recompute_layers < most else None


def expert_tp(layout: Layout) -> int:
    return layout.expert_tp or layout.tp
