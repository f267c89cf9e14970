"""Predict the other settings of an observed job from its baseline.

The baseline gives the scale. The formulas give the ratios where they know the model, and rules of
thumb do where they do not. These figures only choose the trials, which then correct them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from autotune.costs.constants import Constants
from autotune.errors import InvalidInput
from autotune.frameworks.transformers.reader import OPTIMIZERS
from autotune.jobs.training.job import resolve_job
from autotune.jobs.training.layout import layout_from
from autotune.jobs.training.observation import ObservedJob
from autotune.jobs.training.observed.space import VARIED, cores_per_rank
from autotune.jobs.training.predict import Prediction, predict
from autotune.specs.inputs.values import given
from autotune.specs.models.resolve import MODEL_KEYS
from autotune.specs.settings.training import LORA_TARGETS, Job, Layout
from autotune.trials.outcome import Outcome
from autotune.tuning.problem import Candidate, Settings

_RECOMPUTED = {"none": 0.0, "selective": 0.05, "full": 1 / 3}  # one more forward pass of three
_SAVED_ACTIVATIONS = {"none": 1.0, "selective": 0.7, "full": 0.25}
_PASS_SHARE = 0.03  # of the baseline's step, for each doubling of its micro-batches
_SHARDING_SHARES = {0: 0.0, 1: 0.02, 2: 0.04, 3: 0.2}
_OFFLOAD_SHARES = {"none": 0.0, "optimizer": 0.5, "full": 1.0}
_PARALLEL_SHARE = 0.4  # of a step on a CPU, which threads speed up
_WORKER_SHARE = 0.003  # for each, so that of two equal numbers the smaller is tried
_CONTENDED_SHARE = 0.3  # of the loading, which slows the step where no core is free for it
_IN_THE_FORMULAS = {*VARIED} - {"threads", "dataloader_workers"}
_KERNELS = {"sdpa": "sdpa", **{f"flash_attention_{n}": f"fa{n}" for n in (2, 3, 4)}}


def task_of(job: ObservedJob) -> str:
    names = {name.rpartition(".")[2] for name in job.classes}
    return "grpo" if "GRPOTrainer" in names else "dpo" if "DPOTrainer" in names else "lm"


def job_values(job: ObservedJob, figures: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what the live objects say of the job, in the settings of a search."""
    if job.driver != "trainer":
        return given({**job.shape, "precision": job.precision}) if job.shape else {}
    task, arguments = task_of(job), job.arguments
    width = fixed_width(job, figures)
    lengths = [width] if width else figures.get("lengths") or job.lengths
    targets = {name.rpartition(".")[2].removesuffix("_proj") for name in job.lora_targets}
    values: dict[str, Any] = {
        "model": job.hf_config,
        "task": task,
        "transformers_release": job.transformers_release,
        "seq_len": longest_sample(job, figures) or None,
        "sample_lengths": list(filter(None, lengths)) or None,
        "precision": job.precision,
        "attention": "eager" if job.attention == "eager" else "flash",
        "optimizer": OPTIMIZERS.get(arguments.get("optim", "")),
        "lora_rank": job.lora_rank,
        "lora_targets": sorted(targets) if targets and targets <= {*LORA_TARGETS} else None,
        "weight_bits": job.weight_bits,
        "packing": bool(arguments.get("packing")),
        "padding_free": bool(arguments.get("padding_free")),
        "group_by_length": bool(arguments.get("group_by_length")),
        "pad_to_multiple_of": arguments.get("pad_to_multiple_of"),
    }
    if task != "lm":
        is_scored = task == "dpo" or arguments.get("beta")
        values["reference"] = (
            "precomputed"
            if arguments.get("precompute_ref_log_probs")
            else "copy"
            if job.has_reference_model
            else "online"
            if is_scored
            else "none"
        )
    if task == "grpo":
        values |= {
            key: arguments.get(key)
            for key in ("num_generations", "num_iterations", "max_completion_length")
        }
        values["generation_batch"] = arguments.get("generation_batch_size")
        values["generation"] = arguments["vllm_mode"] if arguments["use_vllm"] else "transformers"
        values["seq_len"] = (values["seq_len"] or 1) + (values["max_completion_length"] or 0)
    return given(values)


def fixed_width(job: ObservedJob, figures: Mapping[str, Any]) -> int | None:
    """Returns the length that every sample is padded to, as with `padding="max_length"`."""
    if not (job.micro_batch and figures.get("padding_share") and figures.get("lengths")):
        return None
    widest = figures["widest_tokens"] / job.micro_batch / (2 if task_of(job) == "dpo" else 1)
    usual = fmean(figures["lengths"]) / (1 - figures["padding_share"])
    return round(widest) if usual > 0.99 * widest else None


def longest_sample(job: ObservedJob, figures: Mapping[str, Any]) -> int:
    """Where only a part of the data was seen, the longest is taken to reach the job's limit."""
    seen = max((*job.lengths, *figures.get("lengths", ()), fixed_width(job, figures) or 0))
    return seen if job.all_seen else max(seen, job.arguments.get("max_length") or 0)


def described_job(values: Mapping[str, Any], settings: Settings, detect: bool) -> Job | None:
    """Returns None for a job that the formulas do not know, such as a vision model's."""
    if not (values.keys() & {*MODEL_KEYS} and "seq_len" in values and "micro_batch" in settings):
        return None
    try:
        job = resolve_job(values, detect)
        layout_from(settings, job)  # which fails where the job is split in a way that was not seen
        return job
    except InvalidInput:
        return None


