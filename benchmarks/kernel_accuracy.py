"""How well the cost model predicts kernels that it was not fitted to, beside a plain roofline.

    python benchmarks/kernel_accuracy.py FOLDER            # shapes left out
    python benchmarks/kernel_accuracy.py FOLDER --by-gpu   # each GPU left out whole
    python benchmarks/kernel_accuracy.py FOLDER --write    # refit autotune/costs/fitted.yaml

FOLDER holds tables of timed kernels (autotune/jobs/calibration/kernels.py). Every fit starts from
the priors. Half of the shapes are scored by a fit to the other half, and then the reverse. A shape
is left out for every GPU, library and type at once, and a matmul's or an expert's at every batch
size too. A GPU that is left out keeps its catalogue entry, with its best published matmul. The
roofline is the larger of arithmetic and bytes, plus a floor, fitted to the same rows. The targets
are 10% for matmuls, 12% for attention, and 20% for experts and collectives.

Most published rows come from ai-dynamo/aiconfigurator. The rest are from microsoft/vidur,
MooreThreads/SimuMax, NVIDIA/cudnn-frontend, ROCm/aiter, baidu-research/DeepBench,
stas00/ml-engineering, Azure's AI benchmarking guide, VIA-Research/vTrain,
argonne-lcf/alcf-nccl-tests, KeitaW/p5-nccl-test-2024-07-19 and dstackai/dstack.

- Most rows are bursts, which end before the power limit lowers the clock and find small inputs in
  the L2 cache. A job gains from neither, so the constants for both predict benchmarks only. The
  column `no burst` does without them.
- SimuMax's B200 matmuls are a quarter slower than the other sources'. They are scored, but inform
  only how time varies with shape. Rows that cross a network of unstated speed are not scored.
- The MI300X's matmuls are mostly eight weight shapes with a kernel tuned for each, so half of the
  shapes say little of the others. The A100 PCIe's attention is 24 rows from one source.
- Only one site informs each of Slingshot, TCPX and TCPXO, the V100's links, NVLink bridges, grouped
  matmuls and DeepEP. Only the A100 40 GB's rows span more than four nodes.
"""

import argparse
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import autotune.costs
from autotune.costs.constants import Constants, unfitted
from autotune.costs.families import family_of, peak_flops
from autotune.costs.profile import KERNELS, write_sections
from autotune.jobs.calibration.kernels import (
    Collective,
    Timing,
    footprint,
    predictions,
    read_timings,
)
from autotune.jobs.calibration.kernels_fit import fit_kernels
from autotune.specs.operations import Attention, Experts, Matmul

# SimuMax's B200 matmuls are a quarter slower than those of the other sources, for no known reason.
DOUBTED = {"simumax"}
SUSTAINED = {"simumax", "azure"}  # these time a long loop, where the others time a few calls
TARGETS = {
    "matmul": 10,
    "attention": 12,
    "experts": 20,
    "collectives": 20,
    "latent": None,
    "dispatch": None,
}
ROWS_PER_GPU = 120  # of each table, in the many fits that leave a GPU out


def fitted(timings: Sequence[Timing]) -> Constants:
    return fit_kernels(timings, unfitted(KERNELS.priors), one_site=False, doubted=DOUBTED)


def half_of(timing: Timing) -> int:
    """Splits the shapes in two. Each is in one half for every GPU, library and type."""
    work = timing.work
    if isinstance(work, Matmul):
        shape = sorted((work.n, work.k))
    elif isinstance(work, Attention):
        shape = [work.heads, work.kv_heads, work.head_dim, round(work.keys)]
    elif isinstance(work, Experts):
        shape = [work.hidden, work.width, work.experts, work.ep]
    else:
        shape = [work.bytes, getattr(work, "tokens", 0)]
    return zlib.crc32(repr(shape).encode()[::-1]) // 7 % 2


def scored_as(timing: Timing) -> str | None:
    if timing.table == "collectives" and timing.work.bytes < 2**20:
        return None
    kind = "attention" if timing.table == "decode" else timing.table
    return kind if kind in TARGETS else None


