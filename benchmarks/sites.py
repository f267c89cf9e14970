"""The published training runs: which tables are one site's, and how far each is trusted.

vtrain                VIA-Research/vTrain. It does not state its GPUs' memory or its bandwidth
mosaicml              mosaicml/llm-foundry
bigscience-a100       BigScience's BLOOM tuning
bigscience-v100       BigScience's GPT-2 trials
nvidia-seqsel         arXiv 2205.05198, through Calculon
dgxc                  NVIDIA/dgxc-benchmarking
megatron-bridge       NVIDIA-NeMo/Megatron-Bridge
megatron-moe-recipes  NVIDIA/Megatron-LM's MoE recipes
moe-model-zoo         yanring/Megatron-MoE-ModelZoo
simumax               MooreThreads/SimuMax. Its B200s are 20% slower, as its own matmuls are
torchtitan            pytorch/torchtitan, 2024
torchtitan-2025       pytorch/torchtitan and pytorch/ao. Its B200s were power-limited
torchtune             pytorch/torchtune
llmq                  IST-DASLab/llmq
llama-factory         LLaMA-Factory, in llmq's baselines
fms-acceleration      foundation-model-stack/fms-acceleration
prime-rl              PrimeIntellect-ai/prime-rl. It is slow outside attention, for no stated reason
answer-ai             AnswerDotAI/fsdp_qlora
qwen-readme           QwenLM/Qwen
nanotron              Hugging Face's Ultra-Scale Playbook. It does not tell OOMs from crashes
colossalai-gemini     hpcaitech/ColossalAI
colossalai-issue-124  hpcaitech/ColossalAI, issue 124, of 2022. Its DeepSpeed runs partitioned
                      activations, which no setting expresses

One site alone informs each of these constants: NVIDIA `routing_launches` and `exposed_exchange`,
vtrain `score_traffic_factor` and `update_traffic_factor`, torchtitan `cast_traffic_factor`, and
qwen-readme `sharding_hook_us`. Few runs bear on `routing_spread` or on the CPU optimizer's rates.
"""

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
