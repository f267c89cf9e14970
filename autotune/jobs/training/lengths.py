"""The tokens of a micro-batch, once its samples are cut, padded, grouped or packed.

The means come from dealing the samples into micro-batches as the trainers do. Sources: transformers
5.27, LengthGroupedSampler; TRL 1.21, its collators and GRPOTrainer._prepare_inputs.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from math import sqrt
from random import Random
from statistics import fmean
from typing import NamedTuple

from autotune.specs.settings.training import Job

_KEPT_LENGTHS = 100  # in a config
_DEALT_SAMPLES = 2**14
_STEPS_SORTED_TOGETHER = 50  # by LengthGroupedSampler
_CUDNN_MULTIPLE = 128  # TRL pads to it on Hopper and Blackwell, where SDPA runs on cuDNN


class Rows(NamedTuple):
    """The sequences of a micro-batch, as attention sees them."""

    length: int
    document: int  # the length of the sample that a token belongs to, where a row joins several
    padded: bool


class Batch(NamedTuple):
    """One micro-batch of one replica."""

    tokens: float  # with the padding
    rows: Rows


def summarised(lengths: Sequence[int], completions: Sequence[int] | None) -> dict[str, object]:
    """Returns the settings that stand for many samples: the means of equal shares, by length."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    count = min(len(order), _KEPT_LENGTHS)
    ends = pairwise(len(order) * share // count for share in range(count + 1))
    shares = [order[start:stop] for start, stop in ends]

    def means(values: Sequence[int]) -> tuple[int, ...]:
        return tuple(round(fmean(values[index] for index in share)) for share in shares)

    return {
        "sample_lengths": means(lengths),
        "completion_lengths": means(completions) if completions else None,
    }


class Sample(NamedTuple):
    prompt: int  # 0 outside GRPO, where a sample is padded as one piece
    rest: int


@lru_cache(maxsize=64)
def samples_of(job: Job) -> list[Sample]:
    """Returns samples that stand for the data, each cut to the job's limits."""
    if not job.sample_lengths:
        return [longest_sample(job)]
    if job.task != "grpo":
        return [Sample(0, min(length, job.seq_len)) for length in job.sample_lengths]
    most = job.max_completion_length or 1
    # Where only their sums are known, prompt and completion share a sample as their limits do.
    parts = job.completion_lengths or [-(-n * most // job.seq_len) for n in job.sample_lengths]
    return [
        Sample(max(1, min(length - part, job.seq_len - most)), min(part, most))
        for length, part in zip(job.sample_lengths, parts, strict=True)
    ]


def longest_sample(job: Job) -> Sample:
    """Completions grow as a policy learns, so GRPO's are taken to reach their limit."""
    longest = job.seq_len if job.packing else min(job.longest_sample or job.seq_len, job.seq_len)
    if job.task != "grpo":
        return Sample(0, longest)
    most = job.max_completion_length or 1
    return Sample(min(longest, job.seq_len - most), most)


@lru_cache(maxsize=64)
def real_tokens(job: Job) -> float:
    """Returns the mean tokens, without padding, of one of the global batch's sequences or pairs."""
    return (
        job.seq_len if job.packing else sequences_per_sample(job) * fmean(map(sum, samples_of(job)))
    )


@lru_cache(maxsize=64)
def document_length(job: Job) -> int:
    """Returns the mean length of the sample that a token belongs to."""
    lengths = [sum(sample) for sample in samples_of(job)]
    return round(fmean(lengths, lengths))


@lru_cache(maxsize=1024)
def longest_batch(job: Job, micro_batch: int) -> Batch:
    """Returns the largest that the data can produce, which decides the memory."""
    length = sum(_padded(job, part) for part in longest_sample(job))
    tokens = sequences_per_sample(job) * micro_batch * length
    row = tokens if job.padding_free else length
    return Batch(tokens, Rows(row, length, _pads(job, micro_batch)))


@lru_cache(maxsize=1024)
def mean_batch(job: Job, micro_batch: int) -> Batch:
    """Returns the one that decides the time."""
    if not job.sample_lengths:
        return longest_batch(job, micro_batch)
    if job.packing:
        return Batch(
            micro_batch * job.seq_len, Rows(job.seq_len, document_length(job), padded=False)
        )
    widths = _dealt_widths(job, micro_batch)
    tokens = sequences_per_sample(job) * micro_batch * fmean(widths)
    if job.padding_free:
        return Batch(tokens, Rows(round(tokens), document_length(job), padded=False))
    row = round(fmean(widths, widths))  # attention's work grows with the square of a length
    return Batch(tokens, Rows(row, row, _pads(job, micro_batch)))


@lru_cache(maxsize=1024)
def waiting_share(job: Job, micro_batch: int, replicas: int, passes: int) -> float:
    """Returns by what share the slowest replica exceeds the mean one over so many passes."""
    if not job.sample_lengths or job.packing:
        return 0.0
    widths = _dealt_widths(job, micro_batch)
    if job.task == "grpo":  # each rank sorts its own step, so its nth pass meets the others' nth
        stride = max(1, job.global_batch // replicas // micro_batch)
        widths = [width for nth in range(stride) for width in widths[nth::stride]]
    slowest = fmean(map(max, _chunks(widths, min(replicas, len(widths)))))
    return max(0.0, slowest / fmean(widths) - 1) / sqrt(passes)


@lru_cache(maxsize=64)
def longest_completion(job: Job, count: int) -> float:
    """Returns the mean length of the longest among so many of GRPO's completions."""
    lengths = [sample.rest for sample in _shuffled(job)]
    return fmean(map(max, _chunks(lengths, min(count, len(lengths)))))


@lru_cache(maxsize=256)
def _dealt_widths(job: Job, micro_batch: int) -> list[float]:
    """Returns the tokens for each sample of many micro-batches, in the order of their training."""
    prompts, lengths = map(list, zip(*_shuffled(job), strict=True))
    size = min(micro_batch, len(lengths))
    step = max(size, job.global_batch // job.cluster.gpus)  # the samples of one rank
    # GRPO sorts a step's completions by itself.
    together = step * (_STEPS_SORTED_TOGETHER if job.group_by_length else job.task == "grpo")
    if together:
        groups = _chunks(lengths, min(together, len(lengths)))
        lengths = [length for group in groups for length in sorted(group)]
    if job.padding_free:
        return [fmean(batch) for batch in _chunks(lengths, size)]
    # It pads a prompt to the longest of those that its rank generated for.
    distinct = max(1, job.generated // job.cluster.gpus // (job.num_generations or 1))
    longest = map(max, _chunks(prompts, min(distinct, len(prompts))))
    prompt = fmean(_padded(job, length) for length in longest)
    return [prompt + _padded(job, max(batch)) for batch in _chunks(lengths, size)]


@lru_cache(maxsize=16)
def _shuffled(job: Job) -> list[Sample]:
    samples = samples_of(job)
    dealt = samples * -(-_DEALT_SAMPLES // len(samples))
    Random(0).shuffle(dealt)
    return dealt


def _chunks(values: Sequence[float], size: int) -> Iterator[Sequence[float]]:
    return (values[start : start + size] for start in range(0, len(values) - size + 1, size))


def sequences_per_sample(job: Job) -> int:
    return 2 if job.task == "dpo" else 1


def _padded(job: Job, length: float) -> int:
    on_cudnn = "cudnn_attention" in job.cluster.gpu.capabilities.runs and job.attention == "flash"
    multiple = job.pad_to_multiple_of or (_CUDNN_MULTIPLE if job.task != "lm" and on_cudnn else 1)
    return int(-(-length // multiple) * multiple)


def _pads(job: Job, micro_batch: int) -> bool:
    if job.task != "lm":
        return True
    if job.packing or job.padding_free or not job.sample_lengths:
        return False
    lengths = {sample.rest for sample in samples_of(job)}
    rounded = any(_padded(job, length) > length for length in lengths)
    return rounded or (micro_batch > 1 and len(lengths) > 1)
