"""What people reported in public threads. Each test names its thread."""

import pytest

from autotune.jobs.training.layout import needs_more_memory
from tests.jobs.training.plans import listed, plan, predicted

LLAMA_33B = {"family": "llama", "layers": 60, "hidden": 6656, "heads": 52, "ffn_hidden": 17920}
GIB_PER_GB = 1e9 / 2**30


@pytest.mark.parametrize("zero", [0, 1])
def test_megatron_606_a_7b_model_is_oom_on_40_gb_at_any_sequence_length(zero):
    prediction = predicted(
        model="llama-2-7b", framework="megatron", gpu="a100-40gb", gpus=8, seq_len=64, zero=zero
    )

    assert not prediction.fits
    assert "GiB of a GPU's 40" in prediction.reason


def test_megatron_654_keeps_18_bytes_a_parameter():
    job, _ = plan(model="llama-2-7b", gpus=1)
    memory = predicted(model="llama-2-7b", framework="megatron", gpus=1).memory

    states = memory["weights"] + memory["gradients"] + memory["optimizer"]

    assert states * 2**30 / job.architecture.parameters == pytest.approx(18, rel=0.001)


@pytest.mark.parametrize(("offload", "fits"), [("none", False), ("optimizer", True)])
def test_openrlhf_698_an_8b_model_on_one_gpu_needs_offload(offload, fits):
    job = {"model": "llama-3-8b", "gpu": "a100-80gb", "gpus": 1, "seq_len": 128}

    prediction = predicted(**job, framework="deepspeed", zero=2, recompute="full", offload=offload)

    assert prediction.fits == fits


def test_torchtitan_929_reserves_about_48_gib():
    job = {"model": "llama-3-8b", "gpu": "h100-80gb", "gpus": 8, "seq_len": 8192, "global_batch": 8}

    # The report is older than torchtitan's chunked loss.
    prediction = predicted(
        **job, framework="torch", zero=3, recompute="selective", fused_loss="none"
    )

    assert prediction.peak_memory_gib == pytest.approx(47.7, rel=0.1)


@pytest.mark.parametrize(("ram_gb", "fits"), [(600, False), (750, True)])
def test_deepspeed_3448_full_offload_of_33b_is_limited_by_host_ram(ram_gb, fits):
    prediction = predicted(
        **LLAMA_33B,
        vocab=32000,
        seq_len=2048,
        gpu="a100-40gb",
        gpus=8,
        node_memory_gib=ram_gb * GIB_PER_GB,
        framework="deepspeed",
        zero=3,
        offload="full",
        recompute="full",
    )

    assert prediction.fits == fits
    assert fits or "RAM" in prediction.reason


def test_deepspeed_7474_offload_is_faster_with_its_share_of_the_cores():
    job = {"model": "llama-3.2-3b", "gpu": "a100-40gb", "gpus": 2, "node_cores": 128}
    job |= {"seq_len": 1024, "global_batch": 2, "framework": "deepspeed", "zero": 2}

    one, bound, crowded = (predicted(**job, offload="optimizer", threads=n) for n in (1, 64, 128))

    assert bound.step_seconds == pytest.approx(2.38, rel=0.35)
    assert one.step_seconds > 3 * bound.step_seconds
    assert crowded.step_seconds > bound.step_seconds


def test_deepspeed_6834_the_cpu_optimizer_is_many_times_slower():
    job = {"model": "llama-3-70b", "gpus": 32, "framework": "deepspeed", "zero": 3}

    on_gpu, on_cpu = predicted(**job).time, predicted(**job, offload="optimizer").time

    assert on_cpu["CPU optimizer"] > 20 * on_gpu["optimizer"]


def test_deepspeed_4527_offload_still_leaves_activations_buckets_and_context():
    job = {"model": "llama-2-7b", "gpus": 8, "seq_len": 2048, "micro_batch": 4}

    prediction = predicted(**job, framework="deepspeed", zero=3, offload="full", recompute="full")

    assert prediction.memory["weights"] == 0
    assert prediction.peak_memory_gib > 8


def test_deepspeed_4305_an_oom_at_one_zero_stage_says_nothing_of_another():
    two, three = (plan(model="gpt-4b", gpus=8, zero=zero)[1].settings() for zero in (2, 3))

    assert not needs_more_memory(two, three)
    assert not needs_more_memory(three, two)


def test_megatron_525_eager_attention_keeps_its_scores():
    job = {"model": "gpt-4b", "gpus": 8, "framework": "megatron", "zero": 1}

    flash, eager = (predicted(**job, attention=kind).memory for kind in ("flash", "eager"))

    # 5 bytes for each of 16 heads x 1024 x 1024 scores in 64 layers (arXiv 2205.05198).
    assert eager["activations"] - flash["activations"] == pytest.approx(5.0, rel=0.02)


def test_megatron_92_a_huge_vocabulary_is_oom():
    job = {"model": "gpt2", "gpu": "v100-32gb", "gpus": 1, "micro_batch": 8}

    assert predicted(**job, framework="megatron").fits
    assert not predicted(**job, framework="megatron", vocab=1_000_000).fits


def test_torchtitan_4016_tp_must_divide_the_kv_heads():
    valid, reasons = listed({"model": "llama-3-8b", "gpus": 16}, framework="torch", tp=16)

    assert not valid
    assert set(reasons) == {"8 KV heads do not split across 16 tensor ranks"}


def test_vtrain_a_larger_micro_batch_is_not_always_faster():
    job = {"family": "gpt", "layers": 48, "hidden": 8192, "heads": 64, "seq_len": 2048}
    job |= {"gpus": 512, "global_batch": 1536, "tp": 4, "pp": 4, "recompute": "full"}

    two, six = (predicted(**job, framework="megatron-deepspeed", micro_batch=n) for n in (2, 6))

    assert six.step_seconds > 1.05 * two.step_seconds
