from itertools import pairwise

import pytest

from autotune.jobs.training.config import read_config
from tests.workloads.comparing import layout_id
from tests.workloads.shapes import GPT, LLAMA, MIXTRAL, cpu_config

LONG = {"seq_len": 128, "micro_batch": 8, "layers": 4}  # activations are most of its memory


@pytest.mark.parametrize(
    "shape",
    [GPT, LLAMA | {"qk_norm": True, "head_dim": 16}, MIXTRAL | {"sliding_window": 5}],
    ids=["gpt2", "qwen3", "mixtral"],
)
def test_model_gives_the_logits_of_transformers_own(probe, shape):
    config = cpu_config(shape)

    result = probe("against_transformers", config)

    assert result["error"] < 1e-4
    assert result["parameters"] == read_config(config)[0].architecture.parameters


@pytest.mark.parametrize(
    "layout",
    [
        {"dp": 16, "zero": 3},
        {"tp": 4, "pp": 4},
        {"dp": 16, "zero": 3, "framework": "deepspeed"},
        {"dp": 16, "zero": 3, "lora_rank": 2},
    ],
    ids=layout_id,
)
def test_no_rank_holds_the_whole_model_while_it_is_built(probe, layout):
    config = cpu_config(LLAMA | {"layers": 16, "hidden": 64}, global_batch=32, **layout)

    share = probe("peak_while_building", config)["share_of_model"]

    assert 1 / 20 < share < 0.45


@pytest.mark.parametrize(
    ("job", "layouts"),
    [
        (LONG, [{}, {"recompute": "selective"}, {"recompute": "full"}]),
        (LONG | {"framework": "megatron", "attention": "eager"}, [{}, {"recompute": "selective"}]),
        (LONG, [{"tp": 2}, {"tp": 2, "sequence_parallel": True}, {"tp": 8, "tp_mode": "3d"}]),
        (
            {"hidden": 128, "layers": 8, "dp": 4, "micro_batch": 1},
            [{"zero": 1}, {"zero": 2}, {"zero": 3}],
        ),
    ],
    ids=["recompute", "attention", "tensor", "zero"],
)
def test_settings_that_leave_the_losses_alone_do_save_memory(probe, job, layouts):
    configs = [cpu_config(LLAMA, **job, **layout) for layout in layouts]

    peaks = [probe("peak_while_training", config)["bytes"] for config in configs]

    assert all(smaller < 0.9 * larger for larger, smaller in pairwise(peaks))
