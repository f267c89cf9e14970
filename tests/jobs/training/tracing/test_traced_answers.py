"""`estimate` and `search` with `trace`, for GPUs that are not here."""

import json
from dataclasses import replace

import pytest

import autotune
from autotune.jobs.training import traced
from autotune.jobs.training.tracing.record import NoTrace
from autotune.specs.inputs.files import cache_folder

GIB = 2**30
WIDE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
JOB = {"gpu": "a100-40gb", "gpus": 8, "seq_len": 2048, "global_batch": 16}


@pytest.fixture
def wide(llama):
    return llama(**WIDE, num_key_value_heads=8, num_hidden_layers=2, vocab_size=32000)


def test_traced_estimate_counts_the_states_and_is_still_a_prediction(wide):
    found = autotune.estimate(wide, **JOB, framework="torch", zero=3, trace=True)

    kinds, shard_gib = found["trace"]["by_kind"], found["parameters"] / 8 / GIB
    assert (found["traced"], found["basis"]) == (True, "predicted")
    assert kinds["weights"] == pytest.approx(4 * shard_gib, rel=0.01)
    assert kinds["optimizer"] == pytest.approx(8 * shard_gib, rel=0.01)
    assert sum(kinds.values()) == pytest.approx(found["tensor_memory_gib"])
    assert sum(found["memory"].values()) == pytest.approx(found["peak_memory_gib"])
    assert sum(found["time"].values()) == pytest.approx(found["step_seconds"])
    assert max(point[1] for point in found["trace"]["curve"]) == pytest.approx(
        found["tensor_memory_gib"], rel=0.001
    )
    assert found["trace"]["stand_ins"] == ["flash attention"]
    assert json.loads(json.dumps(found)) == found


@pytest.mark.parametrize(("framework", "least_bytes"), [("torch", 16), ("deepspeed", 18)])
def test_offloaded_states_are_the_hosts_and_not_the_gpus(wide, framework, least_bytes):
    found = autotune.estimate(wide, **JOB, framework=framework, zero=3, offload="full", trace=True)

    kinds = found["trace"]["by_kind"]
    assert kinds["optimizer"] == 0
    assert kinds["weights"] < 0.001
    assert found["host_memory_gib"] > least_bytes * found["parameters"] / GIB
    assert found["time"]["PCIe"] > 0


@pytest.mark.parametrize("framework", ["torch", "deepspeed"])
def test_context_parallelism_is_traced_with_a_share_of_the_activations(wide, framework):
    shape = {"layers": 2, "hidden": 1024, "heads": 8, "vocab": 32000}
    job = JOB | ({"model": wide} if framework == "deepspeed" else shape) | {"seq_len": 16384}

    whole, split = (
        autotune.estimate(**job, framework=framework, zero=2, cp=cp, trace=True) for cp in (1, 4)
    )

    assert split["traced"], split["warnings"]
    held = [each["trace"]["by_kind"]["activations"] for each in (whole, split)]
    assert held[1] < held[0] / 2


def test_four_bit_weights_are_traced_at_half_a_byte(wide):
    found = autotune.estimate(
        wide, **JOB, framework="torch", lora_rank=8, weight_bits=4, trace=True
    )

    tables = 2 * 32000 * 4096  # which peft prepares for training in fp32
    expected = 4 * tables + 0.5 * (found["parameters"] - tables) + 4 * found["trained_parameters"]
    assert found["trace"]["by_kind"]["weights"] == pytest.approx(expected / GIB, rel=0.02)


@pytest.mark.parametrize("implementation", ["transformers", "native"])
def test_fused_loss_is_traced_without_the_logits(implementation):
    shape = {"family": "llama", "layers": 1, "hidden": 1024, "heads": 8, "vocab": 65536}
    job = JOB | shape | {"framework": "torch", "implementation": implementation, "micro_batch": 2}

    plain, fused = (
        autotune.estimate(**job, fused_loss=loss, trace=True)
        for loss in ("none", "linear_cross_entropy")
    )

    fp32_logits_gib = 4 * 2 * 2048 * 65536 / GIB
    assert (plain["traced"], fused["traced"]) == (True, True)
    assert plain["tensor_memory_gib"] - fused["tensor_memory_gib"] > 2 * fp32_logits_gib


