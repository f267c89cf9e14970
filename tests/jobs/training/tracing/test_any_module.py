"""`model="FILE.py:build"`, from a plan to a launch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import autotune
from autotune.workloads.module_loading import repeated_blocks

MODELS = Path(__file__).with_name("user_models.py")
JOB = {"gpu": "a100-40gb", "gpus": 8, "global_batch": 16}
ONLY_FOR_TEXT = {"seq_len", "layers", "vocab", "tokens_per_second"}


def test_module_too_large_for_ddp_is_sharded_by_its_blocks():
    config = autotune.search(f"{MODELS}:three_billion", **JOB, framework="torch")

    module, figures = config["evidence"]["module"], config["evidence"]["figures"]
    weights = 6 * 2 * 4 * 8192**2
    assert config["zero"] >= 2
    assert list(module["blocks"]) == [f"blocks.{n}" for n in range(6)]
    assert module["parameters"] == weights + 6 * 5 * 8192
    # The first layer's input needs no gradient, which spares one of 36 matmuls.
    assert module["flops_per_sample"] == pytest.approx(6 * weights * 512 * 35 / 36)
    assert (figures["traced"], figures["fits"]) == (True, True)
    assert not ONLY_FOR_TEXT & {*config, *figures}
    assert autotune.export(config)["blocks"] == list(module["blocks"])


@pytest.mark.parametrize(
    ("function", "said"),
    [
        ("misspelt", ["TypeError", "return Mlp(width=WIDTH, dept=3), {}"]),
        ("branching", ["depends on its data's values", "if x.sum() > 0 else"]),
        ("selecting", ["values", "return x[x > 0].mean()"]),
        ("listing", ["depends on its data's values", "max(x[0].tolist())"]),
        ("lossless", ["must return its loss", "shape (2, 4)"]),
        ("module_alone", ["and a dict of its inputs. It returned Mlp"]),
        ("mpl", ["has no function mpl"]),
    ],
)
def test_a_fault_in_the_users_code_is_shown_with_their_line(function, said):
    with pytest.raises(autotune.InvalidInput) as raised:
        autotune.search(f"{MODELS}:{function}", **JOB)

    assert all(words in str(raised.value) for words in said), raised.value


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ({"tp": 2}, "tp does not apply"),
        ({"seq_len": 512}, "seq_len does not apply"),
        ({"framework": "megatron"}, "trains on torch at zero 0"),
        ({"micro_batch": 3}, "is not a global batch of 16"),
        ({"global_batch": 17}, "Use 16"),
    ],
)
def test_settings_that_cannot_apply_are_refused_before_the_file_runs(setting, said):
    Path("loud.py").write_text("raise SystemExit('it ran')")

    with pytest.raises(autotune.InvalidInput, match=said):
        autotune.search("loud.py:build", **JOB | setting)


def test_function_itself_is_planned_even_from_inside_another():
    width = 24

    class Own(nn.Linear):
        def forward(self, x):
            return super().forward(x).sum()

    found = autotune.estimate(lambda n: (Own(width, 2), {"x": torch.ones(n, width)}), **JOB)

    assert (found["parameters"], found["traced"]) == (2 * width + 2, True)


def test_opening_a_study_never_runs_its_file(cli):
    Path("own.py").write_text(MODELS.read_text())
    pins = {"framework": "torch", "zero": 0, "recompute": "none", "micro_batch": 2}
    config = autotune.search("own.py:mlp", **JOB, **pins, study="own")
    Path("own.py").write_text("open('ran', 'w')")

    results = [cli(verb, "own") for verb in ("show", "export", "report")]

    assert [each.exit_code for each in results] == [0, 0, 0]
    assert autotune.best("own") == config
    assert "srun" in autotune.export(config, "slurm")
    assert not Path("ran").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="multi-rank trials need Linux")
def test_study_does_not_resume_after_an_imported_file_has_changed():
    Path("widths.py").write_text("WIDTH = 8\n")
    Path("net.py").write_text(
        "import torch\nfrom widths import WIDTH\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x): return super().forward(x).sum()\n"
        "def build(micro_batch): return Net(WIDTH, 1), {'x': torch.ones(micro_batch, WIDTH)}\n"
    )
    job = {"gpus": 1, "device": "cpu", "global_batch": 2, "micro_batch": 2, "recompute": "none"}
    job |= {"trace": False, "measure": lambda config: 1.0, "trials": 1, "study": "s"}
    autotune.search("net.py", **job)
    assert autotune.search("net.py", **job)["evidence"]["trials"] == {"ok": 1}

    Path("widths.py").write_text("WIDTH = 128\n")

    with pytest.raises(autotune.InvalidInput, match=r"hardware: widths\.py has changed"):
        autotune.search("net.py", **job)


def test_trials_skip_what_cannot_start_and_the_export_launches(cli, scripts_on_path):
    """Batch normalisation refuses a micro-batch of 1, and plain DDP an unused parameter."""
    job = {"device": "cpu", "gpus": 2, "global_batch": 4, "zero": 0, "recompute": "none"}

    config = autotune.search(f"{MODELS}:spare", **job, trials=1, steps=2, study="spare")
    line = cli("export", "spare").output.partition("Launch")[2].strip()
    launched = subprocess.run(line, shell=True, capture_output=True, text=True)

    assert (config["micro_batch"], config["evidence"]["basis"]) == (2, "measured")
    (dropped,) = config["evidence"]["tracing"]["dropped"]
    assert "more than 1 value per channel" in dropped["reason"]
    assert "step 11: loss" in launched.stdout, launched.stderr


def test_threads_times_a_modules_training_step():
    config = autotune.threads(f"{MODELS}:mlp", threads=1, batch=4, trials=2)

    assert config["evidence"]["figures"]["samples_per_second"] > 0
    assert "tokens_per_second" not in config["evidence"]["figures"]


@pytest.mark.skipif(sys.platform != "linux", reason="multi-rank trials need Linux")
def test_example_plans_for_gpus_and_then_trains_on_cpu_ranks(repo, scripts_on_path):
    ran = subprocess.run(
        repo / "examples/any_module/tune.sh",
        capture_output=True,
        text=True,
        env=os.environ | {"COLUMNS": "200"},
    )

    assert ran.returncode == 0, ran.stderr
    assert "6 repeated blocks (Residual)" in ran.stdout
    assert "predicted from traces and not measured" in ran.stdout
    assert "samples/s, measured" in ran.stdout
    assert "token" not in ran.stdout


def stack(*layers):
    return nn.Sequential(*layers)


def pair():
    return stack(nn.Linear(2, 2), nn.GELU(), nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("module", "blocks"),
    [
        (stack(stack(pair(), pair()), stack(pair(), pair())), ["0.0", "0.1", "1.0", "1.1"]),
        (pair(), ["0", "2"]),
        (stack(*[pair()] * 2), []),  # one block, run twice
        (nn.Linear(2, 2), []),
    ],
)
def test_blocks_are_the_outermost_repeated_modules_with_weights_of_their_own(module, blocks):
    assert repeated_blocks(module) == blocks
