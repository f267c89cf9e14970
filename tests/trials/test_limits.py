"""Long steps: how they are scaled, how long a trial may take, and what it keeps at its limit."""

import json
import re
import sys
from pathlib import Path

import pytest

import autotune
from autotune.trials import context as limit
from autotune.trials.events import EventReader
from tests.trials.tuner import HANG, JOB, TRAINER, on_call, stored_trials

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ranks need Linux")

TINY = {"model": "stories260K", "gpus": 2, "device": "cpu", "seq_len": 16, "study": "s"}
SCALED = {
    "ddp": {"framework": "torch", "dp": 2, "zero": 0},
    "interleaved": {"framework": "torch", "pp": 2, "virtual_stages": 2},
    "deepspeed pipeline": {"framework": "deepspeed", "pp": 2},
}


def logged_steps():
    reader = EventReader()
    events = map(reader.read, Path(stored_trials()[0]["log"]).read_text().splitlines())
    return [event for event in events if event and "step" in event]


@pytest.mark.parametrize("name", SCALED)
def test_only_the_micro_batches_of_a_short_step_are_multiplied(name):
    layout = SCALED[name] | {"micro_batch": 1}

    config = autotune.search(
        **TINY, global_batch=2**16, layouts=[layout], trials=1, steps=1, timed_micro_batches=1
    )

    figures, step = config["evidence"]["figures"], logged_steps()[-1]
    timed, pace = figures["timed_micro_batches"], step["micro_batch_seconds"]
    assert timed == 4 * config["pp"]
    assert 0 < pace * timed / 2 < step["seconds"]
    left_out = config["accumulation"] - timed
    assert figures["step_seconds"] == pytest.approx(step["seconds"] + left_out * pace)


def test_a_long_step_is_scaled_unasked_and_the_answer_says_so(cli):
    pins = ["--gpus", 1, "--micro-batch", 1, "--global-batch", 2**20]

    shown = cli(*JOB, *pins, "--trials", 1, "--steps", 1, "--warmup", 1)

    assert re.search(
        r"on \d+ of its 1048576 micro-batches and scaled", " ".join(shown.stdout.split())
    )


def test_the_limit_grows_with_the_predicted_step_unless_one_is_given(monkeypatch):
    limits = []

    def note(command, context, *rest):
        limits.append(context.timeout_seconds)
        raise KeyboardInterrupt

    monkeypatch.setattr("autotune.trials.local.run_command", note)
    job = {"model": "llama-3-8b", "gpu": "rtx-4090", "gpus": 1, "lora_rank": 16, "weight_bits": 4}
    pinned = job | {"layouts": [{"framework": "torch", "micro_batch": 1, "recompute": "full"}]}
    for given in (None, 50_000):
        with pytest.raises(KeyboardInterrupt):
            autotune.search(**pinned, command=["train"], trials=1, trial_timeout=given)

    step_seconds = autotune.search(**pinned)["evidence"]["figures"]["step_seconds"]
    assert limits == [pytest.approx(900 + 5 * 8 * step_seconds, abs=1), 50_000]


@pytest.mark.parametrize("done", [2, 4])
def test_a_command_at_its_limit_keeps_its_finished_steps(cli, done):
    on_call("every", f"print('step took 9.0 s\\n' + 'step took 7.0 s\\n' * {done - 1}); {HANG}")

    result = cli(*JOB, "--trials", 1, "--trial-timeout", 2, "--json", *TRAINER)

    evidence = json.loads(result.stdout)["evidence"]
    assert evidence["figures"]["step_seconds"] == pytest.approx(7)
    assert f"after 2 s, with {done} steps done" in " ".join(evidence["warnings"])


def test_a_first_step_alone_is_reported_but_is_no_timing(cli):
    on_call("every", f"print('step took 9.0 s'); {HANG}")

    result = cli(*JOB, "--trials", 1, "--trial-timeout", 2, *TRAINER)

    assert result.exit_code == 1
    assert "with 1 step done (--trial-timeout)" in " ".join(result.stderr.split())


def test_a_trial_that_stalls_after_some_steps_cannot_win(cli, monkeypatch):
    monkeypatch.setattr(limit, "_STALL_SECONDS", 0.5)
    on_call("every", f"print('step took 0.1 s\\n' * 4); {HANG}")

    cli(*JOB, "--trials", 1, "--trial-timeout", 3, *TRAINER)

    (trial,) = stored_trials()
    assert (trial["status"], len(trial["samples"])) == ("hung", 4)
    assert "with 4 steps done, then nothing for" in trial["reason"]


def test_built_in_training_at_its_limit_keeps_its_finished_steps():
    job = TINY | {"gpus": 1, "global_batch": 1, "framework": "torch"}

    evidence = autotune.search(**job, trials=1, steps=10_000, trial_timeout=5)["evidence"]

    assert evidence["trials"] == {"ok": 1}
    assert "timed on fewer than planned" in " ".join(evidence["warnings"])


def test_the_built_in_decoder_at_its_limit_keeps_its_finished_rounds(monkeypatch):
    monkeypatch.setattr("autotune.jobs.serving.method.ROUNDS", 10**6)
    load = {"gpus": 1, "input_tokens": 4, "output_tokens": 32, "concurrency": 1}

    config = autotune.inference("stories260K", device="cpu", **load, trials=1, trial_timeout=5)

    assert config["evidence"]["trials"] == {"ok": 1}
    assert re.search(r"with \d+ rounds? done", " ".join(config["evidence"]["warnings"]))
