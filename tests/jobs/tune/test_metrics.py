import json
import math
import sys

import numpy as np
import pytest

import autotune


def printing(texts, metric, **options):
    command = [sys.executable, "-Sc", "import sys; print(sys.argv[1])", "{text}"]
    space = {"text": texts}
    return autotune.tune(command, space, metric=metric, direction="maximize", trials=2, **options)


@pytest.mark.parametrize(("early", "late"), [("stdout", "stderr"), ("stderr", "stdout")])
@pytest.mark.parametrize(
    ("metric", "line", "pause"),
    [({"regex": r"rate (\d+)"}, "rate %s", 0), ({"json": "rate"}, '{"rate": %s}', 0.3)],
)
def test_last_match_in_time_counts_whatever_its_stream(early, late, metric, line, pause):
    code = (
        f"import sys, time; print({line!r} % 5, file=sys.{early}); time.sleep({pause}); "
        f"print({line!r} % sys.argv[1], file=sys.{late})"
    )

    config = autotune.tune(
        [sys.executable, "-Sc", code, "{n}"],
        {"n": [70]},
        metric=metric | {"name": "rate"},
        direction="maximize",
        trials=1,
    )

    assert config["evidence"]["figures"]["rate"] == 70
    assert any("both stdout and stderr" in each for each in config["evidence"]["warnings"])


@pytest.mark.parametrize("regex", [r"rate (\S+)", r"rate (\d+)", r"([\d.]+) tok/s"])
def test_ambiguous_number_ends_the_search_with_its_cause(regex):
    with pytest.raises(autotune.InvalidInput, match=r"'1,234'.*decimal: point"):
        printing(["rate 950 tok/s", "rate 1,234 tok/s"], {"regex": regex})


@pytest.mark.parametrize(
    ("text", "regex", "decimal", "value"),
    [
        ("rate 1,234", r"rate (\S+)", "point", 1234),
        ("rate 1,234", r"rate (\S+)", "comma", 1.234),
        ("rate 1.234,5", r"rate (\d+)", "comma", 1234.5),
        ("rate 1,234.5, done", r"rate (\S+)", None, 1234.5),
        ("rate 1'234", r"rate (\d+)", None, 1234),
        ("rate 1.2e+03", r"rate ([\d.]+)", None, 1200),
        ("at -12.5 tok/s", r"(\d+) tok/s", None, -12.5),
        ("run-12 tok/s", r"(\d+) tok/s", None, 12),
        ("row 64,128,950", r",(\d+),", None, 128),
    ],
)
def test_number_is_read_whole(text, regex, decimal, value):
    config = printing([text], {"regex": regex, "decimal": decimal})

    assert config["evidence"]["figures"]["metric"] == value


def test_threads_takes_the_decimal_mark_too():
    command = [sys.executable, "-Sc", "print('rate 1,234')", "{threads}"]
    options = {"metric": r"rate (\S+)", "direction": "maximize", "threads": 1, "trials": 2}

    config = autotune.threads(command=command, decimal="point", **options)

    assert config["evidence"]["figures"]["metric"] == 1234


@pytest.mark.parametrize(
    ("other", "warning"),
    [("rate 1.2k", "k or nothing"), ("rate nan", "not a number"), ("done", "failed")],
)
def test_winner_over_a_doubtful_reading_comes_with_a_warning(other, warning):
    config = printing(["rate 950", other], {"regex": r"rate ([\d.]+|nan)"})

    assert any(warning in each for each in config["evidence"]["warnings"])


@pytest.mark.parametrize("count", [3, 300])
@pytest.mark.parametrize(("direction", "best"), [("minimize", min), ("maximize", max)])
@pytest.mark.parametrize(
    "values",
    [(1e308, 1.7e308, 2), (1.7e308, -1.7e308, 0), (5e-324, 1e308, 1), (math.inf, math.nan, -1)],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_extreme_metric_is_ranked_and_one_that_is_not_finite_fails(values, direction, best, count):
    config = autotune.tune(
        lambda s: values[s["x"] % 3],
        {"x": range(count)},
        direction=direction,
        default={"x": 1},
        trials=24,
    )

    assert values[config["x"] % 3] == best(filter(math.isfinite, values))
    json.dumps(config, allow_nan=False)


@pytest.mark.parametrize(
    "wrong",
    [
        {"measure": 5},
        {"measure": ["echo", object(), "{x}"]},
        {"space": [1, 2]},
        {"space": {"x": [10**400]}},
        {"space": {"x": {"values": [1], "env": 5}}},
        {"narrow": ["x"]},
        {"constraints": 5},
        {"constraints": lambda: True},
        {"guard": 5},
        {"direction": np.array([1, 2])},
    ],
)
def test_wrong_type_to_tune_is_invalid_input(wrong):
    with pytest.raises(autotune.InvalidInput):
        autotune.tune(**{"measure": lambda s: 1, "space": {"x": [1, 2]}} | wrong)


@pytest.mark.parametrize(
    "wrong",
    [
        {"command": 5},
        {"command": [None]},
        {"model": 5},
        {"engine": "llama2c", "binary": 5},
        {"command": ["true"], "metric": len, "direction": "maximize"},
        {"command": ["true"], "threads": {1: 2}},
    ],
)
def test_wrong_type_to_threads_is_invalid_input(wrong):
    with pytest.raises(autotune.InvalidInput):
        autotune.threads(**wrong)
