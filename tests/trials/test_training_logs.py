"""The user's training command: what reaches it, and what is read from its log."""

import json
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

import autotune
from autotune.jobs.training.command_trials import CommandTrials
from autotune.jobs.training.config import read_config
from autotune.specs.settings.training import Trials
from autotune.trials.command import Resources
from autotune.trials.launcher import launcher_for
from autotune.trials.outcome import Status
from tests.frameworks.configs import config_of

PROGRAMS = Path(__file__).with_name("real_trainers.py")
CONFIG = {"model": "gpt-4b", "global_batch": 32, "seq_len": 1024, "gpus": 4, "tp": 2}


def measure(context, argv, config=CONFIG, steps=3, warmup=2, **options):
    job, layout = read_config(config_of(**config) if config is CONFIG else config)
    trials = CommandTrials([*map(str, argv)], launcher_for(), Trials(**options), steps, warmup)
    return trials.measure(job, layout, Resources(ranks=job.cluster.gpus), context)


@pytest.fixture
def read(context):
    def read_lines(lines, context=context, **options):
        Path("log.txt").write_text("\n".join(lines) + "\n")
        argv = [sys.executable, "-S", "-c", "print(open('log.txt').read())"]
        return measure(context, argv, **options)

    return read_lines


def megatron(iteration, milliseconds, skipped=0, batch=32):
    return (
        f" [2026-01-05 10:00:00] iteration {iteration:8}/     100 | consumed samples: 64 | "
        f"elapsed time per iteration (ms): {milliseconds:.1f} | learning rate: 1.0E-04 | "
        f"global batch size: {batch:5} | lm loss: 1.08E+01 | loss scale: 1.0 | "
        f"number of skipped iterations: {skipped:3} | number of nan iterations:   0 |"
    )


def deepspeed(step, second):
    return (
        f"[2026-01-05 10:00:{second:02},500] [INFO] [timer.py:288:stop] epoch=0/micro_step={step}/"
        f"global_step={step}, RunningAvgSamplesPerSec=32.0, CurrSamplesPerSec=32.0, "
        "MemAllocated=3.1GB, MaxMemAllocated=9.25GB"
    )


def torchtitan(step, tps, kind=""):
    return (
        f"[rank0]:[titan] - root - INFO - \x1b[31m{kind}step: {step:2}  \x1b[32mloss:  8.12345  "
        f"\x1b[36mmemory: 47.70GiB(50.21%)  \x1b[34mtps: {tps:,}  \x1b[35mmfu: 33.70%\x1b[39m"
    )


def test_megatron_is_timed_after_the_warm_up_and_its_fullest_rank_counts(read):
    memory = "[Rank {}] (after 1 iterations) memory (MB) | allocated: 1.0 | max allocated: {} | "
    memory += "reserved: 1.0 | max reserved: {}"
    lines = ["using world size: 4, data-parallel size: 2, context-parallel size: 1"]
    lines += [megatron(1, 9000), memory.format(0, 10240.0, 20480.0), memory.format(1, 512, 1024)]
    lines += [megatron(2, 3000), megatron(3, 1000), megatron(4, 1100), megatron(5, 1200)]

    outcome = read(lines)

    assert (outcome.value, outcome.samples) == (pytest.approx(1.1), (1.0, 1.1, 1.2))
    assert outcome.figures == {"world_size": 4, "peak_memory_gib": 20, "tensor_memory_gib": 10}


def test_steps_that_fp16_skipped_are_neither_timed_nor_a_warm_up(read):
    times = [(100, 1), (100, 1), (9000, 0), (3000, 0), (1000, 0), (100, 1), (1000, 0)]

    outcome = read([megatron(step, *time) for step, time in enumerate(times, 1)])

    assert (outcome.samples, outcome.figures["skipped_steps"]) == ((1.0, 1.0), 3)


def test_first_line_of_a_sparse_log_holds_the_warm_up(read):
    assert read([megatron(10, 1800), megatron(20, 1000), megatron(30, 1000)]).value == 1.0


def test_deepspeed_is_timed_by_the_clock_and_not_by_its_own_rate(read):
    lines = [deepspeed(step, 3 * step) for step in range(3, 8)]
    lines += ["[deepspeed] OVERFLOW! Rank 0 Skipping step.", deepspeed(8, 22)]

    outcome = read(lines)

    assert (set(outcome.samples), outcome.figures["tensor_memory_gib"]) == ({3.0}, 9.25)


def test_deepspeed_pipeline_has_a_line_of_its_own(read):
    line = "steps: {} loss: 2.3026 iter time (s): 0.500 samples/sec: 64.000"

    assert read([line.format(step) for step in range(1, 6)]).value == 0.5


def test_torchtitan_counts_tokens_for_each_device_and_the_slowest_rank_decides(read):
    lines = [torchtitan(step, tps) for step in range(1, 6) for tps in (8192, 4096)]

    outcome = read([*lines, torchtitan(6, 99_999, "validate ")])

    assert (outcome.samples, outcome.figures["peak_memory_gib"]) == ((2.0, 2.0, 2.0), 47.7)


