"""Score each table of serving runs by a fit that has not seen it, beside a plain roofline.

The two tables that come from one source are left out together. `--write` saves the fit to all of
them as the shipped one.

    python benchmarks/inference.py [FOLDER ...] [--write]

docs/accuracy.md names the sources of the tables. Older ones count less in the fit. These rows are
known to be missed:

- The 21 vLLM rows among aiconfigurator's Llama runs, by about half. Some are faster than the GPU
  could prefill, so they probably hit the prefix cache.
- Its GB200 rows of Qwen3 and its vLLM rows of Qwen3-235B, which ran at a third to two thirds of the
  prediction, for reasons that are not known.
- Argonne's pipelines of Llama-2-7B, which ran at a quarter to a half of it above batch 1. Its vLLM
  also predates `async_scheduling`: with that set to false, those rows fall from 23% to 6%.
"""

import argparse
from pathlib import Path
from statistics import mean, median

from shared_fit import SharedFit

import autotune.jobs.serving
from autotune.costs.model import peak_flops
from autotune.costs.profile import write_sections
from autotune.jobs.calibration.runs import estimate_all, grouped, read_runs
from autotune.jobs.calibration.serving import KIND
from autotune.jobs.serving.passes import execution_of
from autotune.specs.settings.serving import Sharding

# The constants are to describe today's engines, so the tables of older ones count less.
WEIGHTS = {"argonne": 0.15, "trtllm-docs": 0.3, "fastertransformer": 0.5, "dstack-r1": 0.1}
WEIGHTS["inferencex"] = 2  # the newest releases, on the most GPUs
SITES = {"aiconfigurator-qwen": "aiconfigurator"}
CLOSED_LOOP = ("aiconfigurator", "aiconfigurator-qwen", "inferencex", "dstack-r1")


def roofline(job, layout):
    """Output tokens a second at the data sheet's rates, with free communication and memory."""
    model, gpu, batch = job.architecture, job.cluster.gpu, layout.max_batch
    run, length = execution_of(job, Sharding()), job.input_tokens + job.output_tokens / 2
    weights = sum(block.weight_bytes(run) for block in model.blocks)
    weights *= min(1, batch * model.active_parameters / model.parameters)
    cache = batch / layout.pp * sum(block.cache_bytes(run, length) for block in model.blocks)
    reading = (weights + cache) / (gpu.memory_gb_per_second * 1e9 * layout.tp)
    arithmetic = 2 * model.active_parameters * batch / peak_flops(gpu, job.precision) / layout.gpus
    seconds = arithmetic * job.input_tokens + (job.output_tokens - 1) * max(reading, arithmetic)
    return batch * job.output_tokens / seconds


def errors(runs, estimates, quantity=KIND.main):
    measured = (run for run in runs if quantity in run.measured)
    return [abs(estimates[run].values[quantity] / run.measured[quantity] - 1) for run in measured]


def in_range(runs, estimates):
    ran = (run for run in runs if KIND.main in run.measured)
    return [estimates[r].range[0] <= r.measured[KIND.main] <= estimates[r].range[1] for r in ran]


def print_scores(runs, held, fitted):
    titles = ("rows", "held out", "fitted", "roofline", "TTFT", "fitted", "TPOT", "in range")
    print(f"{'':20}" + "".join(f"{title:>9}" for title in titles))
    tables = grouped(runs, "table")
    for name, rows in tables.items():
        ran = [run for run in rows if KIND.main in run.measured]
        columns = [
            errors(rows, held),
            errors(rows, fitted),
            [abs(roofline(*run.case.subject) / run.measured[KIND.main] - 1) for run in ran],
            errors(rows, held, "first token"),
            errors(rows, fitted, "first token"),
            errors(rows, held, "later tokens"),
        ]
        cells = "".join(f"{median(each):9.1%}" if each else " " * 9 for each in columns)
        print(f"{name:20}{len(rows):9}{cells}{mean(in_range(rows, held)):9.0%}")
    by_table = [median(errors(rows, held)) for rows in tables.values()]
    print(f"Held out, over tables: median {median(by_table):.1%}, mean {mean(by_table):.1%}")
    closed = [run for run in runs if run.table in CLOSED_LOOP]
    for name, estimates in (("held out", held), ("fitted", fitted)) if closed else ():
        error = median(errors(closed, estimates, "first token"))
        print(f"TTFT of closed-loop rows, {name}: {error:.1%}")
    print(f"In range, held out: {mean(in_range(runs, held)):.0%}")
    for status, verdict in (("ok", False), ("oom", True)):
        fits = [held[run].memory_share <= 1 for run in runs if run.status == status]
        print(
            f"Of {len(fits)} {status} rows, {fits.count(verdict)} get the wrong verdict on memory"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    published = Path(__file__).resolve().parents[2] / "shared/measured-runs"
    folders = arguments.folders or [published / "inference", published / "recent/inference"]
    runs = read_runs([table for folder in folders for table in sorted(folder.glob("*.csv"))])
    fit = SharedFit(runs, WEIGHTS, SITES)
    held = {
        run: e for own, each in fit.held_out(runs) for run, e in estimate_all(own, each).items()
    }
    constants = fit.constants()
    print_scores(runs, held, estimate_all(runs, constants))
    if arguments.write:
        priors = KIND.constants.priors
        # local_serving.py fits llama.cpp's own, to more runs than these.
        kept = {k: v for k, v in KIND.constants.shipped.values.items() if k.startswith("gguf_")}
        moved = {k: v for k, v in (constants.values | kept).items() if v != priors[k].values}
        path = Path(autotune.jobs.serving.__file__).with_name("fitted.yaml")
        path.unlink()
        write_sections(path, {"serving": (moved, constants.fitted_on)})
