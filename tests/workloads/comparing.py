import pytest


def layout_id(value):
    return "-".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else value


def assert_same_training(events, expected, tolerance=2e-6, norms=True):
    """Adam hardly notices a gradient that is wrong by a factor, so the norms are compared too."""
    steps, expected_steps = events[:-1], expected[:-1]
    losses = [step["loss"] for step in expected_steps]
    assert len(losses) == 3
    assert losses[0] - losses[1] > 1e-4 < losses[1] - losses[2]
    assert [step["loss"] for step in steps] == pytest.approx(losses, rel=tolerance)
    if norms:
        assert [step["grad_norm"] for step in steps] == pytest.approx(
            [step["grad_norm"] for step in expected_steps], rel=50 * tolerance
        )
