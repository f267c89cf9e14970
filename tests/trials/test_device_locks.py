import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from autotune.trials.command import Resources
from autotune.trials.context import Slot
from autotune.trials.device_locks import lock_devices

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ranks need Linux")
GPU, CPU = Resources(device="cuda"), Resources()


@pytest.mark.parametrize(
    ("first", "second", "resources", "overlap"),
    [
        (Slot(gpus=("0", "1")), Slot(gpus=("2", "3")), GPU, True),
        (Slot(gpus=("0", "1")), Slot(gpus=("1", "2")), GPU, False),
        (Slot(gpus=("0",)), Slot(gpus=("1",)), replace(GPU, exclusive=True), False),
        (Slot(cpus=(0,)), Slot(cpus=(1,)), CPU, True),
        (Slot(), Slot(), CPU, False),
    ],
)
def test_trials_overlap_only_on_separate_hardware(context, first, second, resources, overlap):
    giving_up = threading.Event()
    giving_up.set()  # so that a trial that would have to wait raises at once
    mine = replace(context, study_folder=Path(), slot=first)
    theirs = replace(mine, slot=second, interrupted=giving_up)

    def gets_its_turn():
        try:
            with lock_devices(theirs, resources):
                return True
        except KeyboardInterrupt:
            return False

    with lock_devices(mine, resources):
        assert gets_its_turn() is overlap
    assert gets_its_turn()
