"""The flags of Megatron-LM, and of Megatron-DeepSpeed, its fork.

Source: megatron-core 0.21.0, training/arguments.py and core/transformer/transformer_config.py.
"""

import re
from dataclasses import replace

from autotune.frameworks.deepspeed import reader as deepspeed
from autotune.frameworks.export import present
from autotune.frameworks.torch.reader import settle_chunks
from autotune.frameworks.user_files.keys import (
    Config,
    Found,
    Key,
    Link,
    Raws,
    Tool,
    choice,
    companion,
    count,
    is_on,
    positive,
    switch,
    word,
    words,
)
from autotune.frameworks.user_files.sections import Raw, Value
from autotune.specs.inputs.settings import stated
from autotune.specs.settings.training import Layout

_PIPELINE = "pp virtual_stages stage_layers"
PIPELINE_WAYS = ("chunk_layers", "first_layers", "last_layers", "chunks")
_GROUP = re.compile(r"\(([^()]*)\)\*(\d{1,3})|(\w)\*(\d{1,3})")
_SHARDING = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_RECIPES = ("tensorwise", "delayed", "blockwise", "mxfp8")
_GRAPHS = {"none": "none", "local": "partial", "transformer_engine": "partial"}
_LONGEST_LAYOUT = 10_000


def _named(*choices: str) -> dict[str, str]:
    return dict(zip(choices, choices, strict=True))


def _chunks(raw: Raw) -> list[int]:
    """Returns the layers of each virtual stage in a layout such as Et*3|(tt|)*29,m|L."""
    layout = word(raw)
    while _GROUP.search(layout) and len(layout) < _LONGEST_LAYOUT:
        layout = _GROUP.sub(lambda m: (m[1] or m[3] or "") * int(m[2] or m[4]), layout, count=1)
    if not re.fullmatch(r"[EtmL,|\\]+", layout):
        raise ValueError(raw)
    return [stage.count("t") for stage in layout.split("|")]


