from dataclasses import replace

import pytest

from autotune.errors import InvalidInput
from autotune.frameworks.profile import unmaintained
from autotune.jobs.training.job import resolve_job
from autotune.jobs.training.rules import refusal
from autotune.jobs.training.space import layouts, load_space
from tests.jobs.training.plans import LLAMA_CONFIG, listed, plan

GPT = {"model": "gpt-4b", "gpus": 8}
LLAMA = {"model": "llama-3-8b", "gpus": 8, "seq_len": 8192}


def values_of(valid, key):
    return {getattr(layout, key) for layout in valid}


def test_the_default_space_covers_every_dimension_once():
    valid, reasons = listed(GPT)

    assert len(set(valid)) == len(valid)
    assert len(values_of(valid, "framework")) == 6
    assert values_of(valid, "tp_mode") == {"1d", "2d", "2.5d", "3d"}
    assert values_of(valid, "zero") == {0, 1, 2, 3}
    assert values_of(valid, "offload") == {"none", "optimizer", "full"}
    assert values_of(valid, "recompute") == {"none", "selective", "full"}
    assert values_of(valid, "virtual_stages") == {1, 2, 4}
    assert values_of(valid, "threads") == {1, 8, 16}
    assert reasons["2d needs a square; 8 is not one"]


def test_context_parallelism_is_tried_for_long_sequences_or_when_pinned():
    assert values_of(listed(GPT)[0], "cp") == {1}
    assert values_of(listed(LLAMA)[0], "cp") == {1, 2, 4}
    assert values_of(listed(GPT, cp=2)[0], "cp") == {2}


def test_experts_are_split_only_where_there_are_some():
    assert values_of(listed({"model": "mixtral-8x7b", "gpus": 8}, tp=1)[0], "ep") == {1, 2, 4, 8}
    assert set(listed(GPT, ep=2)[1]) == {"ep 2 does not divide 1 expert(s)"}


def test_layers_that_do_not_divide_leave_the_ends_lighter():
    valid, _ = listed({"model": "gpt-10b", "gpus": 4}, pp=4, framework="megatron")

    assert values_of(valid, "stage_layers") == {(12, 13, 13, 12)}


def test_megatron_interleaves_llama_405b_with_short_ends():
    job = {"model": "llama-3.1-405b", "gpus": 128}

    valid, _ = listed(job, framework="megatron", tp=8, pp=16, virtual_stages=4)

    assert values_of(valid, "stage_layers") == {(7, *[8] * 14, 7)}


def test_a_pinned_accumulation_sets_the_micro_batch():
    valid, _ = listed(GPT, accumulation=1)

    assert all(layout.micro_batch * layout.dp == 128 for layout in valid)
    assert "patrickstar" in values_of(valid, "framework")


def test_pins_come_as_text_or_values_and_may_leave_the_space():
    valid, _ = listed(GPT, tp="1,2", threads=3, stage_layers="30,34", pp=[2])

    assert values_of(valid, "tp") == {1, 2}
    assert values_of(valid, "threads") == {3}
    assert values_of(valid, "stage_layers") == {(30, 34)}


@pytest.mark.parametrize(
    ("pins", "reason"),
    [
        ({"tp": 3}, "tp 3 does not divide 8 GPUs"),
        ({"dp": 4, "tp": 4}, "dp x tp x pp x cp must be 8 GPUs"),
        ({"framework": "deepspeed", "pp": 2, "tp": 1, "zero": 2}, "DeepSpeed has no ZeRO-2 in a"),
        ({"framework": "megatron", "zero": 3, "pp": 1}, "is ZeRO-1, not ZeRO-3"),
        ({"pp": 1, "virtual_stages": 2, "framework": "torch"}, "virtual stages need a pipeline"),
        ({"zero": 0, "offload": "optimizer"}, "offload needs a ZeRO stage"),
        ({"micro_batch": 4, "accumulation": 2, "tp": 1, "pp": 1}, "must be the global batch, 128"),
    ],
)
def test_pins_that_leave_nothing_say_why(pins, reason):
    valid, reasons = listed(GPT, **pins)

    assert not valid
    assert reason in reasons.most_common(1)[0][0]


def test_a_transformers_model_is_planned_unported_on_deepspeed_and_torch():
    valid, _ = listed(LLAMA | {"model": LLAMA_CONFIG}, framework="deepspeed,torch")

    assert {(each.pp, each.cp, each.sequence_parallel) for each in valid} == {
        (1, cp, False) for cp in (1, 2, 4)
    }
    assert {each.framework for each in valid if each.tp > 1} == {"deepspeed"}
    assert values_of(valid, "recompute") == {"none", "full"}


def test_what_transformers_or_autotp_lacks_for_an_architecture_is_not_planned(shared):
    phi, bloom = (str(shared / "hf-configs" / name) for name in ("phi-4.json", "bloom-3b.json"))

    valid, reasons = listed({"model": phi, "gpus": 2}, framework="deepspeed")

    assert values_of(valid, "tp") == {1}
    assert reasons["DeepSpeed's AutoTP cannot split transformers' phi3"]
    assert plan(model=bloom, gpus=1)[0].attention == "eager"


def test_cpu_ranks_get_only_what_runs_there_unless_told():
    job = {"model": "stories15M", "gpus": 2, "device": "cpu"}

    assert values_of(listed(job)[0], "framework") == {"deepspeed", "torch"}
    assert values_of(listed(job, framework="megatron")[0], "framework") == {"megatron"}


def test_legacy_code_is_marked():
    _, layout = plan(**GPT, framework="colossalai", tp=4, micro_batch=2)

    assert unmaintained(layout) is None
    assert "legacy" in unmaintained(replace(layout, tp_mode="2d"))
    assert "2022" in unmaintained(replace(layout, framework="patrickstar"))


def test_a_layout_that_splits_a_head_is_rejected_with_its_reason():
    job, layout = plan(model="gpt2", gpus=8, tp=8, framework="megatron")

    assert refusal(job, layout) == "12 heads do not split across 8 tensor ranks"


def test_a_users_space_replaces_the_lines_that_it_has(tmp_path):
    path = tmp_path / "space.yaml"
    path.write_text("framework: Megatron\ntp: [2, 4]\nmicro_batch: 1, 2\npp: [1]\n")

    valid, _ = layouts(resolve_job(GPT, detect=False), load_space(path))

    assert {(e.framework, e.tp, e.micro_batch) for e in valid} == {
        ("megatron", tp, size) for tp in (2, 4) for size in (1, 2)
    }
    assert values_of(valid, "zero") == {0, 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("micro_bach: [1]", "Did you mean micro_batch"),
        ("tp: []", "tp has no values"),
        ("tp:", "tp has no values"),
        ("tp: [0]", "tp must be at least 1"),
        ("tp: {a: 1}", "tp must be a whole number"),
        ("offload: [optimiser]", "Did you mean optimizer"),
        ("- tp", "must map settings to their values"),
        ("tp: [1", "not valid YAML"),
    ],
)
def test_a_broken_space_is_named_with_its_fault(tmp_path, text, message):
    path = tmp_path / "space.yaml"
    path.write_text(text)

    with pytest.raises(InvalidInput, match=rf"space\.yaml.*{message}"):
        load_space(path)
