"""The published training runs: which tables are one site's, and how far each is trusted."""

from pathlib import Path

from autotune.jobs.calibration.runs import read_runs

DEFAULT_FOLDER = Path(__file__).resolve().parents[2] / "shared/measured-runs"
_SITES = {
    "nvidia": "megatron-bridge megatron-moe-recipes moe-model-zoo dgxc nvidia-seqsel",
    "bigscience": "bigscience-a100 bigscience-v100",
    "colossalai": "colossalai-gemini colossalai-issue-124",
    "torchtitan": "torchtitan torchtitan-2025",
}
SITES = {table: site for site, tables in _SITES.items() for table in tables.split()}
# A table's say in the shipped fit, where its source gives reason to doubt it.
WEIGHTS = {
    "nanotron": 0.25,  # one layout's times lie up to 33 times apart
    "colossalai-gemini": 0.25,
    "bigscience-v100": 0.5,  # its author warns of 40% noise
    "colossalai-issue-124": 0,  # the size of its GPUs is inferred from its OOMs
    "llmq": 0.25,  # a trainer written in CUDA, without PyTorch
    "answer-ai": 0.5,
    "llama-factory": 0.5,
    "qwen-readme": 0.5,
    "prime-rl": 0.5,
}
HIGH_TRUST = (
    *("vtrain", "mosaicml", "bigscience-a100", "nvidia-seqsel", "simumax", "torchtitan"),
    *("megatron-bridge", "megatron-moe-recipes", "dgxc", "llmq", "fms-acceleration"),
)


def table_paths(paths):
    """The tables that were named, or all in the folders of training runs under those named."""
    return [
        table
        for path in map(Path, paths or [DEFAULT_FOLDER])
        for table in (sorted(path.glob("**/training/*.csv")) if path.is_dir() else [path])
    ]


def published_runs(paths):
    return read_runs(table_paths(paths))


def is_fitted(run):
    """prime-rl's source warns that its experts lack a kernel on the B200."""
    if run.table != "prime-rl" or not run.case:
        return True
    return run.case.generation != "blackwell" or run.case.subject[0].architecture.experts == 1
