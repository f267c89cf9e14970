import shlex
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune import InvalidInput
from autotune.specs.inputs import values
from autotune.specs.inputs.files import read_json, read_yaml
from autotune.specs.inputs.shell import shell_line


@pytest.mark.parametrize("eight", [8, 8.0, "8", " 8.0 ", np.int64(8)])
def test_whole_number_is_read_from_any_of_its_forms(eight):
    assert repr(values.integer("gpus", eight)) == "8"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (0, "at least 1"),
        (2.6, "nearest is 3"),
        (True, "whole number"),
        ("eight", "whole number"),
        ("inf", "whole number"),
        (10**400, "whole number"),
        (101, "at most 100"),
    ],
)
def test_bad_number_is_refused_with_the_nearest_valid_one(value, message):
    with pytest.raises(InvalidInput, match=message):
        values.integer("gpus", value, high=100)


def test_choice_ignores_case_and_suggests_the_nearest():
    choices = ("megatron", "megatron-deepspeed")

    assert values.choice("framework", "Megatron_DeepSpeed", choices) == "megatron-deepspeed"
    with pytest.raises(InvalidInput, match=r"Did you mean megatron\?"):
        values.choice("framework", "megatorn", choices)


@pytest.mark.parametrize(
    ("text", "message"),
    [("tp: [1]\ntp: [2]\n", "line 2.*tp is given twice"), ("tp: [1\npp: 2", "not valid YAML")],
)
def test_broken_yaml_is_refused_with_its_line(text, message):
    Path("space.yaml").write_text(text)

    with pytest.raises(InvalidInput, match=message):
        read_yaml("space.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("read", [read_json, read_yaml])
def test_json_and_yaml_read_alike_however_windows_saved_them(read, encoding):
    Path("file").write_bytes('{"name":\r\n "caf\u00e9"}'.encode(encoding))

    assert read("file") == {"name": "caf\u00e9"}


@given(st.lists(st.text(), min_size=1, max_size=4))
def test_posix_line_splits_back_into_its_words(argv):
    assert shlex.split(shell_line(argv, windows=False)) == argv


def test_powershell_line_keeps_text_as_text():
    line = shell_line(["my tool", "it's $HOME", "--tp=2"], {"N": "4"}, windows=True)

    assert line == "$env:N='4'; & 'my tool' 'it''s $HOME' --tp=2"
