"""The settings that an observed job has, and the others that would train the same."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

from autotune.errors import InvalidInput
from autotune.jobs.training.observation import ObservedJob
from autotune.trials.command import as_text
from autotune.tuning.problem import Settings

_OF_ANY_JOB = ("dataloader_workers", "threads")
_OF_A_TRAINER = ("micro_batch", "accumulation", "recompute", "zero", "offload", *_OF_ANY_JOB)
_OF_MEGATRON = ("tp", "pp", "sequence_parallel", "micro_batch", "recompute", "zero", *_OF_ANY_JOB)
_REACHED = {"trainer": _OF_A_TRAINER, "megatron": _OF_MEGATRON}
VARIED = tuple(dict.fromkeys((*_OF_A_TRAINER, *_OF_MEGATRON)))
# They change what is learned, so they are tried only where the user lists their values.
CHANGE_THE_TRAINING = ("packing", "group_by_length", "train_sampling_strategy")
_UNSPLIT = {"tp": 1, "pp": 1, "cp": 1, "ep": 1, "zero": 0, "offload": "none"}  # as any job may be
MAX_CANDIDATES = 5000
_WAIT_WORTH_WORKERS = 0.02  # of a step
_FEWEST_OFFERED_WORKERS, _MOST_WORKERS = 4, 16  # a worker that waits for a disk needs no core


def present_settings(job: ObservedJob, whole: bool) -> Settings:
    """Returns those that the observer can change. Unless `whole`, placeholders carry the layout."""
    keys = _REACHED.get(job.driver, _OF_ANY_JOB) if whole else _OF_ANY_JOB
    return {key: getattr(job, key) for key in keys if getattr(job, key) is not None}


def variables_of(changes: Settings) -> dict[str, str]:
    """Returns the environment variables that stand for them. A knob in capitals is one."""
    found = {name: as_text(value) for name, value in changes.items() if name.isupper()}
    if "threads" in changes:
        found |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(changes["threads"]))
    return found


def cores_per_rank(job: ObservedJob) -> int:
    return max(1, (job.cores or 1) // job.local_ranks)


def most_workers(cores: int) -> int:
    return min(max(cores, _FEWEST_OFFERED_WORKERS), _MOST_WORKERS)


def threads_to_try(job: ObservedJob) -> list[int]:
    """No prediction knows how a CPU's threads scale, so one other number always gets a trial."""
    cores = cores_per_rank(job)
    fewer = _doublings(max(1, cores - 1))[-1]
    return [] if job.device == "cuda" else [fewer if job.threads == cores else cores]


def why_held(job: ObservedJob) -> dict[str, str]:
    """Returns the settings that this job has and that may not change, each with its reason."""
    held = {}
    if job.has_batch_norm:
        held["micro_batch"] = "BatchNorm learns from each micro-batch"
    if job.is_of("sentence_transformers"):
        held["micro_batch"] = "its losses compare the samples of a micro-batch"
    if job.arguments.get("auto_find_batch_size"):
        held["micro_batch"] = "auto_find_batch_size chooses it"
    if job.streams:
        held["dataloader_workers"] = "other workers would read an iterable dataset differently"
    if job.driver == "trainer" and not job.can_recompute:
        held["recompute"] = "the Trainer cannot switch it for this model"
    if job.has_own_stages:
        held["pp"] = "its stages are laid out for it"
    if job.sharding == "hybrid":
        held["zero"] = "it shards within nodes"
    return held


def candidates(
    job: ObservedJob,
    baseline: Settings,
    wait_share: float | None,
    listed: Mapping[str, Sequence[Any]],
) -> list[Settings]:
    """Returns the baseline, and then the others. `listed` are the user's pins and knobs.

    `wait_share` is None if the baseline ran out of memory.
    """
    held = why_held(job)
    for key, values in listed.items():
        # For a job that is timed by its log, one value only describes what the command does.
        describes = job.driver == "log" and len(values) == 1
        if key not in baseline and list(values) != [_UNSPLIT.get(key)] and not describes:
            raise InvalidInput(
                f"The observer cannot set {key} in this job. Pass it in the command, as {{{key}}}."
            )
        if key in held.keys() & baseline.keys() and list(values) != [baseline[key]]:
            raise InvalidInput(f"{key} has to stay {baseline[key]}: {held[key]}.")
    usual = _usual_values(job, wait_share) if job.driver != "log" else {}
    choices = {
        key: listed.get(key) or dict.fromkeys((own, *usual.get(key, ())), 0)
        for key, own in baseline.items()
        if key not in (*held, "accumulation")
    }
    if prod(map(len, choices.values())) > MAX_CANDIDATES:
        raise InvalidInput(f"There are over {MAX_CANDIDATES:,} settings to try. Pin some of them.")
    found = [
        each
        for each in _combinations(job, baseline, choices)
        if all(each[key] in values for key, values in listed.items() if key in each)
    ]
    if not found:
        raise InvalidInput(
            f"None of the listed values suits this job, whose global batch of {job.global_batch} "
            f"on {job.gpus or job.ranks} rank(s) has to stay."
        )
    return [baseline, *(each for each in found if each != baseline)]