def test_trainer_without_a_progress_bar_is_read_from_its_summary_with_a_warning(read):
    outcome = read(["{'train_runtime': '8', 'train_samples_per_second': '64', 'epoch': '1'}"])

    assert outcome.value == 0.5
    assert "includes the warm-up" in outcome.figures["warnings"][0]


def test_anyones_progress_bar_is_not_taken_for_the_trainers(read):
    outcome = read([f" {step}0%|#   | {step}/10 [00:01<00:09,  1.0it/s]" for step in range(9)])

    assert outcome.status is Status.FAILED
    assert "--metric-regex" in outcome.reason and "8/10" in outcome.reason


@pytest.mark.parametrize(
    ("regex", "line"),
    [
        (r"took (\S+) s", "took 0.5 s"),
        (r"took (\S+) s", "took 0,500 s"),
        (r"^(?P<ms>[\d.e]+)ms$", "5e2ms"),
        (r"(?P<samples_per_second>\S+) samples/s", "64 samples/s"),
        (r"tok/s (?P<tokens_per_second>\S+)", "tok/s 65,536"),
    ],
)
def test_regex_may_find_a_time_or_a_rate(read, regex, line):
    assert read(["noise", *[line] * 4], metric_regex=regex).samples == (0.5, 0.5)


@pytest.mark.parametrize("time", ["nan", "0", "-1", "inf"])
def test_impossible_time_is_no_measurement(read, time):
    assert read([f"took {time} s"] * 5, metric_regex=r"took (\S+) s").status is Status.FAILED


def test_drift_is_reported_and_the_settled_half_counts(read):
    times = [9, 9, 1.0, 1.0, 1.0, 1.5, 1.5, 1.5]

    outcome = read([f"took {time}" for time in times], metric_regex=r"took (\S+)", steps=6)

    assert (outcome.value, outcome.figures["drift"]) == (1.5, 0.5)


def test_program_that_ran_another_batch_is_scaled_with_a_warning(read):
    outcome = read([megatron(step, 1000, batch=16) for step in range(1, 6)])

    assert outcome.value == 2.0
    assert "global batch of 16, not 32" in outcome.figures["warnings"][0]


def test_wrong_world_size_in_the_log_fails_the_trial(read):
    outcome = read(["using world size: 2,", *(megatron(step, 1000) for step in range(1, 6))])

    assert outcome.status is Status.FAILED
    assert "world size of 2, not 4" in outcome.reason


def test_wrong_world_size_is_seen_even_where_the_log_is_silent_and_endless(context):
    rank = "while True: print('took 1')"
    launcher = (
        "import os, subprocess as s, sys; os.environ['WORLD_SIZE'] = '2'; s.run(sys.argv[1:])"
    )
    argv = [sys.executable, "-c", launcher, sys.executable, "-c", rank]

    assert "world size of 2, not 4" in measure(context, argv, metric_regex=r"took (\d)").reason


def test_steps_reach_the_pruner_which_can_stop_the_program(read, context):
    readings = []
    pruning = replace(context, report=lambda seconds: readings.append(seconds) or len(readings) > 1)

    outcome = read([megatron(step, 1000 * step) for step in range(1, 9)], context=pruning)

    assert (outcome.status, outcome.value, readings) == (Status.SLOW, 3.5, [3.0, 4.0])


@pytest.mark.parametrize(
    ("argv", "options", "message"),
    [
        (["train", "{tpp}"], {}, r"Did you mean \{tp\}"),
        (["train", "--x={megatron_args}"], {}, "must stand alone"),
        (["train"], {"metric_regex": "("}, "not a regular expression"),
        (["train"], {"metric_regex": "(?P<secs>.)"}, "The names are seconds"),
        (["train"], {"log_format": "megatorn"}, "Did you mean megatron"),
    ],
)
def test_bad_command_is_refused_before_any_trial(context, argv, options, message):
    with pytest.raises(autotune.InvalidInput, match=message):
        measure(context, argv, **options)


@pytest.mark.skipif(sys.platform != "linux", reason="ranks need Linux")
@pytest.mark.parametrize(
    ("library", "framework", "placeholder"),
    [("deepspeed", "deepspeed", "{deepspeed_config}"), ("transformers", "torch", "{micro_batch}")],
)
def test_real_librarys_own_log_is_recognised(context, require, library, framework, placeholder):
    require(find_spec(library), f"{library} is not installed")
    job = {"model": "stories260K", "gpus": 1, "device": "cpu", "global_batch": 4, "seq_len": 8}
    config = autotune.search(**job, framework=framework, micro_batch=2, zero=0, offload="none")

    outcome = measure(context, [sys.executable, PROGRAMS, library, placeholder], config)

    # Each step waits 0.15 s for its data, which DeepSpeed's own rate leaves out.
    assert outcome.status is Status.OK, outcome.reason
    assert len(outcome.samples) >= 3 and outcome.value > 0.12
    if library == "deepspeed":
        exported = json.loads((context.folder / "deepspeed.json").read_text())
        assert exported == autotune.export(config, "deepspeed")
