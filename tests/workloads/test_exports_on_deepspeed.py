import pytest

from tests.frameworks.configs import config_of
from tests.workloads.comparing import layout_id
from tests.workloads.shapes import LLAMA


@pytest.mark.parametrize(
    "layout",
    [
        {"zero": 0, "precision": "fp32"},
        {"zero": 1, "pp": 4, "recompute": "full"},
        {"zero": 2, "offload": "optimizer", "gpus": 16},
        {"zero": 2, "tp": 2},
        {"zero": 3, "offload": "full"},
    ],
    ids=layout_id,
)
def test_deepspeed_initialises_with_the_exported_layout(probe, layout):
    job = {"model": "stories15M", "gpus": 8, "global_batch": 128, "micro_batch": 2}
    config = config_of(**job | layout, framework="deepspeed")

    engine = probe("deepspeed_engine", config)

    assert engine == {key: config[key] for key in engine}


def test_trainer_learns_on_deepspeed_with_the_exported_arguments(probe):
    job = {"gpus": 1, "seq_len": 8, "global_batch": 4, "micro_batch": 2, "precision": "fp32"}
    config = config_of(**LLAMA, **job, framework="deepspeed", zero=2, recompute="full")

    result = probe("trainer_on_deepspeed", config)

    assert (result["zero"], result["global_batch"]) == (2, 4)
    assert result["losses"][0] > result["losses"][1] > result["losses"][2]


def test_lock_of_a_killed_build_does_not_hang_the_next_trial(probe):
    config = config_of(**LLAMA, gpus=1, framework="deepspeed", zero=2, offload="optimizer")

    assert probe("after_a_killed_build", config) == {"locks_found": [False, False]}
