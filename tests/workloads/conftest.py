import json
import sys

import pytest

from autotune.trials.command import Resources, Workload
from autotune.trials.context import TrialContext
from autotune.trials.launcher import launcher_for


@pytest.fixture(scope="package")
def train(tmp_path_factory):
    """Runs the built-in workload on gloo ranks, once for each spec, and returns its events."""
    if sys.platform != "linux":
        pytest.skip("multi-rank trials need Linux")
    launcher = launcher_for()
    results = {}

    def run(config, **spec):
        spec = {"config": config, "warmup": 1, "steps": 2} | spec
        key = json.dumps(spec, sort_keys=True)
        if key not in results:
            events = []
            finished = launcher.run_workload(
                Workload(module="autotune.workloads.train", spec=spec),
                TrialContext(folder=tmp_path_factory.mktemp("trial"), timeout_seconds=240),
                Resources(ranks=config["gpus"]),
                events.append,
            )
            assert finished.ok, finished.output
            results[key] = events
        return results[key]

    yield run
    launcher.close()
