import random

import pytest

from autotune.costs.model import KernelCosts, peak_flops, total
from autotune.specs.hardware.catalogue import catalogue, find_gpu
from autotune.specs.operations import FORMATS, Attention, Elementwise, Experts, Matmul

LARGE = Matmul(8192, 8192, 8192, "bf16")
LONG = Attention(8192, 4096, 32, 128, kv_heads=8)


def seconds(gpu, operation, engine=""):
    return total(KernelCosts(find_gpu(gpu).gpu, engine=engine), operation)


def share_of_peak(gpu, operation):
    return operation.flops / seconds(gpu, operation) / (find_gpu(gpu).gpu.tflops * 1e12)


@pytest.mark.parametrize("name", catalogue())
def test_no_price_beats_the_data_sheet_or_falls_as_the_work_grows(name):
    gpu, rng = catalogue()[name].gpu, random.Random(0)
    boost = max(1, gpu.best_matmul_share or 1)  # a GeForce runs above its rated clock
    for engine in ("", "vllm", "sglang", "trtllm"):
        costs = KernelCosts(gpu, engine=engine)
        for precision in FORMATS:
            m, n, k = (2 ** rng.randrange(1, 16) for _ in "mnk")
            experts = Experts(m, n, k, 64, 4, precision, kernel="fused")
            for work in (Matmul(m, n, k, precision), experts):
                time, more = (total(costs, e) for e in (work, type(work)(2 * m, *work[1:])))
                weights = n * k * FORMATS[precision].weight_bytes
                assert work.flops / (boost * peak_flops(gpu, precision)) < time <= more
                assert weights / (gpu.memory_gb_per_second * 1e9) < time


def test_the_two_ways_to_tell_the_time_apart_have_one_sum():
    costs = KernelCosts(find_gpu("h100").gpu)
    work = [LARGE._replace(m=8), LONG, LONG._replace(phase="decode"), Elementwise(1e8)]

    by_kind, by_limit = costs.seconds(work), costs.seconds_by_limit(work)

    assert sum(by_kind.values()) == pytest.approx(sum(by_limit.values()))
    assert min(*by_kind.values(), *by_limit.values()) > 0


@pytest.mark.parametrize("precision", ["fp8", "nvfp4", "mxfp4"])
def test_a_narrow_format_gains_only_where_the_gpu_multiplies_in_it(precision):
    narrow = LARGE._replace(precision=precision)

    assert seconds("b200", narrow) < 0.7 * seconds("b200", LARGE)
    assert seconds("a100", narrow) > seconds("a100", LARGE)
    assert seconds("a100", narrow._replace(m=1)) < 0.7 * seconds("a100", LARGE._replace(m=1))


def test_a_gpu_without_timed_kernels_follows_its_generation():
    assert seconds("h800", LARGE) == seconds("h100", LARGE)
    assert seconds("h800", LONG, "vllm") == seconds("h100", LONG, "vllm")
    assert share_of_peak("gb300", LARGE) == pytest.approx(share_of_peak("gb200", LARGE), rel=0.05)


@pytest.mark.parametrize(("free", "throttled"), [("rtx-4090", "l40s"), ("h20", "h100")])
def test_a_gpu_that_its_power_limit_does_not_hold_back_comes_near_its_peak(free, throttled):
    assert share_of_peak(free, LARGE) > 0.85 > 0.75 > share_of_peak(throttled, LARGE)


@pytest.mark.parametrize(
    ("gpu", "least", "most"), [("a100", 1, 1), ("h100", 1.5, 2), ("b200", 2.8, 3.7)]
)
def test_flash_attention_2_falls_behind_on_newer_tensor_cores(gpu, least, most):
    assert least <= seconds(gpu, LONG._replace(kernel="fa2")) / seconds(gpu, LONG) <= most


@pytest.mark.parametrize("gpu", ["a100", "h200", "b200", "mi300x"])
def test_attentions_backward_pass_takes_about_three_forward_ones(gpu):
    assert 2.3 < seconds(gpu, LONG.backward()[0]) / seconds(gpu, LONG) < 3.3


def test_a_latent_is_read_once_for_both_keys_and_values():
    plain = Attention(64, 32768, 16, 576, "decode", kv_heads=1, value_dim=512)

    assert seconds("h100", plain._replace(latent=True)) < 0.7 * seconds("h100", plain)


def test_few_tokens_read_only_the_experts_that_they_choose():
    one = Experts(1, 7168, 2048, 256, 8, "bf16", kernel="fused")

    assert one.active == pytest.approx(8)
    assert seconds("h200", one._replace(tokens=512)) > 20 * seconds("h200", one)


def test_experts_count_the_flops_of_their_matmuls_in_both_passes():
    experts = Experts(4096, 1024, 512, 64, 4, "bf16", ep=8)

    assert experts.flops == pytest.approx(2 * (4096 * 4 / 8) * 3 * 1024 * 512)
    assert experts.backward()[0].flops == pytest.approx(2 * experts.flops)
    assert experts._replace(frozen=True).backward()[0].flops == pytest.approx(experts.flops)
