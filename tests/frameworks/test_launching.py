"""Launch lines, pasted into a shell as they were printed."""

import ast
import re
import shutil
from statistics import mean

import pytest

from autotune.frameworks.export import launch_line
from autotune.jobs.training.export import export_for
from tests.frameworks.configs import config_of, write_files
from tests.frameworks.loopback import can_isolate, run_on_loopback

pytestmark = pytest.mark.usefixtures("scripts_on_path")


@pytest.fixture(autouse=True)
def isolated(require):
    require(can_isolate(), "needs `unshare --net`, to keep torchrun on loopback")


def test_line_for_a_loop_of_ones_own_runs_the_built_in_workload_as_its_note_says():
    job = {"model": "stories260K", "device": "cpu", "gpus": 2, "global_batch": 4, "seq_len": 16}
    export = export_for(config_of(**job, framework="torch", tp=2))
    write_files(export)

    workload = " ".join(re.search(r"run `(.*)` on (\S+)", " ".join(export.notes)).groups())

    printed = run_on_loopback(launch_line(export).replace("train.py --config torch.json", workload))

    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+),", printed)]
    assert len(losses) == 12
    assert losses == sorted(set(losses), reverse=True)


@pytest.mark.timeout(600)
def test_fine_tuning_example_is_tuned_exported_and_launched(repo, require):
    from huggingface_hub import snapshot_download

    try:
        wanted = ["config.json", "tokenizer*.json", "vocab.json", "merges.txt", "model.safetensors"]
        snapshot_download("distilbert/distilgpt2", allow_patterns=wanted)
    except OSError as error:
        require(False, f"needs distilbert/distilgpt2 from the Hub: {error}")
    shutil.copytree(repo / "examples" / "fine_tune", ".", dirs_exist_ok=True)

    tuned = run_on_loopback("./tune.sh --trials 2 --steps 3 --warmup 1", HF_HUB_OFFLINE="1")
    line = re.search(r"^Launch +(.*)", tuned, re.MULTILINE)[1]
    trained = run_on_loopback(line, HF_HUB_OFFLINE="1")

    assert "a step, measured" in tuned
    assert "--nproc-per-node 2" in line
    entries = [ast.literal_eval(entry) for entry in re.findall(r"\{'loss'.*\}", trained)]
    losses = [float(entry["loss"]) for entry in entries]
    assert len(losses) == 16
    assert mean(losses[-4:]) < mean(losses[:4]) - 0.3
