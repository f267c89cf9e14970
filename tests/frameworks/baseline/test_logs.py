"""A log that the user already has is a measurement."""

from datetime import timedelta
from pathlib import Path

import pytest

import autotune
from autotune import InvalidInput
from autotune.frameworks.baseline.log import logged_outcome
from autotune.jobs.training.job import resolve_job

JOB = {"model": "gpt-4b", "gpus": 8, "global_batch": 64, "seq_len": 1024}
# A slow start, a steady 2.5 s, and one step that also saved a checkpoint.
SECONDS = [40.0, 6.0, 2.5, 2.5, 30.0, 2.5, 2.5]
OOM = (
    "[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to "
    "allocate 512.00 MiB. GPU 3 has a "
    "total capacity of 79.15 GiB of which 120.00 MiB is free. Of the allocated memory 75.20 GiB is "
    "allocated by PyTorch, and 1.10 GiB is reserved by PyTorch but unallocated."
)
OLD_OOM = (
    "3: RuntimeError: CUDA out of memory. Tried to allocate 512.00 MiB (GPU 3; 79.15 GiB total "
    "capacity; 75.20 GiB already allocated; 120.00 MiB free; 76.30 GiB "
    "reserved in total by PyTorch)"
)


def megatron(step, seconds):
    return (
        f" iteration {step:8}/     100 | consumed samples: {64 * step} | "
        "elapsed time per iteration "
        f"(ms): {1000 * seconds:.1f} | global batch size:    64 | number of "
        "skipped iterations:   0 |"
    )


def clock(step):
    return f"{int(sum(SECONDS[:step])) // 60:02}:{sum(SECONDS[:step]) % 60:06.3f}"


def llama_factory(step, seconds):
    elapsed = timedelta(seconds=10 * sum(SECONDS[:step]))
    return f'{{"current_steps": {10 * step}, "total_steps": 900, "elapsed_time": "{elapsed}"}}'


FORMATS = {
    "megatron": (
        megatron,
        "[Rank 0] memory (MB) | allocated: 9.0 | max allocated: 1024.0 | max reserved: 61440.0",
    ),
    "megatron-bridge": (
        lambda step, s: f"Step Time : {s:.2f}s GPU utilization: 410.2MODEL_TFLOP/s/GPU",
        "[Rank 0] (after 1 iterations) memory (GB) | mem-max-reserved-gigabytes: 64.425",
    ),
    "nemo": (
        lambda step, s: (
            f"Training epoch 0, iteration {step - 1}/99 | global_batch_size: 64 | "
            f"global_step: {step - 1} | max_memory_reserved: 6.4425e+10 | "
            f"train_step_timing in s: {s}"
        ),
        "",
    ),
    "nemo-bar": (
        lambda step, s: (
            f"Epoch 0: :  {step}%|#  | {step}/100 [00:10<01:00, v_num=0, "
            f"global_step={step - 1}.000, train_step_timing in s={s}]\r"
        ),
        None,
    ),
    "torchtitan": (
        lambda step, s: (
            f"\x1b[31mstep: {step:2}  \x1b[32mloss: 7.1  \x1b[33mmemory: 60.00GiB(75.8%)"
            f"  \x1b[34mtps: {64 * 1024 / 8 / s:,.0f}"
        ),
        "",
    ),
    "deepspeed": (
        lambda step, s: (
            f"[2025-03-01 10:{clock(step).replace('.', ',')}] [INFO] epoch=0/micro_step="
            f"{step}/global_step={step}, RunningAvgSamplesPerSec=27, CurrSamplesPerSec=27"
        ),
        None,
    ),
    "trainer": (
        lambda step, s: (
            "Loading checkpoint shards: 100%|##| 4/4 [00:09<00:00,  9.00s/it]\n" * (step == 1)
            + f"\r  {step}%|#  | {step}/100 [01:00<10:00, {s:5.2f}s/it]"
            + "\n 50%|#  | 5/10 [00:01<00:01,  5.00it/s]\n"
        ),
        "{'loss': 1.2, 'memory/device_reserved (GiB)': 60.0, 'epoch': 0.1}",
    ),
    "llama-factory": (llama_factory, None),
}


def outcome_of(*lines):
    Path("train.log").write_text("\n".join(lines))
    return logged_outcome("train.log", resolve_job(JOB, detect=False))