def test_trace_is_made_once_and_again_when_its_file_is_damaged(llama, tracer, monkeypatch):
    def estimate():
        return autotune.estimate(llama(), **JOB, framework="torch", trace=True)

    first = estimate()
    with monkeypatch.context() as patched:
        patched.setattr(tracer, "_ask", lambda request: pytest.fail("it traced again"))
        assert estimate() == first
    (file,) = cache_folder("traces").iterdir()
    file.write_bytes(file.read_bytes()[:20] + b"\xff" * 80 + file.read_bytes()[100:])

    assert estimate() == first


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        ({"framework": "megatron"}, "runs only on GPUs"),
        ({"framework": "torch", "pp": 2}, "pipeline"),
    ],
)
def test_what_cannot_be_traced_falls_back_to_the_formulas_and_is_named(layout, reason):
    plain = autotune.estimate("llama-2-7b", **JOB, **layout)

    found = autotune.estimate("llama-2-7b", **JOB, **layout, trace=True)

    assert not found["traced"]
    assert found["peak_memory_gib"] == plain["peak_memory_gib"]
    assert reason in found["warnings"][-1]


def test_search_drops_a_finalist_that_only_the_formulas_let_fit(wide):
    """FSDP's streams each cache blocks of their own, which the formulas only estimate."""
    pins = {"framework": "torch", "zero": 3, "offload": "none", "recompute": "none"}
    job = JOB | pins | {"layouts": [{"micro_batch": 1}, {"micro_batch": 2}]}
    large = autotune.estimate(wide, **JOB, **pins, micro_batch=2, trace=True)
    limit = large["tensor_memory_gib"] + large["memory"]["context"] + 0.01

    config = autotune.search(wide, **job, memory_limit=limit, trace=True)

    assert config["micro_batch"] == 1
    assert config["evidence"]["figures"]["traced"]
    (dropped,) = config["evidence"]["tracing"]["dropped"]
    assert dropped["settings"]["micro_batch"] == 2
    assert dropped["reason"].startswith("needs")


def made_up(monkeypatch, trace):
    monkeypatch.setattr(traced, "traced_by", lambda tracer, constants, option: trace(option))


def test_no_trial_runs_a_layout_that_does_not_start(wide, monkeypatch):
    made_up(monkeypatch, lambda o: NoTrace("AssertionError: no", fails=o.layout.zero == 2))
    layouts, tried = [{"framework": "deepspeed", "zero": zero} for zero in (1, 2, 3)], set()

    config = autotune.search(
        wide, **JOB, layouts=layouts, trace=True, measure=lambda c: tried.add(c["zero"]) or 1.0
    )

    assert tried
    assert 2 not in tried
    (dropped,) = config["evidence"]["tracing"]["dropped"]
    assert dropped["reason"] == "does not start: AssertionError: no"


def test_traces_of_one_framework_correct_its_untraced_layouts_too(wide, monkeypatch):
    job = JOB | {"framework": ["torch", "deepspeed"]}
    favourite = autotune.search(wide, **job)["framework"]

    def twice_as_slow(option):
        seconds = option.prediction.step_seconds * (1 + (option.layout.framework == favourite))
        return replace(option, prediction=replace(option.prediction, step_seconds=seconds))

    made_up(monkeypatch, twice_as_slow)
    config = autotune.search(wide, **job, trace=True)

    assert config["framework"] != favourite
    assert config["evidence"]["tracing"]["traced"] <= traced.MOST_TRACES


def test_a_users_own_function_is_not_held_to_a_trace_of_our_code(wide, monkeypatch):
    made_up(monkeypatch, lambda option: pytest.fail("it traced"))

    config = autotune.search(wide, **JOB, trials=1, measure=lambda config: 1.0)

    assert "tracing" not in config["evidence"]


def test_terminal_and_report_show_what_is_alive_at_the_peak(cli, wide, tmp_path):
    flags = ["--gpus", 8, "--gpu", "a100-40gb", "--framework", "torch", "--zero", 0]
    flags += ["--micro-batch", 1, "--recompute", "none", "--study", "traced"]

    printed = " ".join(cli("search", "--model", wide, *flags, "--trace").output.split())
    cli("report", "traced")

    assert "predicted from a trace and not measured" in printed
    assert "model.layers.*.mlp.up_proj" in printed
    assert "Memory over a step, traced" in (tmp_path / "traced.html").read_text()
