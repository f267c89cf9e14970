"""What a type checker is told of the public functions, and that it is true."""

import re
import subprocess
import sys
from pathlib import Path
from typing import get_type_hints, is_typeddict

import pytest

import autotune
from tests.compatibility.jobs import JOBS, SERVING, TRAINING, TRIALS

PROGRAM = """
from pathlib import Path
from typing import Any, assert_type

import autotune

name: str = "bf16"
keywords: dict[str, Any] = {"gpus": 8}
config = autotune.search("gpt2", tp=[1, 2], pp="1,2", zero=range(3), precision=name, gpu=None)
assert_type(config["micro_batch"], int)
assert_type(config["evidence"]["figures"]["step_seconds"], float)
assert_type(autotune.estimate(**config)["peak_memory_gib"], float)
autotune.estimate(**config | {"zero": 3})
autotune.search(**config)
autotune.search(Path("config.json"), measure=lambda config: config["tp"], **keywords)
autotune.export(config, "deepspeed")
served = autotune.inference("gpt2", concurrency=16, max_tpot_ms=20)
assert_type(autotune.estimate(**served)["ttft_ms"], float)
autotune.export(served)
assert_type(autotune.threads("gpt2", threads=[1, 2])["evidence"]["why"], list[str])
tuned = autotune.tune(lambda knobs: 1, {"n": [1, 2]}, direction="maximize")
assert_type(tuned["evidence"]["no_difference"], bool)
assert_type(tuned["n"], Any)

autotune.search("gpt2", micro_bach=2)  # wrong
autotune.search("gpt2", lora_rank=[1, 2])  # wrong
autotune.inference("gpt2", zero=1)  # wrong
autotune.estimate("gpt2", tp=[1, 2])  # wrong
autotune.threads("gpt2", thraeds=2)  # wrong
autotune.tune("space.yaml", trails=2)  # wrong
config["micro_bach"]  # wrong
config["evidence"]["figures"]["step_second"]  # wrong
"""


def test_mypy_passes_right_calls_and_catches_misspelt_ones(repo, monkeypatch):
    monkeypatch.setenv("MYPYPATH", str(repo))
    Path("program.py").write_text(PROGRAM)
    # The signatures' own modules are followed, and the large libraries behind them are not.
    options = ["--follow-imports=silent", "--no-site-packages", "--ignore-missing-imports"]

    printed = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "program.py"], capture_output=True, text=True
    ).stdout

    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"program.py:(\d+): error", printed))) == wrong, printed


def mismatches(value, typed, where=""):
    """Yields the keys that a dict has and its type lacks, and those that it wrongly promises."""
    hints = get_type_hints(typed)
    yield from (f"{where}{key} has no type" for key in value.keys() - hints.keys())
    yield from (f"{where}{key} is absent" for key in typed.__required_keys__ - value.keys())
    for key in value.keys() & hints.keys():
        if is_typeddict(hints[key]):
            yield from mismatches(value[key], hints[key], f"{where}{key}.")


@pytest.mark.parametrize("name", [name for name in JOBS if name != "tune"])
def test_config_has_the_keys_of_its_type(name):
    promised = get_type_hints(getattr(autotune, name.removesuffix("-predicted")))["return"]

    config = JOBS[name](**({"trials": TRIALS[name]} if name in TRIALS else {}))

    assert type(config) is dict
    assert list(mismatches(config, promised)) == []


@pytest.mark.parametrize("row", [TRAINING | {"zero": 1}, SERVING | {"input_tokens": 26, "tp": 4}])
def test_every_key_of_an_estimate_has_a_type(row):
    promised = get_type_hints(autotune.estimate)["return"]

    assert autotune.estimate(**row).keys() - get_type_hints(promised).keys() == set()
