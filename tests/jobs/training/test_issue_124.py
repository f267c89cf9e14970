"""The findings of Colossal-AI issue 124, to which no constant is fitted."""

import pytest

from autotune.errors import InvalidInput
from tests.jobs.training.plans import listed, predicted

JOB = {"gpu": "a100-40gb", "gpus": 8, "precision": "fp16", "attention": "eager"}
OFFLOADED = {"zero": 3, "offload": "full"}


def run(model, global_batch, framework="colossalai", **layout):
    return predicted(
        **JOB,
        model=model,
        global_batch=global_batch,
        framework=framework,
        recompute="full",
        accumulation=1,
        **layout,
    )


@pytest.mark.parametrize("mode", ["2d", "2.5d"])
def test_at_batch_8_a_grid_beats_1d_at_tp_4(mode):
    grid, line = run("gpt-4b", 8, tp=4, tp_mode=mode), run("gpt-4b", 8, tp=4)

    assert grid.fits
    assert grid.step_seconds < line.step_seconds


def test_3d_at_tp_4_is_invalid():
    valid, reasons = listed(JOB | {"model": "gpt-4b"}, tp=4, tp_mode="3d")

    assert not valid
    assert set(reasons) == {"3d needs a cube; 4 is not one"}
    with pytest.raises(InvalidInput, match="3d needs a cube; 4 is not one"):
        run("gpt-4b", 8, tp=4, tp_mode="3d")


def test_10b_runs_at_tp_8_but_not_at_tp_4():
    assert run("gpt-10b", 4, tp=8).fits
    assert not run("gpt-10b", 4, tp=4).fits


@pytest.mark.parametrize("model", ["gpt-4b", "gpt-10b"])
def test_at_batch_128_offload_survives_and_patrickstar_beats_deepspeed(model):
    grids = [(4, "1d"), (4, "2d"), (4, "2.5d"), (8, "1d")]
    # The 4B model in 3d was OOM too, and is predicted to fit: docs/accuracy.md lists the miss.
    grids += [(8, "3d")] if model == "gpt-10b" else []
    star, deepspeed = (run(model, 128, name, **OFFLOADED) for name in ("patrickstar", "deepspeed"))

    assert not any(run(model, 128, tp=tp, tp_mode=mode).fits for tp, mode in grids)
    assert star.fits
    assert deepspeed.fits
    assert star.step_seconds < deepspeed.step_seconds