def roofline_terms(timing: Timing) -> tuple[float, float]:
    """Returns the seconds of its arithmetic and of its bytes, at the data sheet's rates."""
    work, gpu = timing.work, timing.gpu
    if isinstance(work, Collective):
        cluster, moved = work.cluster, work.bytes * (work.tokens * work.experts_per_token or 1)
        moved *= (1 - 1 / cluster.gpus) * (2 if work.operation == "all-reduce" else 1) / 1e9
        network = moved * 8 / cluster.inter_node_gbps if cluster.nodes > 1 else 0
        return network, moved / cluster.gpu.link_gb_per_second
    moved = sum(map(footprint, work.matmuls() if isinstance(work, Experts) else [work]))
    peak = peak_flops(gpu, "bf16" if isinstance(work, Attention) else work.precision)
    return work.flops / peak, moved / gpu.memory_gb_per_second / 1e9


def roofline(known: Sequence[Timing], asked: Sequence[Timing]) -> np.ndarray:
    """The larger of two terms and a floor, whose three constants are fitted to `known`."""

    def seconds(logs: np.ndarray, terms: np.ndarray) -> np.ndarray:
        return (terms * np.exp(logs[:2])).max(axis=1) + np.exp(logs[2]) * 1e-5

    terms, measured = np.array([*map(roofline_terms, known)]), [each.seconds for each in known]
    best = least_squares(
        lambda logs: np.log(seconds(logs, terms) / measured),
        [0.3, 0.3, 0],
        loss="cauchy",
        f_scale=0.2,
    )
    return seconds(best.x, np.array([*map(roofline_terms, asked)]))


def score(known: Sequence[Timing], asked: Sequence[Timing], errors: dict, by_gpu: bool) -> None:
    constants, groups = fitted(known), defaultdict(list)
    for each in asked:
        if kind := scored_as(each):
            groups[kind, each.gpu.name].append(each)
    for (kind, name), rows in groups.items():
        same = [each for each in known if scored_as(each) == kind]
        family = [each for each in same if family_of(each.gpu) == family_of(rows[0].gpu)]
        own = [each for each in family if each.gpu.name == name]
        as_in_a_job = [replace(each, burst=False) for each in rows]
        columns = (
            predictions(rows, constants),
            predictions(as_in_a_job, constants),
            roofline(own or family or same, rows),
        )
        measured = [each.seconds for each in rows]
        errors[kind, name + " *" * (by_gpu and not family)] += [
            *abs(np.array(columns) / measured - 1).T
        ]


def thinned(timings: Sequence[Timing]) -> list[Timing]:
    groups = defaultdict(list)
    for each in timings:
        groups[each.table, each.gpu.name].append(each)
    return [each for rows in groups.values() for each in rows[:: -(-len(rows) // ROWS_PER_GPU)]]


def write(timings: Sequence[Timing]) -> None:
    values = {
        name: {s: v for s, v in sorted(scopes.items()) if v != KERNELS.priors[name].values.get(s)}
        for name, scopes in fitted(timings).values.items()
    }
    path = Path(autotune.costs.__file__).with_name("fitted.yaml")
    print(write_sections(path, {"kernels": ({n: v for n, v in values.items() if v}, frozenset())}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--by-gpu", action="store_true")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    timings, unpriced = read_timings(sorted(options.folder.glob("*.csv")))
    timings = [replace(each, burst=False) if each.source in SUSTAINED else each for each in timings]
    print(
        f"{len(timings):,} timings. {len(unpriced)} more rows do not state their network's speed."
    )
    if options.write:
        write(timings)
        return
    errors: dict = defaultdict(list)
    if options.by_gpu:
        for name in sorted({each.gpu.name for each in timings}):
            asked = [each for each in timings if each.gpu.name == name]
            tables = {each.table for each in asked} | {"matmul", "transfers"}
            known = [each for each in timings if each.gpu.name != name and each.table in tables]
            score(thinned(known), asked, errors, by_gpu=True)
        print("* No other GPU of its family has such timings.")
    else:
        for half in (0, 1):
            known = [each for each in timings if half_of(each) != half]
            score(known, [each for each in timings if half_of(each) == half], errors, by_gpu=False)
    print(f"{'median error':30}{'rows':>6}{'model':>8}{'no burst':>10}{'roofline':>10}")
    for kind, target in TARGETS.items():
        for name in sorted(name for each, name in errors if each == kind):
            model, plain, baseline = 100 * np.median(errors[kind, name], axis=0)
            missed = (
                f"  above {target}%" if target and model > target and not options.by_gpu else ""
            )
            figures = f"{len(errors[kind, name]):6}{model:7.1f}%{plain:9.1f}%{baseline:9.1f}%"
            print(f"{kind:12}{name:18}{figures}{missed}")


if __name__ == "__main__":
    main()