def _usual_values(job: ObservedJob, wait_share: float | None) -> dict[str, Sequence[Any]]:
    cores, on_gpu = cores_per_rank(job), job.device == "cuda"
    waits = (wait_share or 0) > _WAIT_WORTH_WORKERS
    usual: dict[str, Sequence[Any]] = {"recompute": ["none", "full"]}
    if waits or (job.dataloader_workers and not on_gpu):
        usual["dataloader_workers"] = [0, *_doublings(most_workers(cores))]
    if waits or not on_gpu or job.offload not in (None, "none"):  # else the CPU has little to do
        usual["threads"] = sorted({1, *_doublings(cores)[-3:], cores})
    if job.driver == "megatron":
        return usual | {
            "tp": _divisors(job.local_ranks),
            "pp": _divisors(job.ranks),
            "sequence_parallel": [False, True],
            "micro_batch": [1, 2, 4, 8],
            "recompute": ["none", "selective", "full"],
            "zero": [0, 1],
        }
    if job.micro_batch and job.accumulation:
        usual["micro_batch"] = _divisors(job.micro_batch * job.accumulation)
    # Under DDP, DeepSpeed is worth its set-up only where the job does not fit without it.
    needs_room = wait_share is None and job.has_deepspeed and job.ranks > 1
    if job.sharding == "deepspeed" or (job.sharding is None and needs_room):
        usual["zero"] = [1, 2, 3]
        usual["offload"] = ["none", "optimizer", "full"] if on_gpu else ["none"]
    elif job.sharding == "fsdp":
        usual["zero"], usual["offload"] = [2, 3], ["none", "full"] if on_gpu else ["none"]
    return usual


def _combinations(
    job: ObservedJob, baseline: Settings, choices: Mapping[str, Any]
) -> Iterator[Settings]:
    for values in product(*choices.values()):
        settings = baseline | dict(zip(choices, values, strict=True))
        if "accumulation" in baseline:
            per_step = baseline["micro_batch"] * baseline["accumulation"]
            settings["accumulation"] = per_step // settings["micro_batch"]
        if _is_valid(job, baseline, settings):
            yield settings


def _is_valid(job: ObservedJob, baseline: Settings, settings: Settings) -> bool:
    if "micro_batch" not in settings:
        return True
    if job.driver == "megatron":
        replicas, spare = divmod(job.ranks, settings["tp"] * settings["pp"] * job.cp)
        shape, tp = job.shape, settings["tp"]
        return not (
            spare
            or (job.global_batch or 0) % (replicas * settings["micro_batch"])
            or (shape["kv_heads"] or shape["heads"] or 0) % tp
            or ((shape["layers"] or 0) % settings["pp"] and not job.has_own_stages)
            or replicas * job.cp % job.ep
            or (settings["sequence_parallel"] and tp == 1)
        )
    micro_batch, zero, offload = (settings[key] for key in ("micro_batch", "zero", "offload"))
    generated = baseline["micro_batch"] * (job.arguments.get("steps_per_generation") or 0)
    least_zero = {"none": 0, "optimizer": 1, "full": 2 if job.sharding == "fsdp" else 3}[offload]
    return (
        baseline["micro_batch"] * baseline["accumulation"] % micro_batch == 0
        and generated % micro_batch == 0
        and zero >= least_zero
    )


def needs_more_memory(a: Settings, b: Settings) -> bool:
    """Whether `a` surely needs at least the memory of `b`, so that b's OOM implies a's."""
    ordered = ("micro_batch", "accumulation", "recompute", *_OF_ANY_JOB)
    if "micro_batch" not in a or any(a[key] != b[key] for key in a if key not in ordered):
        return False
    # Under FSDP and ZeRO, a step that accumulates can hold more than one that does not.
    accumulates_too = not a["zero"] or a.get("accumulation", 2) > 1 or b["accumulation"] == 1
    keeps_more = a["recompute"] in (b["recompute"], "none")
    return a["micro_batch"] >= b["micro_batch"] and keeps_more and accumulates_too


def shares_the_fault(baseline: Settings, rejected: Settings, other: Settings) -> bool:
    """Whether `other` makes the changes that are likeliest to have had a trial rejected."""
    changed = [key for key in baseline if rejected[key] != baseline[key]]
    suspects = [key for key in changed if key not in ("accumulation", "recompute", *_OF_ANY_JOB)]
    # A job that cannot take one other micro-batch, or number of workers, can take none.
    return all(
        other[key] != baseline[key]
        if key in ("micro_batch", "dataloader_workers")
        else other[key] == rejected[key]
        for key in suspects or changed
    )


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _doublings(most: int) -> list[int]:
    return [2**n for n in range(most.bit_length())]
