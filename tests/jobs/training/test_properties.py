from dataclasses import replace
from functools import cache
from itertools import pairwise
from math import isfinite

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.costs.model import peak_flops
from autotune.jobs.training.constants import CONSTANTS
from autotune.jobs.training.export import export_for
from autotune.jobs.training.job import resolve_job
from autotune.jobs.training.layout import layout_from, needs_more_memory
from autotune.jobs.training.predict import figures, predict
from autotune.jobs.training.rules import refusal
from autotune.jobs.training.space import layouts, load_space
from tests.jobs.training.plans import LLAMA_CONFIG

JOBS = [
    {"model": "gpt-4b", "gpus": 8, "global_batch": 32},
    {"model": "gpt-10b", "gpus": 16, "gpu": "v100-32gb", "gpus_per_node": 4, "global_batch": 16},
    {"model": "gpt2", "gpus": 6, "gpu": "rtx-4090", "global_batch": 24, "precision": "fp32"},
    {"model": "llama-3-8b", "gpus": 8, "gpu": "h100", "precision": "fp8", "global_batch": 8},
    {"model": "llama-3-70b", "gpus": 48, "gpu": "mi300x", "seq_len": 8192, "global_batch": 12},
    {"model": "mixtral-8x7b", "gpus": 16, "gpu": "b200", "global_batch": 8},
    {"model": "llama-2-7b", "gpus": 4, "lora_rank": 16, "weight_bits": 4},
    {"model": "llama-2-7b", "gpus": 2, "lora_rank": 8},
    {"model": LLAMA_CONFIG, "gpus": 4, "optimizer": "adamw-8bit"},
    {"model": LLAMA_CONFIG, "gpus": 4, "global_batch": 8},
    {"model": "stories15M", "gpus": 2, "device": "cpu", "node_cores": 2, "global_batch": 8},
]
many = settings(max_examples=250)


@cache
def proposed(index):
    job = resolve_job(JOBS[index], detect=False)
    return job, layouts(job, load_space())[0]


@st.composite
def plans(draw):
    job, valid = proposed(draw(st.integers(0, len(JOBS) - 1)))
    return job, draw(st.randoms(use_true_random=True)).choice(valid)


@many
@given(plans(), st.integers(2, 4))
def test_memory_never_falls_as_the_micro_batch_grows(plan, factor):
    job, layout = plan
    small = predict(job, layout, CONSTANTS.shipped)

    large = predict(
        replace(job, global_batch=job.global_batch * factor),
        replace(layout, micro_batch=layout.micro_batch * factor),
        CONSTANTS.shipped,
    )

    assert large.tensor_memory_gib >= small.tensor_memory_gib * (1 - 1e-9)
    assert large.peak_memory_gib >= small.peak_memory_gib * (1 - 1e-9)


@many
@given(plans())
def test_at_one_global_batch_memory_never_falls_as_the_micro_batch_grows(plan):
    job, layout = plan
    share = layout.micro_batch * layout.accumulation
    sizes = [size for size in range(1, share + 1) if share % size == 0]
    if layout.framework == "torch":  # its only pass starts without gradients, and can need less
        sizes.pop()

    peaks = [
        predict(job, replace(layout, micro_batch=n, accumulation=share // n), CONSTANTS.shipped)
        for n in sizes
    ]

    for smaller, larger in pairwise(peaks):
        assert larger.peak_memory_gib >= smaller.peak_memory_gib * (1 - 1e-9)


@many
@given(plans())
def test_no_layout_beats_the_hardware(plan):
    job, layout = plan

    found = figures(job, layout, predict(job, layout, CONSTANTS.shipped))

    assert 0 < found["tflops_per_gpu"] * 1e12 < peak_flops(job.cluster.gpu, job.precision)


@many
@given(plans())
def test_the_parts_sum_to_the_totals_and_the_range_holds_the_prediction(plan):
    prediction = predict(*plan, CONSTANTS.shipped)

    low, high = prediction.step_seconds_range

    assert all(isfinite(part) and part >= 0 for part in prediction.memory.values())
    assert sum(prediction.time.values()) == pytest.approx(prediction.step_seconds)
    assert sum(prediction.memory.values()) == pytest.approx(prediction.peak_memory_gib)
    assert low < prediction.step_seconds < high
    assert prediction.fits == (prediction.reason is None)


@many
@given(plans())
def test_every_proposed_layout_passes_its_rules_reads_back_and_exports(plan):
    job, layout = plan

    assert refusal(job, layout) is None
    assert layout.dp * layout.tp * layout.pp * layout.cp == job.cluster.gpus
    assert layout_from(layout.settings(), job) == layout
    assert export_for(job.config | layout.settings()).argv


@pytest.mark.parametrize("index", range(len(JOBS)))
def test_a_prediction_does_not_depend_on_those_made_before_it(index):
    job, valid = proposed(index)
    in_turn = [predict(job, layout, CONSTANTS.shipped) for layout in valid]
    step = len(valid) // 100 + 1

    # A copy of a job shares no cached result with it.
    alone = [predict(replace(job), layout, CONSTANTS.shipped) for layout in valid[::step]]

    assert alone == in_turn[::step]


@pytest.mark.parametrize("index", [0, 3, 7])
def test_a_layout_that_surely_needs_more_memory_is_predicted_to(index):
    job, valid = proposed(index)
    near = [each for each in valid if each.framework == "torch" and each.tp == 1][:400:2]
    peaks = [(e.settings(), predict(job, e, CONSTANTS.shipped).tensor_memory_gib) for e in near]

    ordered = [(x, y) for a, x in peaks for b, y in peaks if a != b and needs_more_memory(a, b)]

    assert ordered
    assert all(larger >= smaller * (1 - 1e-9) for larger, smaller in ordered)
