"""How much do three runs and two OOMs of an unseen site teach about the rest of its runs?

Each published table starts from constants that were fitted without its site. The five rows are
drawn at random, and every other layout of the table is scored. Beside `calibrate` stand no
learning at all, and one factor on time and one on memory. The simulated sites are our own formulas
with other software, other constants and 2% of noise: they show what is learned, and nothing about
the formulas' accuracy.

    python benchmarks/few_runs.py [FOLDER or TABLE.csv ...] [--draws 9]
"""

import argparse
import random
import time
from collections import Counter
from dataclasses import replace
from math import exp
from statistics import median

from sites import published_runs
from training_accuracy import held_out_constants

from autotune.costs.fitting.site import learn_site
from autotune.jobs.calibration.runs import Run, estimate_all, grouped, score
from autotune.jobs.calibration.training import KIND
from autotune.jobs.training.learning import case_of
from autotune.jobs.training.plan import make_plan
from autotune.jobs.training.request import read_request

RUNS, OOMS = 3, 2
LEAST_LAYOUTS = 8
MOST_SCORED = 150
METHODS = ("before", "one factor", "calibrate")
SIMULATED = {
    "megatron, 16-bit gradients": (
        {"model": "llama-3-8b", "gpus": 16, "gpu": "h100", "seq_len": 8192},
        {"framework": "megatron", "grad_precision": "bf16", "tp_overlap": True},
    ),
    "megatron, no overlap": (
        {"model": "llama-2-13b", "gpus": 32, "gpu": "a100-40gb"},
        {"framework": "megatron", "dp_overlap": False, "fused_loss": "none"},
    ),
    "megatron, DeepEP": (
        {"model": "qwen3-30b-a3b", "gpus": 32, "gpu": "h100"},
        {"framework": "megatron", "dispatcher": "deepep", "grad_precision": "bf16"},
    ),
    "deepspeed, Liger": (
        {"model": "qwen2.5-7b", "gpus": 8, "gpu": "a100-80gb", "seq_len": 8192},
        {"framework": "deepspeed", "fused_loss": "linear_cross_entropy"},
    ),
    "torch, compiled": (
        {"model": "llama-3.2-3b", "gpus": 8, "gpu": "a100-40gb"},
        {"framework": "torch", "compile": True, "fused_loss": "none"},
    ),
}


def one_factor(given, estimates):
    """The median error of the runs is taken off all times, and all memory likewise."""
    ratios = {"time": [], "memory": []}
    for run in given:
        for quantity, value in run.measured.items():
            ratios[quantity.split()[-1]].append(value / estimates[run].values[quantity])
    factors = {sort: median(own or [1]) for sort, own in ratios.items()}
    return {
        run: replace(
            each,
            values={q: v * factors[q.split()[-1]] for q, v in each.values.items()},
            memory_share=each.memory_share * factors["memory"],
            range=tuple(end * factors["time"] for end in each.range),
        )
        for run, each in estimates.items()
    }


def trial(rows, start, draw):
    """Returns each method's scores, what was inferred, and the seconds that learning took."""
    layouts = list({run.repeats: run for run in draw.sample(rows, len(rows))}.values())
    given = [run for run in layouts if "time" in run.measured][:RUNS]
    given += [run for run in layouts if run.status == "oom"][:OOMS]
    seen = {run.repeats for run in given}
    rest = [run for run in rows if run.repeats not in seen]
    rest = draw.sample(rest, min(len(rest), MOST_SCORED))
    started = time.process_time()
    learned = learn_site(KIND, given, start)
    seconds = time.process_time() - started
    before = estimate_all([*given, *rest], start)
    estimates = before, one_factor(given, before), estimate_all(rest, learned.constants)
    return [score(rest, each) for each in estimates], learned.inferred, seconds