def steps(line=megatron):
    return [line(step, seconds) for step, seconds in enumerate(SECONDS, 1)]


@pytest.mark.parametrize("name", FORMATS)
def test_steady_step_and_peak_memory_are_read(name):
    line, memory = FORMATS[name]

    outcome = outcome_of(*steps(line), memory or "")

    assert outcome.value == pytest.approx(2.5, rel=0.001)
    expected = None if memory is None else pytest.approx(60, rel=0.001)
    assert outcome.figures.get("peak_memory_gib") == expected


@pytest.mark.parametrize("error", [OOM, OLD_OOM])
def test_oom_is_read_with_its_sizes_even_after_some_steps(error):
    outcome = outcome_of(*steps(), error, "torch.OutOfMemoryError")

    assert outcome.status == "oom"
    sizes = {"requested_gib": 0.5, "capacity_gib": 79.15, "free_gib": 0.117, "allocated_gib": 75.2}
    assert outcome.figures == sizes


def test_run_that_was_started_again_after_an_oom_ran():
    assert outcome_of(OOM, *steps()).value == 2.5


def test_end_of_a_long_log_is_read():
    assert outcome_of(*["." * 999] * 7000, OOM).status == "oom"


def test_summary_alone_gives_a_time_with_a_warning():
    outcome = outcome_of("{'train_runtime': 250.0, 'train_samples_per_second': 25.6}")

    assert outcome.value == 2.5 and "includes the warm-up" in outcome.figures["warnings"][0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hello", "neither a step's time nor a lack of memory"),
        (
            megatron(1, 2).replace("size:    64", "size:   128"),
            "global_batch 128, and this job has 64",
        ),
        ("using world size: 16, data-parallel size: 2", "gpus 16, and this job has 8"),
    ],
)
def test_log_of_nothing_or_of_another_job_is_refused(line, message):
    with pytest.raises(InvalidInput, match=message):
        outcome_of(line)


def test_search_shows_the_logged_run_as_measured():
    outcome_of(*steps())
    grid = {"framework": "megatron", "tp": 2, "pp": 1, "cp": 1}

    config = autotune.search(**JOB, **grid, baseline=grid, baseline_log="train.log")

    baseline = config["evidence"]["baseline"]
    assert (baseline["basis"], baseline["figures"]["step_seconds"]) == ("measured", 2.5)
    assert config["evidence"]["basis"] == "predicted"


def bar(steps, total, seconds, title="", end=""):
    """The lines that tqdm prints, with its moving average of the steps' seconds."""
    average = 0.0
    for step in range(1, steps + 1):
        average = (
            0.3 * (seconds[step - 1] if isinstance(seconds, list) else seconds) + 0.7 * average
        )
        shown = average / (1 - 0.7**step)
        yield f"{title} 10%|#  | {step}/{total} [00:01<00:01, {shown:.2f}s/it]{end}"


LOSS = "{'loss': 1.5, 'epoch': 0.1}"


@pytest.mark.parametrize(
    "lines",
    [
        [*bar(8, 8, 0.25, end="\x1b[A"), *bar(6, 6, [6, 2, 2, 2, 2, 2])],
        [*bar(40, 40, 0.01, "Tokenizing SFT:"), *bar(9, 100, 2, "Train:")],
        [*bar(20, 20, 2), "{'train_runtime': 40.0}", *bar(30, 30, 0.1)],
        [*bar(50, 80, 9), LOSS, OOM, *bar(9, 100, 2), LOSS],
        [
            *(megatron(step, 9) for step in range(1, 50)),
            *(megatron(step, 2) for step in range(1, 9)),
        ],
        [*bar(9, 100, 2), "Sample 3: 'RuntimeError: CUDA out of memory. What should I do?'"],
    ],
    ids=["evaluation first", "data first", "evaluation last", "two bars", "two runs", "quoted OOM"],
)
def test_time_is_that_of_the_last_runs_training(lines):
    assert outcome_of(*lines).value == pytest.approx(2, rel=0.02)


def test_oom_whose_sizes_were_cut_out_is_still_an_oom():
    outcome = outcome_of("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate ... GiB.")

    assert (outcome.status, outcome.figures) == ("oom", {})
