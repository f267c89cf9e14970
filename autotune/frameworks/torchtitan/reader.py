"""A torchtitan recipe, as we export it. Its grid is spread over code, so a search keeps that."""

from autotune.frameworks.torch.fsdp import mesh, settle_mesh
from autotune.frameworks.torch.reader import same_grid, settle_chunks
from autotune.frameworks.user_files.keys import (
    Config,
    Found,
    Key,
    Tool,
    choice,
    count,
    flag,
    switch,
    truth,
)

_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def _settle_recipe(found: Found) -> list[str]:
    settle_chunks(found)
    if seq_len := found.get("seq_len"):
        for key, tokens in (("micro_batch", "micro_tokens"), ("global_batch", "step_tokens")):
            found |= {key: found[tokens] // seq_len} if tokens in found else {}
    # With nothing to shard over, FSDP is plain data parallelism.
    if found.get("mesh_shards") == 1 and found.get("zero") == 2:
        ranks = found.get("cp", 1) * found.get("ep", 1)
        found["zero"] = 2 if ranks > 1 or found.get("offload") == "full" else 0
    return settle_mesh(found)


def _view_recipe(config: Config) -> Config:
    return {
        **mesh(config),
        "micro_tokens": config["micro_batch"] * config["seq_len"],
        "step_tokens": config["global_batch"] * config["seq_len"],
    }


_REMAT = {
    "None": "none",
    "DefaultActivationRematConfig": "selective",
    "FullActivationRematConfig": "full",
}
TOOL = Tool(
    title="torchtitan",
    marks=r"\w+_parallel_(\w+_)?degree|num_tokens_per_\w+",
    defaults={"framework": "torch", "implementation": "native"},
    keys=(
        count("max_context_length", "seq_len"),
        count("num_tokens_per_microbatch_per_dp_rank", "micro_tokens", serves="micro_batch"),
        count("num_tokens_per_train_step", "step_tokens", serves="global_batch"),
        count("num_pp_microbatches", "accumulation", serves="micro_batch"),
        choice("mixed_precision_param", "precision", _DTYPES),
        choice("dtype", "optimizer", {"bfloat16": "adamw-bf16", "float32": None}),
        choice("moment_dtype", "optimizer", {"bfloat16": "adamw-bf16-moments"}),
        count("data_parallel_replicate_degree", "mesh_replicas", serves="zero gpus"),
        count("data_parallel_shard_degree", "mesh_shards", serves="zero gpus"),
        choice("fsdp_reshard_after_forward", "zero", {"always": 3, "never": 2, "default": 3}),
        Key(
            "fsdp_reshard_after_forward",
            "",
            lambda raw: None,
            lambda c, _: "always" if c["zero"] == 3 else "never",
            serves="zero",
        ),
        count("tensor_parallel_degree", "tp"),
        count("pipeline_parallel_degree", "pp"),
        count("context_parallel_degree", "cp"),
        count("expert_parallel_degree", "ep"),
        flag("enable_sequence_parallel", "sequence_parallel"),
        Key(
            "pipeline_parallel_module_fqns_per_model_part",
            "chunks",
            lambda raw: [part.count("layers.") for part in raw],
        ),
        switch("enable_cpu_offload", "offload", "full"),
        Key(
            "disable_cuda_graphs",
            "cuda_graphs",
            lambda raw: "none" if truth(raw) else None,
            lambda c, _: c["cuda_graphs"] == "none",
            serves="offload",
        ),
        choice("activation_remat", "recompute", _REMAT),
    ),
    # Which class recomputes is a matter of the recipe's imports.
    limits=lambda found: same_grid(found) | {"recompute": [found.get("recompute", "none")]},
    settle=_settle_recipe,
    view=_view_recipe,
)
