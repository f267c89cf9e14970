import json
import os
import re
import signal
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.trials.classify import failure
from autotune.trials.command import Command, Ending
from autotune.trials.context import Slot
from autotune.trials.outcome import Status
from autotune.trials.output import KEPT_BYTES, Filter, LineSplitter
from autotune.trials.process import run_command
from tests.trials.support import alive, eventually, python

# A child in a session of its own, as torchrun starts them, and one that also sheds its environment.
FAMILY = """
import os, subprocess, sys, time
sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
children = [subprocess.Popen(sleep, start_new_session=True), subprocess.Popen(sleep, env={})]
print(os.getpid(), *(child.pid for child in children))
time.sleep(float(sys.argv[1]))
"""


def lines_of(command, context, **options):
    lines = []
    finished = run_command(command, context, on_line=lambda *line: lines.append(line), **options)
    return finished, lines


def test_both_streams_arrive_line_by_line_and_reach_the_log(context):
    code = "import sys; print('a\\rb'); sys.stderr.write('no newline'); sys.exit(3)"

    finished, lines = lines_of(python(code), context)

    assert sorted(lines) == [("a", "stdout"), ("b", "stdout"), ("no newline", "stderr")]
    assert (finished.ending, finished.exit_code) == (Ending.EXITED, 3)
    assert "no newline" in Path(finished.log).read_text()


def test_arguments_environment_folder_and_gpus_reach_the_program(context, tmp_path, monkeypatch):
    monkeypatch.setenv("UNWANTED", "1")
    code = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ), os.getcwd()]))"
    (tmp_path / "here").mkdir()
    command = python(code, "a b; $(c)", env={"UNWANTED": None, "ADDED": "é"}, cwd="here")

    _, [(line, _)] = lines_of(command, replace(context, slot=Slot(gpus=("2", "3"))))

    arguments, env, folder = json.loads(line)
    assert arguments == ["a b; $(c)"]
    assert (env["ADDED"], env["CUDA_VISIBLE_DEVICES"], env.get("UNWANTED")) == ("é", "2,3", None)
    assert Path(folder).name == "here"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the affinity as Linux gives it")
def test_program_is_bound_to_the_slots_cpus_and_the_tuner_is_not(context):
    own = os.sched_getaffinity(0)
    command = python("import os; print(*os.sched_getaffinity(0))")

    finished = run_command(command, replace(context, slot=Slot(cpus=(max(own),))))

    assert finished.output.split() == [str(max(own))]
    assert os.sched_getaffinity(0) == own


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not report it")
def test_cpu_time_includes_that_of_children(context):
    busy = "import time\nwhile time.process_time() < 0.2: pass"
    parent = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]])"

    assert run_command(python(parent, busy), context).cpu_seconds >= 0.2


def test_digest_tells_outputs_apart_and_ignores_stderr(context):
    codes = ["print(1)", "import sys; print(1); print(2, file=sys.stderr)", "print(2)"]

    first, same, other = (run_command(python(code), context).stdout_digest for code in codes)

    assert first == same != other


def test_what_a_finished_program_left_running_is_ended(context):
    finished = run_command(python(FAMILY, 0), context)

    assert finished.ok
    assert [alive(pid) for pid in finished.output.split()] == [False] * 3


def test_callback_stops_the_whole_tree(context):
    finished = run_command(python(FAMILY, 600), context, on_line=lambda line, stream: True)

    assert finished.ending is Ending.STOPPED
    assert failure(finished) is None
    assert [alive(pid) for pid in finished.output.split()] == [False] * 3


def test_interruption_ends_the_tree_and_raises(context):
    pids = []

    def interrupt(line, stream):
        pids.extend(line.split())
        context.interrupted.set()

    with pytest.raises(KeyboardInterrupt):
        run_command(python(FAMILY, 600), context, on_line=interrupt)

    assert [alive(pid) for pid in pids] == [False] * 3


def test_program_that_ignores_sigterm_is_killed(context):
    code = "import os, signal, time; signal.signal(15, signal.SIG_IGN); print(1); time.sleep(600)"

    finished = run_command(python(code), context, on_line=lambda line, stream: True)

    assert finished.exit_code not in (None, 0)


