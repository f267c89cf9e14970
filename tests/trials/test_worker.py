from contextlib import closing
from dataclasses import replace

import pytest

from autotune.trials.classify import failure
from autotune.trials.command import Ending
from autotune.trials.outcome import Status
from autotune.trials.worker import Worker
from tests.trials.support import alive, python

SERVER = """
import os, time
from autotune.trials.events import serve
def handle(request, emit):
    emit({"pid": os.getpid(), "echo": request.get("echo")})
    exec(request.get("do", ""))
serve(handle)
"""


@pytest.fixture
def ask(context):
    def request(timeout_seconds=120, **message):
        events = []
        limited = replace(context, timeout_seconds=timeout_seconds)
        return worker.request(message, limited, events.append), events

    with closing(Worker(python(SERVER))) as worker:
        request.worker = worker
        yield request


def test_one_process_answers_every_request_until_it_is_closed(ask):
    long_text = "é\n" * 100_000

    first, [one] = ask(echo=long_text, do="print('first')")
    second, [two] = ask(do="print('second')")
    ask.worker.close()

    assert (first.ok, first.output, second.output) == (True, "first\n", "second\n")
    assert one == {"pid": two["pid"], "echo": long_text}
    assert not alive(one["pid"])


def test_exception_fails_the_request_and_spares_the_worker(ask):
    failed, [one] = ask(do="raise MemoryError")
    _, [two] = ask()

    assert failure(failed).status is Status.OOM
    assert one["pid"] == two["pid"]


def test_worker_that_died_or_hung_is_replaced(ask):
    died, [one] = ask(do="os._exit(7)")
    _, [two] = ask()
    hung, _ = ask(do="time.sleep(600)", timeout_seconds=0.2)
    answered, [three] = ask()

    assert (died.exit_code, hung.ending, answered.ok) == (7, Ending.TIMED_OUT, True)
    assert len({one["pid"], two["pid"], three["pid"]}) == 3
    assert not alive(two["pid"])
