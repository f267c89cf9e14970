import json
import re

from autotune.cli import progress


def test_a_slow_command_says_what_it_is_doing_into_a_pipe(cli, monkeypatch):
    monkeypatch.setattr(progress, "FIRST_SECONDS", 0.01)
    monkeypatch.setattr(progress, "LONGEST_SECONDS", 0.01)

    result = cli("search", "--model", "gpt2", "--gpu", "h100", "--gpus", "1,2", "--json")

    assert re.search(r"Planning \d x h100-80gb \.\.\. \d+ s so far", result.stderr)
    assert json.loads(result.stdout)["gpus"] == 2