def memory_for(tokens: int, figures: Mapping[str, Any]) -> float | None:
    """Scales a trial's peak on a GPU to a micro-batch of so many tokens, if that is more."""
    if not (figures.get("resting_memory_gib") and figures.get("widest_tokens")):
        return None
    growth = max(0.0, tokens / figures["widest_tokens"] - 1)
    activations = figures["tensor_memory_gib"] - figures["resting_memory_gib"]
    return figures["tensor_memory_gib"] + activations * growth


@dataclass(frozen=True, kw_only=True)
class Forecast:
    job: ObservedJob
    described: Job | None
    constants: Constants
    baseline: Settings
    outcome: Outcome  # the baseline's. It has no value if that ran out of memory
    capacity_gib: float | None

    def candidate(self, settings: Settings) -> Candidate:
        parts = self._seconds(settings)
        seconds, usual = sum(parts.values()), sum(self._seconds(self.baseline).values())
        return Candidate(
            settings=settings,
            value=(self.outcome.value or 1.0) * usual / seconds,
            memory_share=self._memory_share(settings),
            time_shares={cause: each / seconds for cause, each in parts.items()},
        )

    def _seconds(self, settings: Settings) -> dict[str, float]:
        """By cause, as shares of the baseline's step."""
        waited = self.outcome.figures.get("data_wait_share", 0.0)
        work = self._work(settings)
        scale = (1 - waited) / sum(self._work(self.baseline).values())
        parts = {cause: each * scale for cause, each in work.items()}
        cores = cores_per_rank(self.job)
        on_cpu = self.job.device == "cpu"
        threads, present = (each.get("threads") or 1 for each in (settings, self.baseline))
        if on_cpu:
            ratio = min(present, cores) / min(threads, cores)
            crowding = max(1, threads / cores) / max(1, present / cores)
            factor = (1 - _PARALLEL_SHARE + _PARALLEL_SHARE * ratio) * crowding
            parts["threads"] = max(0.0, factor - 1) * sum(parts.values())
            parts = {c: s if c == "threads" else s * min(1, factor) for c, s in parts.items()}
        # With workers, a job that waits at all goes at their pace.
        workers, usual = (each.get("dataloader_workers", 0) for each in (settings, self.baseline))
        loading = (usual if waited > 0.02 else 0) if usual else waited
        if workers:
            parts["data"] = max(0.0, loading / workers - sum(parts.values()))
            is_contended = on_cpu and threads >= cores
            parts["data"] += _WORKER_SHARE * workers + _CONTENDED_SHARE * loading * is_contended / 2
        else:
            parts["data"] = loading
        return parts

    def _work(self, settings: Settings) -> dict[str, float]:
        if (prediction := self._formulas(settings)) is not None:
            return prediction.time
        micro_batch = settings.get("micro_batch", 1)
        compute = self._padded(micro_batch)
        passes = self.baseline.get("micro_batch", 1) / micro_batch
        return {
            "compute": compute,
            "recompute": compute * _RECOMPUTED[settings.get("recompute", "none")],
            "passes": _PASS_SHARE * passes,
            "communication": _SHARDING_SHARES[settings.get("zero", 0)]
            + 0.1 * (settings.get("tp", 1) + settings.get("pp", 1) - 2),
            "offload": _OFFLOAD_SHARES[settings.get("offload", "none")],
        }

    def _padded(self, micro_batch: int) -> float:
        """Returns the tokens with padding for each real one, in micro-batches of this size."""
        figures = self.outcome.figures
        is_uneven = figures.get("padding_share") and not fixed_width(self.job, figures)
        lengths = figures["lengths"] if is_uneven else [1]
        batches = (lengths[at : at + micro_batch] for at in range(0, len(lengths), micro_batch))
        return fmean(map(max, batches)) / fmean(lengths)

    def _memory_share(self, settings: Settings) -> float:
        figures = self.outcome.figures
        if not self.capacity_gib:
            return 0.0 if self.outcome.value else 0.5
        peak = figures.get("tensor_memory_gib") or figures.get("peak_memory_gib")
        peak = peak or 1.1 * self.capacity_gib
        now, usual = self._formulas(settings), self._formulas(self.baseline)
        if now is not None and usual is not None:
            change = now.tensor_memory_gib - usual.tensor_memory_gib
            return max(peak + change, 0.1 * peak) / self.capacity_gib
        resting = figures.get("resting_memory_gib") or peak / 2
        held, usually = (
            each.get("micro_batch", 1)
            * _SAVED_ACTIVATIONS[each.get("recompute", "none")]
            / each.get("tp", 1)
            for each in (settings, self.baseline)
        )
        return (resting + (peak - resting) * held / usually) / self.capacity_gib

    def _formulas(self, settings: Settings) -> Prediction | None:
        layout = self.layout(settings)
        return (
            predict(self.described, layout, self.constants) if self.described and layout else None
        )

    def layout(self, settings: Settings) -> Layout | None:
        if self.described is None:
            return None
        own = self._software | {k: v for k, v in settings.items() if k in _IN_THE_FORMULAS}
        if self.job.sharding is None and own.get("zero"):
            own["framework"] = "deepspeed"
        return layout_from(own, self.described)

    @cached_property
    def _software(self) -> dict[str, Any]:
        job, arguments = self.job, self.job.arguments
        if job.driver == "megatron":
            return {"framework": "megatron", "cp": job.cp, "ep": job.ep}
        fused = "chunked" if job.is_of("trl") and not job.is_of("llamafactory") else "none"
        return given(
            {
                "framework": "deepspeed" if job.sharding == "deepspeed" else "torch",
                "implementation": "transformers",
                "attention_kernel": _KERNELS.get(job.attention or ""),
                "fused_loss": "linear_cross_entropy"
                if arguments.get("use_liger_kernel")
                else fused,
                "compile": arguments.get("torch_compile"),
            }
        )
