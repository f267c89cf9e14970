"""The phase in which GRPO writes its completions, priced with the serving model.

Source: TRL 1.21, trainer/grpo_trainer.py and generation/vllm_generation.py.
"""

from dataclasses import replace
from functools import lru_cache
from statistics import fmean
from typing import Any, NamedTuple

from autotune.costs.collectives import all_gather_seconds, group_of
from autotune.costs.model import KernelCosts, total
from autotune.frameworks.profile import framework
from autotune.jobs.training.activations import forward_bytes
from autotune.jobs.training.caching import reads
from autotune.jobs.training.kernels import PASSES, launch_seconds
from autotune.jobs.training.lengths import longest_completion, longest_sample, samples_of
from autotune.jobs.training.stages import execution_of
from autotune.specs.hardware.cluster import GIB
from autotune.specs.models.architecture import weighted
from autotune.specs.operations import Elementwise
from autotune.specs.settings import serving
from autotune.specs.settings.training import Job, Layout

COLOCATED = {"gpu_memory_utilization": 0.3, "vllm_tp": 1, "vllm_sleep": False}  # TRL's defaults
_SERVER_SHARE = 0.9  # of its own GPUs, as `trl vllm-serve` takes
_WAKING_SECONDS = 1.0  # an estimate: vLLM maps its memory again, and torch hands its cache back
_SAMPLED_LOGIT_BYTES = 20  # fp32 logits, their scaled copy, probabilities and the sampler's noise


class Generation(NamedTuple):
    seconds: float  # of one generation batch
    peak_bytes: float  # on each GPU while it runs, beside the model's states
    held_bytes: float = 0.0  # what stays there during training
    shortage: str | None = None  # why vLLM cannot start
    memory_share: float = 0.0  # above 1 with a shortage


@reads("framework", "dp", "zero", "offload", *COLOCATED)
def generation_of(job: Job, layout: Layout, costs: KernelCosts) -> Generation:
    weights = job.value_bytes * job.architecture.parameters
    ranks = group_of(job.cluster, layout.dp, 1, costs.links)
    gathering = all_gather_seconds(weights, ranks) if layout.shards_weights else 0.0
    if job.generation == "transformers":
        return _by_the_policy(job, layout, costs, gathering)
    # vLLM gets the new weights before each batch.
    sending = gathering + total(costs, Elementwise(2 * weights, "copy"))
    if job.generation == "server":
        # Its size is not ours to know, so it is taken to be the smallest that holds the model.
        sizes = (_by_vllm(job, job.generated, tp, _SERVER_SHARE) for tp in (1, 2, 4, 8, 16))
        server = next((each for each in sizes if not each.shortage), None)
        server = server or _by_vllm(job, job.generated, 1, _SERVER_SHARE)
        return Generation(server.seconds + sending, 0.0)
    share = layout.gpu_memory_utilization or COLOCATED["gpu_memory_utilization"]
    tp = layout.vllm_tp or 1
    found = _by_vllm(job, max(1, job.generated * tp // layout.dp), tp, share)
    if layout.vllm_sleep:
        return found._replace(seconds=found.seconds + sending + _WAKING_SECONDS)
    return found._replace(seconds=found.seconds + sending, held_bytes=found.peak_bytes)


@lru_cache(maxsize=256)
def _by_vllm(job: Job, sequences: int, tp: int, share: float) -> Generation:
    batch = _served(job, "vllm", sequences, tp, share)
    # Every rank waits for the longest completion, whose last tokens are decoded alone.
    tail = longest_completion(job, job.generated) - fmean(each.rest for each in samples_of(job))
    alone = _served(job, "vllm", 1, tp, share)["tpot_ms"] / 1e3
    found = Generation(
        batch["request_seconds"] + max(0.0, tail) * alone, share * job.cluster.gpu.memory_gib * GIB
    )
    if batch["fits"]:
        return found
    shortage = (
        f"leaves vLLM too little for its weights and one sequence, at gpu_memory_utilization "
        f"{share:g} and vllm_tp {tp}"
    )
    return found._replace(shortage=shortage, memory_share=batch["memory_share"])


def _by_the_policy(job: Job, layout: Layout, costs: KernelCosts, gathering: float) -> Generation:
    """transformers' `generate` runs a rank's sequences as one batch, until the longest ends."""
    model, run = job.architecture, execution_of(job, layout)
    sequences, longest = max(1, job.generated // layout.dp), longest_sample(job)
    batch = _served(job, "builtin", sequences, 1, None)
    # It runs the bare model: not compiled, and with FSDP's hooks but none of DeepSpeed's.
    fsdp = framework(layout.framework).fsdp
    bare = Layout(framework="torch", zero=layout.zero if fsdp else 0, fused_loss=layout.fused_loss)
    launching = weighted(model.counts, launch_seconds(job, bare, costs.rates, "none"))
    launching /= PASSES + job.scoring_passes
    token, once = max(batch["tpot_ms"] / 1e3, launching), batch["ttft_ms"] / 1e3 + gathering
    # DeepSpeed gathers the whole model for the phase. FSDP gathers it for each token, or keeps it.
    regathers = fsdp and layout.zero == 3
    seconds = once + longest_completion(job, job.generated) * (token + regathers * gathering)
    whole = (layout.shards_weights and not regathers) or (run.autocasts and not job.frozen)
    # The cache has the type of the residual stream, to which the rotation widens the keys.
    run = replace(run, cache_value_bytes=run.stream_bytes)

    def cache(length: int) -> float:
        return weighted(model.counts, (block.cache_bytes(run, length) for block in model.kinds))

    prefill = cache(longest.prompt) + longest.prompt * forward_bytes(job, layout, longest.prompt)
    # Each step copies a layer's cache to lengthen it, and repeats its keys for every head.
    repeated = 2 * run.stream_bytes * job.shape.heads * job.shape.head_dim * sum(longest)
    decoding = cache(sum(longest)) + max(repeated, _SAMPLED_LOGIT_BYTES * model.vocab)
    weights = job.value_bytes * model.parameters if whole else 0.0
    return Generation(seconds, weights + sequences * max(prefill, decoding))


@lru_cache(maxsize=512)
def _served(job: Job, engine: str, sequences: int, tp: int, share: float | None) -> dict[str, Any]:
    """Returns the serving model's figures for one replica that gets all its prompts at once."""
    # Planning any other job need not load these.
    from autotune.jobs.serving.constants import CONSTANTS
    from autotune.jobs.serving.predict import figures, predict

    prompt, completion = (max(1, round(fmean(each))) for each in zip(*samples_of(job), strict=True))
    precision = job.precision if job.precision in ("fp16", "fp32") else "bf16"
    copies = min(sequences, job.num_generations or 1) if engine == "vllm" else 1
    served = serving.Job(
        model=job.model,
        cluster=replace(job.cluster, gpus=max(tp, job.cluster.gpus)),
        engine=engine,
        precision=precision,
        kv_precision=precision,
        input_tokens=prompt,
        output_tokens=completion,
        prefix_hit_rate=1 - 1 / copies,
        max_model_len=job.seq_len,
        gpu_memory_utilization=share,
    )
    layout = serving.Layout(tp=tp, max_batch=sequences, concurrency=sequences)
    prediction = predict(served, layout, constants := CONSTANTS.load(None))
    return figures(served, layout, prediction, constants) | {
        "memory_share": prediction.memory_share
    }