@pytest.mark.parametrize("code", ["import time; time.sleep(600)", "while True: print('x' * 99)"])
def test_silent_or_chatty_hang_times_out(context, code):
    finished = run_command(python(code), replace(context, timeout_seconds=0.3))

    assert failure(finished).status is Status.HUNG
    assert failure(finished).reason.startswith("was still running after 0.3 s")


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_nothing_survives_kill_9_of_the_tuner():
    tuner_code = """
import pathlib, sys
from autotune.trials.command import Command
from autotune.trials.context import TrialContext
from autotune.trials.process import run_command
command = Command([sys.executable, "-uc", sys.argv[1], "600"])
run_command(command, TrialContext(folder=pathlib.Path()), lambda line, stream: print(line))
"""
    argv = python(tuner_code, FAMILY).argv
    with subprocess.Popen(argv, stdout=subprocess.PIPE, start_new_session=True) as tuner:
        pids = tuner.stdout.readline().split()
        assert [alive(pid) for pid in pids] == [True] * 3

        os.killpg(tuner.pid, signal.SIGKILL)

    eventually(lambda: not any(map(alive, pids)))


def test_gigabytes_without_a_newline_take_bounded_memory_and_disk(context):
    code = "import os\nfor _ in range(2048): os.write(1, b'x' * 2**20)\nprint(' took 1.5 s')"
    tracemalloc.start()

    finished, lines = lines_of(python(code), context, only=[r"(\S+) took"])

    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [line[-10:] for line, _ in lines] == ["took 1.5 s"]
    assert peak_bytes < 32 << 20
    assert Path(finished.log).stat().st_size < 2 * KEPT_BYTES + 100
    assert "bytes left out" in finished.output


def test_program_that_cannot_start_is_named(context):
    Path("my-trainer").write_text("")

    def reason(program, **options):
        return failure(run_command(Command([program], **options), context)).reason

    assert reason("no-such-program") == "the program 'no-such-program' was not found"
    assert reason("my-trainer").endswith("write ./my-trainer")
    assert reason("./my-trainer") == "the program './my-trainer' is not executable"
    assert "give each argument apart" in reason("python train.py")
    assert reason(sys.executable, cwd="nowhere").endswith("there is no such folder")


@given(st.lists(st.text("aé日 ", max_size=5), max_size=6), st.integers(1, 7))
def test_lines_do_not_depend_on_where_the_chunks_break(lines, size):
    data = "".join(line + "\n" for line in lines).encode()
    chunks = [data[start : start + size] for start in range(0, len(data), size)]
    splitter = LineSplitter()

    assert [line for chunk in [*chunks, b""] for line in splitter.lines(chunk)] == lines


@pytest.mark.parametrize("pattern", [r"a b|c", r"(?i)A B", r"^(\d+) b?$", r"(a )?b+c", r"\bb"])
@given(lines=st.lists(st.text("abc1 ", min_size=1, max_size=5), max_size=6))
def test_filter_lets_through_exactly_the_lines_that_match(pattern, lines):
    data = "".join(line + "\n" for line in lines).encode()

    kept = LineSplitter().lines(data, only=[Filter(pattern)])

    assert kept == [line for line in lines if re.search(pattern, line)]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_sigkill_is_an_oom_when_the_kernel_has_killed_for_memory_meanwhile(context, monkeypatch):
    monkeypatch.setattr("autotune.trials.process._oom_kills", iter([7, 8]).__next__)

    finished = run_command(python("import os; os.kill(os.getpid(), 9)"), context)

    assert failure(finished).status is Status.OOM


def test_reports_arrive_in_whole_lines_whatever_becomes_of_the_output(context, tmp_path):
    code = """
import sys, time
with open(sys.argv[1], "a", buffering=1) as file:
    file.write("one\\ntw"); file.flush(); time.sleep(0.3); file.write("o\\n")
"""
    (reports := tmp_path / "reports").mkdir()
    command = Command([sys.executable, "-c", code, str(reports / "rank")], reports=reports)

    finished, lines = lines_of(command, context)

    assert lines == [("one", "reports"), ("two", "reports")]
    assert finished.ok and finished.output == ""
