import itertools
import json
import math
import random
import sys

import pytest
from typer.testing import CliRunner

import autotune
from autotune.cli.app import app
from autotune.jobs.tune.space import space_from
from autotune.specs.hardware.topology import detect


def tried(config, *knobs):
    return sorted(tuple(p["settings"][k] for k in knobs) for p in config["evidence"]["curve"])


@pytest.mark.parametrize(
    ("given", "values"),
    [
        ({"from": -0.3, "to": 0.3, "step": 0.1}, [-0.3, -0.2, -0.1, 0.0, 0.1, 0.2, 0.3]),
        ({"from": 0, "to": 1, "step": 1 / 3}, [0.0, 0.333333333333, 0.666666666667, 1.0]),
        ({"from": 2**38, "to": 2**41, "times": 2}, [2**38, 2**39, 2**40, 2**41]),
        ({"from": 2**60 + 1, "to": 2**60 + 2}, [2**60 + 1, 2**60 + 2]),
        ({"from": "1e-3", "to": 0.1, "times": 10}, [0.001, 0.01, 0.1]),
        ({"from": 1, "to": 4, "log": True}, [1, 2, 3, 4]),
    ],
)
def test_steps_of_a_range_are_exact(given, values):
    config = autotune.tune(lambda s: 1, {"x": given}, trials=len(values))

    assert repr([x for (x,) in tried(config, "x")]) == repr(values)


@pytest.mark.parametrize(
    ("given", "best"),
    [({"from": 0.0001, "to": 0.1}, 0.037), ({"from": 1e-7, "to": 1, "log": True}, 3e-6)],
)
def test_range_of_floats_is_searched_throughout(given, best):
    config = autotune.tune(lambda s: 1 + math.log(s["x"] / best) ** 2, {"x": given}, trials=40)

    assert config["x"] == pytest.approx(best, rel=0.1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"from": 0.1, "to": 0.5, "step": 1}, "first step"),
        ({"from": 8, "to": 1}, "must not be above"),
        ({"from": 0, "to": 1, "log": True}, "above 0"),
        ({"from": 1, "to": 10**9}, "log: true"),
        ({"from": 1, "to": 8, "step": 1, "times": 2}, "only one"),
    ],
)
def test_range_that_cannot_be_meant_is_refused(given, message):
    with pytest.raises(autotune.InvalidInput, match=message):
        autotune.tune(lambda s: 1, {"x": given})


@pytest.mark.parametrize("text", ["1-3,6", "3..1, 6"])
def test_span_means_the_same_to_set_and_to_threads(text, tmp_path):
    program = [sys.executable, "-Sc", "pass", "{threads}"]
    space = tmp_path / "space.yaml"
    space.write_text(json.dumps({"command": program, "knobs": {"threads": [1]}}))

    for words in (
        ["tune", str(space), "--set", f"threads={text}"],
        ["threads", "--threads", text],
    ):
        result = CliRunner().invoke(app, [*words, "--trials", "5", "--json", "--", *program])
        counts = {count for (count,) in tried(json.loads(result.stdout), "threads")}
        assert counts - {detect().usable} == {1, 2, 3, 6} - {detect().usable}


def test_span_stays_text_for_a_knob_whose_values_are_such_text():
    config = autotune.tune(lambda s: 1, {"cpus": ["0-3", "4-7"]}, narrow={"cpus": "0-1"}, trials=1)

    assert config["cpus"] == "0-1"


@pytest.mark.parametrize(
    ("most", "rule"),
    [
        (128, "dp*tp*pp == 64"),
        (4096, "64 / dp == tp * pp"),
        (48, lambda s: s["dp"] * s["tp"] * s["pp"] == 64),
    ],
)
def test_every_one_of_few_allowed_settings_is_found(most, rule):
    space = {name: range(1, most + 1) for name in ("dp", "tp", "pp")}
    powers = itertools.product([2**n for n in range(7) if 2**n <= most], repeat=3)

    config = autotune.tune(lambda s: s["dp"], space, constraints=rule, trials=56)

    assert tried(config, *space) == [each for each in powers if math.prod(each) == 64]


def test_knobs_tied_by_a_constraint_are_searched_beside_free_ones():
    def seconds(s):
        return 1 + abs(math.log2(s["tp"] / 4)) + abs(math.log2(s["pp"] / 2)) + s["a"] / 200

    space = {name: range(1, 129) for name in ("dp", "tp", "pp", "a", "b")}
    config = autotune.tune(seconds, space, constraints="dp*tp*pp == 64", trials=60)

    assert (config["dp"], config["tp"], config["pp"]) == (8, 4, 2)


def test_constraints_that_allow_nothing_are_told_from_those_that_cannot_be_solved():
    space = {name: range(1, 1000) for name in "abc"}

    with pytest.raises(autotune.InvalidInput, match="allow no setting"):
        autotune.tune(lambda s: 1, space, constraints="a * b * c == 1009")
    with pytest.raises(autotune.InvalidInput, match="too large to go through"):
        autotune.tune(lambda s: 1, space, constraints=lambda s: False)


def test_bounds_never_rule_out_an_allowed_setting():
    rng, topology = random.Random(0), detect()

    def term(depth):
        if not depth:
            return rng.choice(["a", "b", "a", "b", "2", "-3", "0.5"])
        forms = ["({} + {})", "({} - {})", "({} * {})", "({} / {})", "({} // {})", "({} % {})"]
        forms += ["(abs({}) ** {})", "min({}, {})", "max({}, -{})", "({} < {})", "({} or {})"]
        return rng.choice(forms).format(term(depth - 1), term(rng.randrange(depth)))

    for _ in range(600):
        signs = ["== {}", "!= {}", "<= {}", "> {} > 0", "in [1, {}]", "not in (0, {})"]
        rule = f"{rng.choice(['', 'not '])}{term(2)} {rng.choice(signs).format(term(1))}"
        box = {name: list(range(low := rng.randint(-6, 6), low + 3)) for name in "ab"}
        try:
            space = space_from({"knobs": box, "constraints": rule}, topology, for_function=True)
        except autotune.InvalidInput as error:
            assert "allow no setting" in str(error)
        else:
            assert space.grid.undecided(box) is not None, (rule, box)


def test_large_space_resumes_as_it_would_have_gone_on():
    def calls(study, *interruptions):
        made, stops = [], set(interruptions)

        def measure(settings):
            if len(made) in stops:
                stops.remove(len(made))
                raise KeyboardInterrupt
            made.append(settings)
            return 1 + abs(settings["a"] - 30) + abs(settings["b"] - 7) + len(made) % 3

        space = {"a": range(100), "b": range(100)}
        for _ in interruptions:
            with pytest.raises(KeyboardInterrupt):
                autotune.tune(measure, space, trials=70, study=study)
        autotune.tune(measure, space, trials=70, study=study)
        return made

    assert calls("whole") == calls("broken", 5, 43, 57)


def test_samples_of_only_two_levels_send_the_better_level_to_the_race():
    space = {"n": [1, 2], "rate": {"from": 0.1, "to": 0.9}}

    config = autotune.tune(lambda s: s["n"], space, direction="maximize", trials=14)

    raced = [p["settings"]["n"] for p in config["evidence"]["curve"] if p["verdict"] != "sampled"]
    assert set(raced) == {2}
