import pytest

from tests.workloads.comparing import assert_same_training, layout_id
from tests.workloads.shapes import GPT, LLAMA, MIXTRAL, SHAPES, cpu_config

SP = {"sequence_parallel": True}
LAYOUTS = [
    ("gpt", {"dp": 2}),
    ("gpt", {"micro_batch": 8, "attention": "eager", "recompute": "full"}),
    ("qwen", {"attention": "eager", "recompute": "selective"}),
    ("gpt", {"dp": 2, "zero": 2}),
    ("llama", {"dp": 2, "zero": 3, "recompute": "full"}),
    ("gpt", {"dp": 2, "zero": 3, "offload": "full"}),
    ("llama", {"zero": 3, "offload": "full"}),
    ("gpt", {"tp": 2}),
    ("gpt", {"tp": 2, **SP}),
    ("qwen", {"tp": 4}),
    ("qwen", {"tp": 2, "dp": 2, "zero": 3, "recompute": "selective", **SP}),
    ("gpt", {"tp": 4, "tp_mode": "2d", "recompute": "full"}),
    ("qwen", {"tp": 4, "tp_mode": "2d", "dp": 2, "zero": 3, "micro_batch": 4}),
    ("gpt", {"tp": 8, "tp_mode": "2.5d", "tp_depth": 2, "micro_batch": 8}),
    ("gpt", {"tp": 8, "tp_mode": "3d", "micro_batch": 8}),
    ("qwen", {"tp": 8, "tp_mode": "3d", "micro_batch": 8}),
    ("gpt", {"tp": 4, "tp_mode": "2d", "pp": 2, "micro_batch": 4}),
    ("gpt", {"pp": 2}),
    ("deep-llama", {"pp": 2, "stage_layers": [3, 1], "dp": 2}),
    ("deep-gpt", {"pp": 3, "micro_batch": 4}),
    ("deep-gpt", {"pp": 2, "virtual_stages": 2, "recompute": "full"}),
    ("gpt", {"pp": 2, "dp": 2, "zero": 3, "offload": "full"}),
    ("deep-gpt", {"pp": 2, "virtual_stages": 2, "tp": 2, "dp": 2, "zero": 2, **SP}),
    ("llama", {"cp": 2, "zero": 3, "recompute": "selective"}),
    ("qwen", {"cp": 4, "zero": 2}),
    ("gpt", {"cp": 2, "tp": 2, "pp": 2, **SP}),
    ("mixtral", {"dp": 2, "ep": 2}),
    ("mixtral", {"dp": 4, "ep": 2, "zero": 3, "recompute": "full"}),
    ("mixtral", {"tp": 2, "recompute": "selective"}),
    ("gpt-moe", {"dp": 2, "ep": 2, "tp": 2, "pp": 2, **SP}),
    ("mixtral", {"tp": 2, "ep": 2, "expert_tp": 1, **SP}),
    ("mixtral", {"tp": 2, "dp": 2, "ep": 2, "expert_tp": 1, "zero": 3, **SP}),
    ("llama", {"dp": 4, "zero": 3, "dp_shard": 2, "recompute": "full", "recompute_layers": 1}),
    ("gpt", {"tp": 2, "fused_loss": "cross_entropy"}),
    ("gpt", {"dp": 2, "zero": 3, "fused_loss": "linear_cross_entropy"}),
    ("llama", {"tp": 2, "pp": 2, "fused_loss": "linear_cross_entropy", **SP}),
    ("llama", {"framework": "megatron", "dp": 2, "zero": 1, "recompute": "selective"}),
    ("gpt", {"framework": "patrickstar", "dp": 2, "zero": 3, "offload": "full", "micro_batch": 4}),
]


@pytest.mark.parametrize(("name", "layout"), LAYOUTS, ids=layout_id)
def test_layout_gives_the_losses_of_a_single_process(train, name, layout):
    shape = SHAPES[name]

    assert_same_training(train(cpu_config(shape, **layout)), train(cpu_config(shape)))


def test_interleaved_pipeline_splits_layers_unevenly(train):
    shape = LLAMA | {"layers": 5}

    events = train(cpu_config(shape, pp=2, virtual_stages=2, stage_layers=[3, 2]))

    assert_same_training(events, train(cpu_config(shape)))


@pytest.mark.parametrize(
    ("shape", "precision", "layout"),
    [
        (GPT, "bf16", {"dp": 2}),
        (MIXTRAL, "bf16", {"dp": 2, "ep": 2, "zero": 3}),
        (LLAMA, "bf16", {"tp": 2, "pp": 2, **SP}),
        (LLAMA, "fp16", {"pp": 2, "zero": 2}),
    ],
    ids=["ddp", "experts", "pipeline", "fp16"],
)
def test_mixed_precision_follows_fp32_closely(train, shape, precision, layout):
    events = train(cpu_config(shape, **layout) | {"precision": precision})

    assert_same_training(events, train(cpu_config(shape)), tolerance=1e-3)


@pytest.mark.parametrize(
    "settings",
    [{"optimizer": "muon"}, {"optimizer": "adamw-bf16", "precision": "bf16"}],
    ids=layout_id,
)
def test_another_optimizer_starts_from_the_same_loss_and_lowers_it_its_own_way(train, settings):
    usual = train(cpu_config(LLAMA, precision=settings.get("precision", "fp32")))

    first, _, third, _ = train(cpu_config(LLAMA, **settings))

    assert first["loss"] == pytest.approx(usual[0]["loss"], rel=1e-3)
    assert usual[2]["loss"] != third["loss"] < first["loss"]


def test_steps_that_overflow_are_marked_and_made_up_for(train, probe):
    config = cpu_config(GPT) | {"precision": "fp16"}

    events = probe("with_too_large_a_loss_scale", config)["events"]

    assert events[0]["skipped"]
    kept = [event for event in events if not event.get("skipped")]
    assert [event.get("warmup") for event in kept] == [True, False, False, None]
    assert_same_training(kept, train(cpu_config(GPT)), tolerance=1e-3)


def test_events_mark_the_warm_up_and_end_with_the_memory(train):
    *steps, last = train(cpu_config(GPT, dp=2), warmup=2, steps=3)

    assert [step["step"] for step in steps] == [0, 1, 2, 3, 4]
    assert [step["warmup"] for step in steps] == [True, True, False, False, False]
    assert all(step["seconds"] > 0 and not step["skipped"] for step in steps)
    assert last["world_size"] == 2
    assert last["peak_memory_gib"] > 0
    assert last["tensor_memory_gib"] is None
