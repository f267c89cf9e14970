import json

import pytest

from autotune.errors import InvalidInput
from autotune.jobs.training.constants import CONSTANTS
from autotune.jobs.training.job import resolve_job
from autotune.jobs.training.layout import needs_more_memory, uneven_split
from autotune.jobs.training.predict import figures, predict
from tests.jobs.training.plans import LLAMA_CONFIG, plan, predicted

GPT = {"model": "gpt-4b", "gpus": 8}
LLAMA = {"model": LLAMA_CONFIG, "gpus": 1, "seq_len": 1024, "framework": "torch"}


def test_every_default_is_noted():
    job = resolve_job({"model": "llama-3.1-8b", "gpus": 48, "gpu": "v100"}, detect=False)

    assert (job.seq_len, job.global_batch) == (4096, 144)
    assert (job.precision, job.attention) == ("fp16", "eager")
    assert len(job.notes) == 5  # the last says that the samples are as long as the limit


def test_a_config_reads_back_as_the_same_job():
    job, layout = plan(**LLAMA, lora_rank="8", lora_targets="V_proj, q", weight_bits="4")
    config = json.loads(json.dumps(job.config | layout.settings()))

    again, same_layout = plan(**config)

    assert job.lora_targets == ("q", "v")
    assert again.config == job.config
    assert same_layout == layout


def test_dp_and_accumulation_are_derived():
    _, layout = plan(**GPT, tp="2", pp="2.0", micro_batch="4", sequence_parallel="TRUE")

    assert (layout.dp, layout.accumulation, layout.sequence_parallel) == (2, 16, True)


@pytest.mark.parametrize(
    ("settings", "framework"),
    [
        ({"zero": 2}, "deepspeed"),
        ({"tp": 2, "pp": 2, "zero": 1}, "megatron"),
        ({"tp": 2, "pp": 2}, "megatron"),
        ({"tp": 2, "pp": 2, "zero": 3}, "torch"),
        ({"tp": 4, "tp_mode": "2d", "micro_batch": 2}, "colossalai"),
        ({"cp": 2, "zero": 1, "offload": "full"}, "other"),
    ],
)
def test_a_layout_without_a_framework_gets_one_that_runs_it(settings, framework):
    assert plan(**GPT, **settings)[1].framework == framework


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"tp": 3}, "does not divide 8 GPUs"),
        ({"dp": 2, "tp": 2}, "Use dp 4"),
        ({"micro_batch": 3}, "not 128"),
        ({"pp": 2, "stage_layers": "10,10"}, "such as 32,32"),
        ({"ep": 2}, "1 expert"),
        ({"zero": 4}, "at most 3"),
        ({"framework": "megatrn"}, "Did you mean megatron"),
        ({"precision": "fp8"}, "no fp8"),
        ({"gpu": "v100", "precision": "bf16"}, "Use fp16"),
        ({"weight_bits": 4}, "need a lora_rank"),
        ({"lora_rank": 8, "weight_bits": 3}, "nearest is 4"),
        ({"lora_targets": "q"}, "needs a lora_rank"),
        ({"lora_rank": 8, "lora_targets": "gate"}, "Unknown lora_targets"),
        ({"seq_len": 10**9}, "at most"),
    ],
)
def test_what_cannot_be_is_refused_with_a_remedy(values, message):
    with pytest.raises(InvalidInput, match=message):
        plan(**GPT | values)


@pytest.mark.parametrize(("layers", "pp"), [(70, 12), (50, 16), (33, 32), (28, 32), (5, 2)])
def test_any_pipeline_depth_gets_a_split_and_an_estimate(layers, pp):
    split = uneven_split(layers, pp)

    assert (len(split), sum(split), max(split)) == (pp, layers, -(-layers // pp))
    assert predicted(model="gpt-4b", layers=layers, gpus=2 * pp, pp=pp, zero=3).step_seconds > 0


def test_an_oom_implies_those_of_larger_micro_batches_and_of_less_recomputation():
    def settings(**values):
        return plan(**GPT, **values)[1].settings()

    failed = settings(micro_batch=2, recompute="full")

    assert needs_more_memory(settings(micro_batch=4, recompute="none"), failed)
    assert not needs_more_memory(settings(micro_batch=1, recompute="none"), failed)
    assert not needs_more_memory(settings(micro_batch=4, tp=2, recompute="full"), failed)


def test_lora_trains_the_parameters_that_peft_counts():
    job, layout = plan(**LLAMA, lora_rank=8, lora_targets="q,v")

    found = figures(job, layout, predict(job, layout, CONSTANTS.shipped))

    assert found["trained_parameters"] == 4_194_304


def test_each_way_to_fine_tune_needs_less_and_those_that_no_run_checks_say_so():
    ways = [
        {"optimizer": "adamw"},
        {"optimizer": "adamw-8bit"},
        {"optimizer": "adafactor"},
        {"lora_rank": 16},
        {"lora_rank": 16, "weight_bits": 8},
        {"lora_rank": 16, "weight_bits": 4},
    ]

    full, *lighter = [predicted(**LLAMA, recompute="full", **w) for w in ways]

    peaks = [each.tensor_memory_gib for each in (full, *lighter)]
    assert peaks == sorted(set(peaks), reverse=True)
    # 3.11 GiB of 4-bit layers, 0.98 of tables that peft has upcast to fp32, and 0.15 of adapters.
    assert lighter[-1].memory["weights"] == pytest.approx(4.24, abs=0.05)
    assert [len(each.unvalidated) - len(full.unvalidated) for each in lighter] == [1, 1, 0, 1, 0]


def test_lora_has_a_cheaper_backward_pass_and_quantised_weights_must_be_unpacked():
    full, lora, qlora = (
        predicted(**LLAMA, micro_batch=4, **way).time
        for way in ({}, {"lora_rank": 16}, {"lora_rank": 16, "weight_bits": 4})
    )

    assert lora["matmuls"] / full["matmuls"] == pytest.approx(2 / 3, rel=0.05)
    assert qlora["element-wise"] > lora["element-wise"]


def test_a_layout_near_the_limit_is_tight():
    needed = predicted(**GPT, zero=1, micro_batch=4).memory_share * 80

    verdicts = [
        predicted(**GPT, zero=1, micro_batch=4, memory_limit=needed * x) for x in (0.99, 1.05, 1.5)
    ]

    assert [(each.fits, each.tight) for each in verdicts] == [
        (False, False),
        (True, True),
        (True, False),
    ]


def test_a_slow_network_turns_the_choice_from_sharding_to_a_pipeline():
    def seconds(gbps, **layout):
        job = {"model": "gpt-4b", "gpus": 16, "inter_node_gbps": gbps, "micro_batch": 4}
        return predicted(**job, framework="deepspeed", **layout).step_seconds

    assert seconds(1600, zero=3) < seconds(1600, zero=1, pp=2)
    assert seconds(10, zero=3) > 3 * seconds(10, zero=1, pp=2)
