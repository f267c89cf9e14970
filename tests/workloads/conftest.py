import json
import sys

import pytest

from autotune.trials.command import Resources, Workload
from autotune.trials.context import TrialContext
from autotune.trials.launcher import launcher_for


@pytest.fixture(scope="session")
def on_ranks(tmp_path_factory, repo):
    """Runs a workload on gloo ranks, all forked from one warm parent, and returns its events."""
    if sys.platform != "linux":
        pytest.skip("multi-rank trials need Linux")
    launcher = launcher_for()

    def run(module, spec, ranks=1):
        events = []
        finished = launcher.run_workload(
            Workload(module=module, spec=spec, env={"PYTHONPATH": str(repo)}),
            TrialContext(folder=tmp_path_factory.mktemp("trial"), timeout_seconds=240),
            Resources(ranks=ranks),
            events.append,
        )
        assert finished.ok, finished.output
        return events

    yield run
    launcher.close()


@pytest.fixture(scope="session")
def train(on_ranks):
    """The events of the built-in workload. Each spec is run once."""
    results = {}

    def run(config, **spec):
        spec = {"config": config, "warmup": 1, "steps": 2} | spec
        key = json.dumps(spec, sort_keys=True)
        if key not in results:
            results[key] = on_ranks("autotune.workloads.train", spec, config["gpus"])
        return results[key]

    return run


@pytest.fixture
def probe(on_ranks):
    """Calls a function of probes.py in a process of its own."""
    return lambda name, config: on_ranks(
        "tests.workloads.probes", {"name": name, "config": config}
    )[0]