def simulated(job, software, draw):
    """The layouts that a search would try, up to 1.5 times too big, as this site runs them."""
    plan = make_plan(read_request(job | {"framework": software["framework"]}, detect=False))
    shipped, priors = KIND.constants.shipped, KIND.constants.priors
    factors = {
        name: exp(draw.gauss(0, max(p.spread, p.site_spread / 2))) for name, p in priors.items()
    }
    truth = shipped.updated(
        {
            name: {s: min(v * factors[name], priors[name].most_for(s)) for s, v in scopes.items()}
            for name, scopes in shipped.values.items()
        }
    )
    hidden = {key: value for key, value in software.items() if key != "framework"}
    best = plan.winner().value
    near = [o for o in plan.options if 0.5 < o.prediction.memory_share < 1.5 and o.value > best / 2]
    for option in draw.sample(near, min(len(near), MOST_SCORED)):
        case = case_of(option.job, option.layout)
        real = KIND.estimate(KIND.assume(case.subject, hidden), truth)
        fits = real.memory_share * draw.gauss(1, 0.02) <= 1
        measured = {q: real.values[q] * draw.gauss(1, 0.02) for q in ("time", "reserved memory")}
        about = {"kind": KIND, "sweep": None, "where": "", "refusal": None, "repeats": option}
        yield Run(
            **about, case=case, status="ok" if fits else "oom", measured=measured if fits else {}
        )


def figures(trials, method):
    scores = [each[0][method] for each in trials]
    counts = ([getattr(s, key) for s in scores] for key in ("missed_oom", "false_oom", "in_range"))
    memory = [e for s in scores for quantity, e in s.errors.items() if quantity != "time"]
    return [
        median(s.errors["time"] for s in scores),
        median(memory) if memory else None,
        *(
            sum(c.hits for c in own) / of if (of := sum(c.of for c in own)) else None
            for own in counts
        ),
    ]


def report(title, results):
    def line(name, by_method):
        groups = (
            " ".join("    -" if each is None else f"{each:5.1%}" for each in group)
            for group in zip(*by_method, strict=True)
        )
        print(f"{name:27}" + " | ".join(groups))

    print(f"\n{title}. Each score is given for: {', '.join(METHODS)}.")
    print(
        " " * 27
        + "".join(f"{t:20}" for t in ("time", "memory", "missed OOM", "false OOM", "in range"))
    )
    by_table = [[figures(trials, m) for m in range(len(METHODS))] for trials in results.values()]
    for name, by_method in zip(results, by_table, strict=True):
        line(name, by_method)
    pooled = [figures([t for own in results.values() for t in own], m) for m in range(len(METHODS))]
    for method, own in enumerate(pooled):
        own[0] = median(table[method][0] for table in by_table)
    line("all (time: median table)", pooled)
    slowest = max(each[2] for trials in results.values() for each in trials)
    print(f"Learning took at most {slowest:.1f} s of CPU.")


def published_results(sites, draws):
    results = {}
    for rows, start in sites:
        for name, own in grouped([run for run in rows if run.case], "table").items():
            if len({run.repeats for run in own if "time" in run.measured}) >= LEAST_LAYOUTS:
                results[name] = [trial(own, start, random.Random(seed)) for seed in range(draws)]
    return results


def simulated_results(draws):
    results, verdicts = {}, Counter()
    for name, (job, software) in SIMULATED.items():
        for draw in map(random.Random, range(draws)):
            found = trial(list(simulated(job, software, draw)), KIND.constants.shipped, draw)
            results.setdefault(name, []).append(found)
            verdicts.update(software.get(each.setting) == each.value for each in found[1])
            verdicts["hidden"] += len(software) - 1
    return results, inferences(verdicts)


def inferences(verdicts):
    return (
        f"Of {verdicts['hidden']} hidden settings that are not the default, {verdicts[True]} were "
        f"inferred. {verdicts[False]} inferences were wrong."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*")
    parser.add_argument("--draws", type=int, default=9, help="of the five rows, for each table")
    arguments = parser.parse_args()
    _, sites = held_out_constants(published_runs(arguments.tables))
    report("Published sites", published_results(sites, arguments.draws))
    results, inferred = simulated_results(max(1, arguments.draws // 2))
    report("Simulated sites", results)
    print(inferred)


if __name__ == "__main__":
    main()