def _settle_pipeline(found: Found) -> None:
    layers, pp = found.get("layers"), found.get("pp", 1)
    if "chunks" in found:
        settle_chunks(found)
    elif layers and pp > 1:
        # The embedding and the loss may each take the place of a layer.
        spare = [found.get("embedding_is_layer", 0), found.get("loss_is_layer", 0)]
        ends = [found.get("first_layers"), found.get("last_layers")]
        others = pp - sum(end is not None for end in ends)
        each = (layers + sum(spare) - sum(filter(None, ends))) // max(1, others)
        first, last = (end or each - less for end, less in zip(ends, spare, strict=True))
        split = [first, *[each] * (pp - 2), last]
        found["stage_layers"] = split if len(set(split)) > 1 else None
        if size := found.get("chunk_layers"):
            found["virtual_stages"] = max(1, each // size)


def pipeline(layout: Layout, layers: int, prediction_layers: int) -> Found:
    """Returns the simplest of Megatron's three ways to say which layers are on which stage."""
    counts = [len(chunk) for chunk in layout.chunk_layers(layers)]
    interleaved = layout.chunks_per_rank > 1
    unused = dict.fromkeys(PIPELINE_WAYS)
    if len(set(counts)) == 1:
        return unused | {"chunk_layers": counts[0] if interleaved else None}
    if not interleaved and len(set(counts[1:-1])) <= 1:
        return unused | {"first_layers": counts[0], "last_layers": counts[-1]}
    stages = "|".join(f"t*{count}" if count else "" for count in counts)
    return unused | {"chunks": f"E{stages}{'m' * prediction_layers}L"}


def _view(config: Config) -> Config:
    layout = Layout(**stated(Layout, config))
    return pipeline(layout, config["layers"], config.get("mtp_layers") or 0)


def _chunks_per_rank(config: Config, raws: Raws) -> Value:
    return config["virtual_stages"] if config["chunk_layers"] else None


def _chunk_layers(config: Config, raws: Raws) -> Value:
    return None if "num_virtual_stages_per_pipeline_rank" in raws else config["chunk_layers"]


def settle_layout(found: Found) -> None:
    _settle_pipeline(found)
    if found.get("tp", 1) == 1:  # where Megatron turns it off
        found["sequence_parallel"] = False
    if found.get("recompute") != "full" or found.get("recompute_method") != "block":
        found.pop("recompute_layers", None)
    if found.get("recompute") != "selective":
        found.pop("recompute_modules", None)
    if found.get("optimizer_groups", 1) > 1:
        found["shard_groups"] = found["optimizer_groups"]
    if found.get("dispatcher") == "flex":
        found["dispatcher"] = found.get("flex_backend", "deepep")


def _settle(found: Found) -> list[str]:
    settle_layout(found)
    if found.get("family") == "llama" and "hidden" in found:  # Megatron's own width for SwiGLU
        found.setdefault("ffn_hidden", int(4 * found["hidden"] * 2 / 3 / 64) * 64)
    if "expert_hidden" in found and found.get("experts", 1) > 1:
        found["ffn_hidden"] = found["expert_hidden"]
    if found.get("bias") == "none" and found.get("qkv_bias"):
        found["bias"] = "qkv"
    if found.get("rotary") or not found.get("learned_positions"):
        found["learned_positions"] = 0
    if found.get("experts", 1) == 1:
        found.pop("experts_per_token", None)
    return [] if found.get("model_is_named") else _shape_notes(found)


def _settle_fork(found: Found) -> list[str]:
    """BigScience's fork can weigh each embedding as a layer. Our rules for the fork cannot."""
    notes = _settle(found)
    if found.get("embedding_is_layer") and found.get("stage_layers"):
        ranks = found.get("ranks_per_node", 0) * found.get("nodes", 1)
        dp = ranks // (found.get("tp", 1) * found["pp"])
        found["unplanned"] = (
            f"its {found['layers']} layers and two embeddings fill {found['pp']} stages"
            f"{f', at dp {dp}' if dp else ''}. On Megatron-DeepSpeed, such uneven stages"
        )
    return notes


def _shape_notes(found: Found) -> list[str]:
    notes = [
        "vocab" not in found
        and "The vocabulary is the tokenizer's, which was not opened. Give its size with --vocab.",
        found.get("beyond_shape")
        and "Their model is no plain decoder, but is planned as one. Name it with --model.",
    ]
    return [*present(notes)]


def _recompute_method(config: Config, raws: Raws) -> Value:
    method = "block" if config.get("recompute_layers") else "uniform"
    return method if config["recompute"] == "full" else None


def _recomputed_layers(config: Config, raws: Raws) -> Value:
    return config.get("recompute_layers") or 1 if config["recompute"] == "full" else None


def _follows(key: Key, serves: str, is_possible: str) -> Key:
    """The same key, which is dropped from a layout in which that setting is off or 1."""

    def write(config: Config, raws: Raws) -> Value:
        assert key.write is not None
        possible = config[is_possible] is True or config[is_possible] > 1
        wanted = key.write(config, raws) if config.get(key.setting) is not None else None
        return (raws.get(key.names) if wanted is None else wanted) if possible else None

    return replace(key, write=write, serves=serves)


def _lacks_one_connection(old: Config, new: Config) -> bool:
    """Before Blackwell, Megatron asserts CUDA_DEVICE_MAX_CONNECTIONS=1 under tp and cp."""
    starts = old.get("tp", 1) * old.get("cp", 1) == 1 < new["tp"] * new["cp"]
    # Megatron-DeepSpeed asserts it under sequence parallelism alone.
    starts = starts or (new["sequence_parallel"] and not old.get("sequence_parallel"))
    return bool(starts and old.get("cuda_connections") != 1)


def _needs(old: Config, new: Config) -> Config:
    return {"cuda_connections": 1} if old["has_launch"] and _lacks_one_connection(old, new) else {}


def _cautions(old: Config, new: Config) -> tuple[str, ...]:
    is_left = not old["has_launch"] and _lacks_one_connection(old, new)
    return present([is_left and "Launch it with CUDA_DEVICE_MAX_CONNECTIONS=1."])


def _weighs_embeddings(raw: Raw) -> int | None:
    return 1 if "embedding" in word(raw) else None


def _limits(found: Found) -> Config:
    if not found.get("is_old_release"):
        return {}
    pins = {key: [found.get(key, 1)] for key in ("cp", "ep", "virtual_stages", "zero")}
    return pins | {
        "recompute": ["none", "full"],
        "recompute_layers": "all",
        "sequence_parallel": [False],
    }


def _uses_fsdp(raws: Raws) -> bool:
    return is_on(raws, "use_megatron_fsdp use_custom_fsdp")


_MODEL_KEYS = (
    count("num_layers", "layers"),
    count("hidden_size", "hidden"),
    count("ffn_hidden_size", "ffn_hidden"),
    count("moe_ffn_hidden_size", "expert_hidden"),
    count("num_attention_heads", "heads"),
    switch("group_query_attention", "kv_heads", 1),
    count("num_query_groups", "kv_heads", when=lambda raws: "group_query_attention" in raws),
    count("num_key_value_heads", "kv_heads"),
    count("kv_channels", "head_dim"),
    Key("vocab_file", "vocab", lambda raw: 50257 if "gpt2" in word(raw) else None),
    count("pad_vocab_size_to vocab_size padded_vocab_size", "vocab"),
    switch("swiglu", "family", "llama"),
    switch("untie_embeddings_and_output_weights", "tied_embeddings", False),
    switch("disable_bias_linear", "bias", "none"),
    switch("add_qkv_bias", "qkv_bias"),
    switch("qk_layernorm", "qk_norm"),
    count("max_position_embeddings", "learned_positions"),
    Key("position_embedding_type", "rotary", lambda raw: word(raw) != "learned_absolute"),
    switch("use_rotary_position_embeddings no_position_embedding", "rotary"),
    Key("window_size", "sliding_window", lambda raw: int(words(raw)[0].strip("(")) + 1),
    count("num_experts", "experts"),
    count("moe_router_topk topk", "experts_per_token"),
    Key(
        "multi_latent_attention moe_shared_expert_intermediate_size moe_latent_size spec "
        "is_hybrid_model hybrid_override_pattern hybrid_layer_pattern "
        "experimental_attention_variant",
        "beyond_shape",
        lambda raw: True,
    ),
    Key("moe_layer_freq", "beyond_shape", lambda raw: word(raw) != "1" or None),
    count("mtp_num_layers", "mtp_layers"),
    count("seq_length encoder_seq_length", "seq_len"),
)
_SHARED_KEYS = (
    count("micro_batch_size", "micro_batch"),
    count("global_batch_size", "global_batch"),
    switch("fp16", "precision", "fp16"),
    switch("bf16", "precision", "bf16"),
    count("tensor_model_parallel_size", "tp", usual=1),
    count("pipeline_model_parallel_size", "pp", usual=1),
    switch("sequence_parallel", "sequence_parallel", serves="tp"),
    companion(
        "distribute_saved_activations",
        "tp recompute sequence_parallel",
        lambda c: c["tp"] > 1 and c["recompute"] == "full" and not c["sequence_parallel"],
    ),
    switch("recompute_activations", "recompute", "selective", adds=False),
)
LAYOUT_KEYS = (
    *_SHARED_KEYS,
    Key("fp8_format", "precision", lambda raw: "fp8"),
    Key("fp4_format", "precision", lambda raw: "fp4"),
    Key("fp8_format", "fp8_recipe", lambda raw: "delayed"),
    choice("fp8_recipe", "fp8_recipe", _named(*_RECIPES), when=lambda raws: "fp8_format" in raws),
    choice("optimizer", "optimizer", {"adam": None, "muon": "muon", "dist_muon": "muon"}),
    choice("exp_avg_sq_dtype", "optimizer", {"fp32": None, "bf16": "adamw-bf16-moments"}),
    Key(
        "attention_backend",
        "attention",
        lambda raw: "eager" if raw in ("unfused", "local") else None,
    ),
    count("context_parallel_size", "cp", usual=1),
    count("expert_model_parallel_size", "ep", usual=1),
    count("expert_tensor_parallel_size", "expert_tp"),
    Key(
        "num_layers_per_virtual_pipeline_stage",
        "chunk_layers",
        positive,
        _chunk_layers,
        serves=_PIPELINE,
    ),
    Key(
        "num_virtual_stages_per_pipeline_rank",
        "virtual_stages",
        positive,
        _chunks_per_rank,
        adds=False,
        serves=_PIPELINE,
    ),
    count("decoder_first_pipeline_num_layers", "first_layers", serves=_PIPELINE),
    count("decoder_last_pipeline_num_layers", "last_layers", serves=_PIPELINE),
    Key(
        "pipeline_model_parallel_layout",
        "chunks",
        _chunks,
        lambda c, _: c["chunks"],
        serves=_PIPELINE,
    ),
    switch("account_for_embedding_in_pipeline_split", "embedding_is_layer", 1, serves=_PIPELINE),
    switch("account_for_loss_in_pipeline_split", "loss_is_layer", 1, serves=_PIPELINE),
    companion(
        "overlap_param_gather_with_optimizer_step",
        "virtual_stages zero",
        lambda c: c["virtual_stages"] > 1 and c["zero"],
    ),
    companion("microbatch_group_size_per_virtual_pipeline_stage", _PIPELINE, lambda c: False),
    switch("use_distributed_optimizer", "zero", 1, 2, 3),
    switch("use_torch_fsdp2", "zero", 3, 2, adds=False),
    switch("use_megatron_fsdp use_custom_fsdp", "zero", 3, 2, adds=False),
    choice("data_parallel_sharding_strategy", "zero", _SHARDING, when=_uses_fsdp),
    count("num_distributed_optimizer_instances", "optimizer_groups", usual=1, serves="dp_shard"),
    companion("overlap_param_gather", "zero", lambda config: config["zero"]),
    switch("optimizer_cpu_offload", "offload", "optimizer"),
    Key(
        "use_precision_aware_optimizer",
        "",
        lambda raw: None,
        lambda c, raws: (
            c["offload"] != "none" or (c["zero"] > 0 and "use_precision_aware_optimizer" in raws)
        ),
        usual=False,
        serves="offload zero",
    ),
    choice("recompute_granularity", "recompute", _named("selective", "full")),
    Key(
        "recompute_method",
        "recompute_method",
        word,
        _recompute_method,
        serves="recompute recompute_layers",
    ),
    Key(
        "recompute_num_layers",
        "recompute_layers",
        positive,
        _recomputed_layers,
        serves="recompute",
    ),
    Key(
        "recompute_modules",
        "recompute_modules",
        words,
        lambda c, raws: (
            c.get("recompute_modules") or raws.get("recompute_modules")
            if c["recompute"] == "selective"
            else None
        ),
        serves="recompute",
    ),
    switch("cross_entropy_loss_fusion", "fused_loss", "cross_entropy"),
    switch("grad_reduce_in_bf16", "grad_precision", "bf16"),
    switch("accumulate_allreduce_grads_in_fp32", "grad_precision", "fp32", adds=False),
    choice("flash_attention_version", "attention_kernel", {f"{n}": f"fa{n}" for n in (2, 3, 4)}),
    switch("overlap_grad_reduce", "dp_overlap"),
    _follows(switch("tp_comm_overlap", "tp_overlap"), "tp sequence_parallel", "sequence_parallel"),
    _follows(switch("overlap_moe_expert_parallel_comm", "ep_overlap"), "ep", "ep"),
    choice("cp_comm_type", "cp_mode", {"p2p": "ring", "a2a": "ulysses"}),
    choice("moe_token_dispatcher_type", "dispatcher", {"alltoall": None, "flex": "flex"}),
    choice("moe_flex_dispatcher_backend", "flex_backend", _named("deepep", "hybridep")),
    switch("moe_router_force_load_balancing", "routing", "balanced"),
    switch("enable_cuda_graph external_cuda_graph", "cuda_graphs", "partial", adds=False),
    choice("cuda_graph_impl", "cuda_graphs", _GRAPHS | {"full_iteration": "full"}),
    Key(
        "cuda_graph_scope",
        "cuda_graphs",
        lambda raw: "full" if raw == "full_iteration" else None,
    ),
    Key(
        "cpu_offloading_num_layers",
        "activation_offload",
        lambda raw: bool(positive(raw)) or None,
    ),
    switch("fine_grained_activation_offloading", "activation_offload", adds=False),
    # Releases from before 2022, and their forks, have only this.
    switch("checkpoint_activations", "recompute", "full", adds=False),
    switch("checkpoint_activations", "is_old_release"),
)
_UNMODELLED = (
    r"moe_expert_capacity_factor|moe_layer_recompute|fp[48]_param_gather|rampup_batch_size"
    r"|no_\w+_fusion|distribute_saved_activations|optimizer_offload_fraction|main_(grads|params)_dtype"
    r"|deterministic_mode|no_overlap_p2p_communication|window_attn_skip_freq|use_legacy_models"
    r"|first_last_layers_bf16|partition_activations"
)
_DEFAULTS = {"family": "gpt", "bias": "all", "tied_embeddings": True, "precision": "fp32"}
_DEFAULTS |= {"zero": 0, "recompute": "none", "accumulation": 1}

TOOL = Tool(
    title="Megatron",
    marks=r"(tensor|pipeline|expert)_model_parallel_size|num_attention_heads|train_(iters|samples)",
    defaults=_DEFAULTS | {"framework": "megatron", "dp_overlap": False, "fused_loss": "none"},
    switches=True,
    separator="-",
    keys=(*_MODEL_KEYS, *LAYOUT_KEYS),
    unmodelled=_UNMODELLED,
    suspects={"zero": r"ds_sequence_parallel_size|model_parallel_size|yaml_cfg"},
    varies=(
        "tp",
        "pp",
        "cp",
        "ep",
        "virtual_stages",
        "sequence_parallel",
        "expert_tp",
        "dp_shard",
        "recompute_layers",
    ),
    limits=_limits,
    settle=_settle,
    view=_view,
    needs=_needs,
    cautions=_cautions,
)
WITH_DEEPSPEED = replace(
    TOOL,
    title="Megatron-DeepSpeed",
    defaults=_DEFAULTS | {"framework": "megatron-deepspeed", "attention": "eager"},
    keys=(
        *_MODEL_KEYS,
        *_SHARED_KEYS,
        Key("pp_partition_method", "embedding_is_layer", _weighs_embeddings),
        Key("pp_partition_method", "loss_is_layer", _weighs_embeddings),
        switch(
            "use_flash_attn use_flash_attn_v1 use_flash_attn_v2 use_flash_attn_triton",
            "attention",
            "flash",
        ),
        count("moe_expert_parallel_size", "ep", adds=False),
        Key(
            "no_pipeline_parallel",
            "",
            lambda raw: None,
            lambda c, _: c["pp"] == 1,
            usual=False,
            serves="pp zero",
        ),
        replace(deepspeed.stage("zero_stage"), usual=None),
        switch("cpu_optimizer", "host_optimizer", serves="offload"),
        choice(
            "recompute_granularity",
            "recompute",
            {"selective": "selective", "full": "full"},
            adds=False,
        ),
        Key(
            "recompute_granularity",
            "",
            lambda raw: None,
            lambda c, _: "selective" if c["recompute"] == "selective" else None,
            serves="recompute",
        ),
        companion("recompute_method", "recompute", lambda config: False),
        companion("recompute_num_layers", "recompute", lambda config: False),
        switch("checkpoint_activations", "recompute", "full"),
        companion(
            "deepspeed_activation_checkpointing",
            "recompute",
            lambda c: c["recompute"] == "full",
            adds=True,
        ),
    ),
    varies=("tp", "pp", "sequence_parallel"),
    settle=_settle_fork,
    links=(Link("deepspeed_config", deepspeed.TOOL),),
    view=lambda config: {"host_optimizer": config["offload"] != "none"},
)
