"""Four workers against one, on trials that only wait. The target is 3.5 times sooner.

The workers are the threads of one tuner (`jobs=4`), or four tuners that share a study. Times are of
the whole call: planning, opening the study and the last trial's end included, imports not.

    python benchmarks/parallel_trials.py [--storage postgresql://...]
"""

import argparse
import multiprocessing
import os
import secrets
import tempfile
import time

import autotune

JOB = {
    "model": "gpt-4b",
    "gpus": 8,
    "gpu": "a100-80gb",
    "global_batch": 64,
    "framework": "deepspeed",
}


def search(options, seconds, jobs=1):
    def wait(config):
        time.sleep(seconds)
        return 10.0  # every layout ties, so the search never runs out of candidates

    return autotune.search(**JOB, measure=wait, jobs=jobs, **options)


def with_jobs(workers, options, seconds):
    return search(options, seconds, jobs=workers)


def with_tuners(workers, options, seconds):
    tuners = [
        multiprocessing.get_context("fork").Process(target=search, args=(options, seconds))
        for _ in range(workers)
    ]
    for tuner in tuners:
        tuner.start()
    for tuner in tuners:
        tuner.join()
    return autotune.best(options["study"], storage=options["storage"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--storage", help="a database URL; by default, journal files")
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--seconds", type=float, default=2.0, help="that each trial waits")
    arguments = parser.parse_args()
    search({"trials": 1}, 0)  # pays for the imports

    print(f"{arguments.trials} trials of {arguments.seconds:g} s")
    print(f"{'workers are':14}{'1 worker':>10}{'4 workers':>11}{'sooner':>8}")
    for name, run in (("--jobs", with_jobs), ("tuners", with_tuners)):
        seconds = []
        for workers in (1, 4):
            study = f"waiting-{secrets.token_hex(4)}"
            options = {"study": study, "storage": arguments.storage, "trials": arguments.trials}
            started = time.perf_counter()
            config = run(workers, options, arguments.seconds)
            seconds.append(time.perf_counter() - started)
            assert sum(config["evidence"]["trials"].values()) == arguments.trials
        print(f"{name:14}{seconds[0]:8.1f} s{seconds[1]:9.1f} s{seconds[0] / seconds[1]:7.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
