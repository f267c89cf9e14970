"""A search with a command of the user's own, with or without a model."""

import json
import sys
from pathlib import Path

import pytest

import autotune
from autotune import InvalidInput

# Larger micro-batches are faster, up to the 4 that fit, or 16 with recomputation.
PROGRAM = """
import sys
size, passes, recomputes = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "full"
if size > (16 if recomputes else 4):
    raise MemoryError
print(f"took {passes * (0.01 + 0.004 * size) * (1.3 if recomputes else 1)}\\n" * 9)
"""
HOW = {"gpus": 1, "device": "cpu", "metric_regex": r"took (\S+)"}


@pytest.fixture
def command(save):
    return [
        sys.executable,
        "-S",
        save("toy.py", PROGRAM),
        "{micro_batch}",
        "{accumulation}",
        "{recompute}",
    ]


def test_placeholders_are_searched_without_a_model_and_the_command_is_exported(command, cli):
    config = autotune.search(command=command, global_batch=32, study="toy", **HOW)

    assert (config["micro_batch"], config["accumulation"], config["recompute"]) == (16, 2, "full")
    assert config["evidence"]["figures"]["step_seconds"] == pytest.approx(0.1924)
    assert config["evidence"]["trials"]["oom"] == 2  # 16 and 32 need no trial once 8 has failed
    assert autotune.export(config) == [*command[:3], "16", "2", "full"]
    for needs_a_model in ("mfu", "tflops", "layers", "parameters", "tokens", "predicted"):
        assert needs_a_model not in json.dumps(config)
    assert "166 samples/s" in cli("show", "toy").stdout
    assert "toy.py 16 2 full" in cli("export", "toy").stdout
    assert cli("check", "toy").exit_code == 0


def test_micro_batch_alone_is_compared_by_its_own_samples(command):
    config = autotune.search(command=[*command[:4], "1", "none"], **HOW)

    assert config["micro_batch"] == 4 and "global_batch" not in config
    assert config["evidence"]["figures"]["samples_per_second"] == pytest.approx(4 / 0.026)


def test_deepspeed_config_needs_no_model(command, cli):
    line = [*command[:5], "none", "{deepspeed_config}"]
    autotune.search(command=line, global_batch=4, zero=2, study="toy", **HOW)

    printed = cli("export", "toy", "--output", "out").stdout

    assert "none out/deepspeed.json" in printed
    assert json.loads(Path("out/deepspeed.json").read_text())["train_micro_batch_size_per_gpu"] == 4


@pytest.mark.parametrize(
    ("word", "more", "message"),
    [
        ("{hidden}", {}, "{hidden} needs a model"),
        ("{megatron_args}", {}, "{megatron_args} needs a model"),
        ("{seq_len}", {}, "--seq-len"),
        ("{fused_loss}", {}, "List its values with --fused-loss"),
        ("x", {"trials": 0}, "A prediction needs a model"),
    ],
)
def test_what_needs_a_model_says_so(command, word, more, message):
    with pytest.raises(InvalidInput, match=message):
        autotune.search(command=[*command, word], **HOW, **more)


def test_search_with_a_model_offers_the_command_too(command, cli):
    shape = {"layers": 2, "hidden": 64, "heads": 2, "seq_len": 16, "global_batch": 4}
    config = autotune.search(
        command=command, **shape, **HOW, micro_batch=2, recompute="none", study="toy"
    )

    assert autotune.export(config, "command") == [*command[:3], "2", "2", "none"]
    assert "--to command fills in your own command" in cli("export", "toy").stdout


def test_command_is_taken_to_do_what_its_baseline_says(command):
    flags = (
        "--per_device_train_batch_size 1 --gradient_accumulation_steps 4 --gradient_checkpointing"
    )
    shape = {"layers": 2, "hidden": 64, "heads": 2, "seq_len": 16}

    config = autotune.search(command=[*command[:5], "full"], baseline=flags, **shape, **HOW)

    tried = [config, *(each["settings"] for each in config["evidence"]["alternatives"])]
    assert {each["recompute"] for each in tried} == {"full"}
    assert config["micro_batch"] == 4
