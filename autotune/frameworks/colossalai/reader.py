"""What we export for PatrickStar, and for Colossal-AI: a Booster plugin or a legacy config."""

from autotune.frameworks.deepspeed import reader as deepspeed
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
    whole_number,
    word,
)

_MODES = {mode: mode for mode in ("1d", "2d", "2.5d", "3d")}


def _settle(found: Found) -> list[str]:
    """A pipeline cuts one batch of the loader into its micro-batches."""
    settle_chunks(found)
    found["accumulation"] = found.get("pipeline_batches") or found.get("loader_batches", 1)
    if "loader_batch" in found:
        found["micro_batch"] = found["loader_batch"] // found.get("pipeline_batches", 1)
    return []


def _view(config: Config) -> Config:
    size, passes = config["micro_batch"], config["accumulation"]
    if config["pp"] > 1:
        return {"loader_batch": size * passes, "loader_batches": 1, "pipeline_batches": passes}
    return {"loader_batch": size, "loader_batches": passes, "pipeline_batches": None}


def _fraction(name: str, *means: str) -> Key:
    return Key(
        f"arguments.offload_{name}_frac",
        "offload",
        lambda raw: means[0] if float(word(raw)) else None,
        lambda config, _: float(config["offload"] in means),
        adds=False,
    )


def _limits(found: Found) -> Config:
    """ZeRO-3 is another plugin, with other arguments."""
    return same_grid(found) | {"zero": [3] if found.get("zero") == 3 else [0, 1, 2]}


TOOL = Tool(
    title="Colossal-AI",
    marks=r"plugin|arguments\.\w+|parallel\.(tensor\.\w+|pipeline)",
    defaults={"framework": "colossalai", "zero": 0, "precision": "fp32"},
    keys=(
        count("seq_len", "seq_len"),
        count("batch_size", "loader_batch", serves="micro_batch accumulation"),
        count(
            "gradient_accumulation", "loader_batches", usual=1, serves="micro_batch accumulation"
        ),
        count(
            "arguments.num_microbatches num_micro_batches",
            "pipeline_batches",
            serves="micro_batch accumulation",
        ),
        Key(
            "arguments.enable_gradient_accumulation",
            "",
            lambda raw: None,
            lambda c, _: c["accumulation"] > 1,
            adds=False,
            serves="accumulation",
        ),
        switch("gradient_checkpointing model.checkpoint", "recompute", "full"),
        Key("fp16.mode", "precision", lambda raw: "fp16"),
        choice(
            "arguments.precision", "precision", {each: each for each in ("bf16", "fp16", "fp32")}
        ),
        choice(
            "arguments.enable_flash_attention", "attention", {"true": "flash", "false": "eager"}
        ),
        count("arguments.tp_size parallel.tensor.size", "tp"),
        choice("parallel.tensor.mode", "tp_mode", _MODES),
        count("parallel.tensor.depth", "tp_depth"),
        count("arguments.pp_size parallel.pipeline", "pp"),
        flag("arguments.enable_sequence_parallelism", "sequence_parallel"),
        count("arguments.num_model_chunks", "virtual_stages"),
        Key("arguments.num_layers_per_stage", "chunks", lambda raw: [*map(whole_number, raw)]),
        deepspeed.stage("arguments.zero_stage", adds=False),
        Key("plugin", "zero", lambda raw: 3 if raw == "GeminiPlugin" else None),
        switch("arguments.cpu_offload", "offload", "optimizer", adds=False),
        _fraction("optim", "optimizer", "full"),
        _fraction("param", "full"),
    ),
    limits=_limits,
    settle=_settle,
    view=_view,
)
PATRICKSTAR = Tool(
    title="PatrickStar",
    marks=r"default_chunk_size|release_after_init|client\..*",
    defaults={"framework": "patrickstar", "zero": 3, "offload": "full", "accumulation": 1},
    keys=(switch("fp16.enabled", "precision", "fp16"),),
)
