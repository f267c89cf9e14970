"""Random layouts that the rules pass, with settings that a default search leaves alone."""

import random

from autotune.errors import InvalidInput
from autotune.frameworks.profile import framework
from autotune.jobs.training.job import resolve_job
from autotune.jobs.training.layout import layout_from
from autotune.jobs.training.rules import needs_porting, refusal

SOMETIMES = {
    "implementation": ["native", "transformers"],
    "fused_loss": ["none", "cross_entropy", "linear_cross_entropy"],
    "attention_kernel": ["sdpa", "fa2", "fa3", "fa4"],
    "compile": [True],
    "grad_precision": ["fp32", "bf16"],
    "cp_mode": ["ring", "ulysses"],
    "fp8_recipe": ["tensorwise", "delayed", "rowwise", "blockwise", "mxfp8"],
    "cuda_graphs": ["none", "partial", "full"],
    "recompute_modules": ["mlp", "layernorm,moe_act", "mla_up_proj", "moe", "per_op"],
    "activation_offload": [True],
    "dispatcher": ["deepep", "hybridep"],
    "routing": ["balanced"],
    "tp_overlap": [True],
    "dp_overlap": [True, False],
    "ep_overlap": [True],
    "expert_tp": [1, 1, 2],
    "dp_shard": [2, 4, 8],
    "recompute_layers": [1, 2, 4],
}
JOBS = [
    *[{}] * 6,
    *({"precision": each} for each in ("fp16", "fp32", "fp8", "fp4")),
    *({"optimizer": each} for each in ("adamw-bf16", "adamw-bf16-moments", "adamw-8bit", "muon")),
    {"lora_rank": 8, "weight_bits": 4},
    {"lora_rank": 8, "weight_bits": 32},
    {"mtp_layers": 1},
]
USUAL = {"tp": [1, 1, 2, 8], "pp": [1, 1, 2, 4], "cp": [1, 1, 2], "zero": [0, 1, 2, 3]}
USUAL |= {
    "recompute": ["none", "selective", "full"],
    "offload": [*["none"] * 4, "optimizer", "full"],
}


def valid_configs(model, name, count, seed=0, **pins):
    """Yields up to `count` configs of a model on a framework, on 32 GPUs."""
    pick, offered = random.Random(seed), framework(name).runs
    cluster = {"model": model, "gpus": 32, "global_batch": 128}
    jobs = [
        resolve_job(cluster | job | {"gpu": gpu}, detect=False)
        for job in JOBS
        for gpu in (["b200"] if job.get("precision") == "fp4" else ["h100-80gb", "b200"])
    ]
    jobs = [job for job in jobs if not needs_porting(job, name)]
    for _ in range(count * 100 * bool(jobs)):
        job = pick.choice(jobs)
        values = {
            key: pick.choice([v for v in each if v in offered.get(key, each)] or offered[key])
            for key, each in USUAL.items()
        }
        values |= {
            key: pick.choice(each) for key, each in SOMETIMES.items() if pick.random() < 0.15
        }
        values["sequence_parallel"] = values["tp"] > 1 and pick.random() < 0.7
        values["virtual_stages"] = pick.choice([1, 2, 3]) if values["pp"] > 1 else 1
        values["ep"] = pick.choice([1, 2, 8]) if job.architecture.experts > 1 else 1
        try:
            layout = layout_from(values | pins | {"framework": name}, job)
        except InvalidInput:
            continue
        if not refusal(job, layout):
            yield job.config | layout.settings()
            if not (count := count - 1):
                return
