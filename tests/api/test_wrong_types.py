"""A Python value of the wrong type is bad input, and never ends in another kind of error."""

import math

import numpy as np
import pytest

import autotune
from autotune.api.groups import COMMANDS

MACHINE = {"model": "gpt2", "gpus": 1, "gpu": "a100-40gb"}
TRAINING = MACHINE | {"global_batch": 1, "framework": "torch", "zero": 0, "recompute": "none"}
SERVING = MACHINE | {"input_tokens": 8, "output_tokens": 8, "concurrency": 1}
CALLS = [("search", TRAINING), ("inference", SERVING)]
CALLS += [("estimate", TRAINING), ("estimate", SERVING)]
NEVER_RIGHT = [[[object()]], {"a": object()}, object(), b"1", math.inf, np.array([[0.5], [1.5]])]
# Some settings take these. Any other must refuse them as bad input.
SELDOM_RIGHT = [True, np.True_, [], [None], 1.5, np.float32("nan"), 10**400]


def cases():
    for function, values in CALLS:
        names = {name for group in COMMANDS[function] for name in group.settings}
        names |= {"measure", "command"} if function != "estimate" else set()
        kind = "serving" if values is SERVING else "training"
        for name in sorted(names):
            yield pytest.param(function, values, name, id=f"{function}-{kind}-{name}")


@pytest.mark.parametrize(("function", "values", "name"), cases())
def test_wrong_type_is_invalid_input(function, values, name):
    for wrong in NEVER_RIGHT:
        with pytest.raises(autotune.InvalidInput):
            getattr(autotune, function)(**values | {name: wrong})
            pytest.fail(f"{name}={wrong!r} was taken")
    for odd in SELDOM_RIGHT:
        try:
            getattr(autotune, function)(**values | {name: odd})
        except (autotune.InvalidInput, autotune.NothingFits):
            continue


@pytest.mark.parametrize("function", [autotune.search, autotune.inference])
def test_measure_that_is_no_function_is_refused(function):
    with pytest.raises(autotune.InvalidInput, match="measure must be a function"):
        function(**MACHINE, measure=3)


def test_numpy_values_give_the_same_answer_as_pythons():
    row = TRAINING | {"gpus": 2, "global_batch": 2, "tp": 2, "sequence_parallel": True}
    as_numpy = {key: np.array([value])[0] for key, value in row.items()}

    assert autotune.estimate(**as_numpy, lora_rank=np.float32("nan")) == autotune.estimate(**row)
