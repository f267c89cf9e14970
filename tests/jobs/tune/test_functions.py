import json
import threading
import time

import numpy as np
import pytest

import autotune

SPEEDS = {1: 40.0, 2: 70.0, 4: 100.0, 8: 88.0}
SPACE = {"threads": list(SPEEDS)}


def speed(settings):
    return SPEEDS[settings["threads"]]


def test_config_is_the_best_settings_with_their_evidence():
    config = autotune.tune(speed, space={"threads": np.array(list(SPEEDS))}, direction="maximize")

    evidence = config.pop("evidence")
    assert config == {"threads": 4}
    assert (evidence["basis"], evidence["ties"], evidence["figures"]["value"]) == (
        "measured",
        [],
        100,
    )
    assert [point["median"] for point in evidence["curve"]] == list(SPEEDS.values())
    assert evidence["alternatives"][0]["why"] == "worse by 12%"
    json.dumps(evidence, allow_nan=False)


def test_trials_caps_the_calls_and_a_larger_cap_resumes():
    calls = []

    def counted(settings):
        calls.append(settings)
        return speed(settings)

    autotune.tune(counted, space=SPACE, direction="maximize", trials=3, study="s")
    assert len(calls) == 3
    config = autotune.tune(counted, space=SPACE, direction="maximize", trials=8, study="s")

    assert (len(calls), config["threads"]) == (8, 4)


def test_errors_mark_their_settings_and_the_search_goes_on():
    def fragile(settings):
        if settings["threads"] > 2:
            raise MemoryError if settings["threads"] == 8 else ValueError("unsupported")
        return speed(settings)

    evidence = autotune.tune(fragile, space=SPACE, direction="maximize")["evidence"]

    assert [point["verdict"] for point in evidence["curve"]] == ["slower", "best", "failed", "oom"]
    assert "threads=4, failed: ValueError: unsupported" in evidence["warnings"]


def test_function_that_never_works_gives_no_answer():
    with pytest.raises(autotune.NothingFits, match="returned None"):
        autotune.tune(lambda settings: None, space=SPACE)


def test_constraints_are_text_or_functions():
    config = autotune.tune(
        lambda s: s["threads"] * 10 + s["workers"],
        space={"threads": {"from": 1, "to": 8, "times": 2}, "workers": range(1, 4)},
        constraints=["threads * workers <= 8", lambda s: s["workers"] > 1],
        direction="maximize",
    )

    assert (config["threads"], config["workers"]) == (4, 2)


def test_guard_rejects_a_faster_setting_that_loses_quality():
    results = {64: (4.6, 27.4), 128: (7.1, 27.1), 256: (9.0, 21.0)}

    config = autotune.tune(
        lambda s: dict(zip(("speed", "bleu"), results[s["batch"]], strict=True)),
        space={"batch": list(results)},
        metric="speed",
        direction="maximize",
        guard={"name": "bleu", "tolerance": 0.5},
    )

    assert (config["batch"], config["evidence"]["figures"]["bleu"]) == (128, 27.1)
    assert config["evidence"]["curve"][2]["reason"] == "bleu is 21, more than 0.5 from 27.4"


def test_wall_time_leaves_out_the_setup_and_named_values_reach_the_function(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def spend(seconds):
        clock[0] += seconds

    config = autotune.tune(
        lambda s: spend(s["way"][0]),
        space={"way": {"values": {"slow": (3, 0), "quick": (2, 50)}}},
        setup=lambda s: spend(s["way"][1]),
        metric="wall",
    )

    assert (config["way"], config["evidence"]["figures"]["seconds"]) == ("quick", 2)


def test_jobs_calls_the_function_side_by_side():
    together = threading.Barrier(4, timeout=30)

    def meet(settings):
        together.wait()
        return speed(settings)

    config = autotune.tune(meet, space=SPACE, direction="maximize", jobs=4, trials=8)

    assert config["evidence"]["trials"] == {"ok": 8}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"space": {}}, "Give the knobs"),
        ({"space": {"threads": []}}, "needs from 1"),
        ({"space": {"threads": range(10**12)}}, "needs from 1 to 4,096"),
        ({"space": {"shape": [(1, 2)]}}, "Name each"),
        ({"space": SPACE, "direction": "maximum"}, "Did you mean maximi"),
        ({"space": SPACE, "constraints": "threads > 8"}, "allow no setting"),
        ({"space": SPACE, "trails": 3}, "Did you mean trials"),
        ({"space": SPACE, "tolerance": 5}, "0.05 or 5%"),
        ({"space": SPACE, "launcher": "slurm"}, "in this process"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(autotune.InvalidInput, match=message):
        autotune.tune(speed, **arguments)
