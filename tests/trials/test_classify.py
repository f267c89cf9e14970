import numpy
import pytest

from autotune.errors import InvalidInput
from autotune.trials.classify import failure, missing
from autotune.trials.command import Ending, Finished, fill_all
from autotune.trials.function import call_function
from autotune.trials.outcome import Status

TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 1\n    step()\n'
PEER = TRACEBACK + "RuntimeError: [pair.cc:547] Connection closed by peer [127.0.0.1]:4711\n"
TORCHRUN = TRACEBACK + "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"
CHAIN = "\nDuring handling of the above exception, another exception occurred:\n\n"


def ended(output, exit_code=1):
    return Finished(ending=Ending.EXITED, exit_code=exit_code, output=output)


@pytest.mark.parametrize(
    ("output", "status", "headline"),
    [
        (
            PEER + "[rank1]: torch.OutOfMemoryError: CUDA out of memory.\n" + TORCHRUN,
            Status.OOM,
            "torch.OutOfMemoryError: CUDA out of memory.",
        ),
        ("cannot allocate memory for thread-local data: ABORT\n" + PEER, Status.OOM, "cannot"),
        (
            "Fatal glibc error: failed to register TLS destructor: out of memory",
            Status.OOM,
            "Fatal",
        ),
        (TRACEBACK + "MemoryError\n", Status.OOM, "MemoryError"),
        (PEER + TRACEBACK + "AssertionError\n" + TORCHRUN, Status.FAILED, "AssertionError"),
        (TRACEBACK + "KeyError: 1\n" + CHAIN + TRACEBACK + "Bad: x\n", Status.FAILED, "Bad: x"),
        (
            TRACEBACK.replace("step()", "check('CUDA out of memory')") + "TypeError: no\n",
            Status.FAILED,
            "TypeError: no",
        ),
        ("OSError: [Errno 98] Address already in use\n" + TORCHRUN, Status.TRANSIENT, "OSError"),
        ("[rank0]:[E] Watchdog caught collective operation timeout", Status.TRANSIENT, "[E] Watch"),
        (PEER + TORCHRUN + "Signal 11 (SIGSEGV) received", Status.FAILED, "a rank was killed by"),
        (
            "0 errors so far\ntrain.py: error: unrecognized arguments: --tp\n" + TORCHRUN,
            Status.FAILED,
            "exited with code 1: train.py: error: unrecognized arguments: --tp",
        ),
        ("", Status.FAILED, "exited with code 1; it printed nothing"),
    ],
)
def test_the_real_cause_is_told_from_its_echoes(output, status, headline):
    outcome = failure(ended(output))

    assert (outcome.status, outcome.reason[: len(headline)]) == (status, headline)


def test_run_that_exits_well_is_no_failure_whatever_it_prints():
    assert failure(ended("RuntimeError: CUDA out of memory, retrying", exit_code=0)) is None


def test_oom_that_a_program_caught_explains_its_missing_metric():
    assert missing(ended("gave up: CUDA out of memory", 0), "tok/s").status is Status.OOM


def test_caller_can_add_an_engines_own_words_for_oom():
    finished = ended("ValueError: No available memory for the cache blocks")

    assert failure(finished).status is Status.FAILED
    assert failure(finished, ["No available memory"]).status is Status.OOM


def test_crash_and_missing_metric_quote_the_last_lines():
    crash = failure(ended("loading\n\nlayer 3\n", exit_code=-11))

    assert crash.reason == "was killed by SIGSEGV\nLast lines:\n  loading\n  layer 3"
    assert missing(ended("done\n", 0), "tok/s").reason.endswith("output\nLast lines:\n  done")


class OutOfMemoryError(RuntimeError):
    """Named as torch's is."""


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (MemoryError(), Status.OOM),
        (OutOfMemoryError("x"), Status.OOM),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), Status.OOM),
        (ValueError("x"), Status.FAILED),
        (SystemExit(2), Status.FAILED),
    ],
)
def test_exception_of_the_users_function_is_an_outcome_with_a_log(error, status, tmp_path):
    def function(config):
        raise error

    outcome = call_function(function, {}, folder=tmp_path)

    assert outcome.status is status
    assert "raise error" in (tmp_path / outcome.log).read_text()


@pytest.mark.parametrize("result", [None, "1.5", True, float("nan"), float("inf"), 0, -1, [1, 2]])
def test_function_that_returns_no_usable_number_fails(result):
    outcome = call_function(lambda config: result, {}, positive=True)

    assert outcome.status is Status.FAILED
    assert outcome.reason == f"the function returned {result!r}, not a positive number"


def test_function_may_return_other_figures_beside_the_metric():
    result = {"speed": numpy.float32(2), "bleu": numpy.int64(27)}

    outcome = call_function(lambda config: result, {}, key="speed")

    assert (outcome.value, outcome.figures) == (2.0, {"bleu": 27.0})


def test_value_stays_one_argument_and_other_braces_stay_as_they_are():
    argv = ["{a}", "--b={b}", '{"x":{"y":{c}}}', "${HOME}", "{}", "{{a}}"]

    filled = fill_all(argv, {"a": "x y; {b}", "b": [1, 2], "c": True})

    assert filled == ["x y; {b}", "--b=1,2", '{"x":{"y":true}}', "${HOME}", "{}", "{a}"]


@pytest.mark.parametrize("typed", ["{microbatch}", "{micro-batch}"])
def test_unknown_placeholder_is_refused_with_the_nearest(typed):
    with pytest.raises(InvalidInput, match=r"Did you mean \{micro_batch\}"):
        fill_all([typed], {"micro_batch": 1, "tp": 2})
