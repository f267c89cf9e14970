import random
from dataclasses import fields
from itertools import takewhile

import pytest
import torch
import torch.nn.functional as F

import autotune
from autotune.jobs.training.export import export_for
from autotune.jobs.training.job import resolve_job
from autotune.jobs.training.space import layouts, load_space
from tests.frameworks.configs import config_of, options_of

megatron = pytest.importorskip("megatron.core.transformer.transformer_config")

# Flags whose fields have other names, as in megatron/training/argument_utils.py.
RENAMED = {
    "num_experts": "num_moe_experts",
    "decoder_first_pipeline_num_layers": "num_layers_in_first_pipeline_stage",
    "decoder_last_pipeline_num_layers": "num_layers_in_last_pipeline_stage",
    "fp8_format": "fp8",
    "norm_epsilon": "layernorm_epsilon",
    "swiglu": "gated_linear_unit",
    "te_rng_tracker": "use_te_rng_tracker",
    "cuda_graph_modules": "cuda_graph_scope",  # its name in Megatron Core 0.16
}
# Flags of the training script, which the model's config does not hold.
OF_THE_SCRIPT = {
    *["micro_batch_size", "global_batch_size", "seq_length", "max_position_embeddings"],
    *["untie_embeddings_and_output_weights", "group_query_attention", "position_embedding_type"],
    *["use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather"],
    *["optimizer_cpu_offload", "use_precision_aware_optimizer"],
    *["rotary_base", "no_create_attention_mask_in_dataloader"],
}


def core_config(words):
    options = {RENAMED.get(k, k): v for k, v in options_of(words).items() if k not in OF_THE_SCRIPT}
    for flag in {"--recompute-modules", "--cuda-graph-modules"} & set(words):  # these take lists
        name, rest = flag[2:].replace("-", "_"), words[words.index(flag) + 1 :]
        options[RENAMED.get(name, name)] = list(takewhile(lambda word: word[0] != "-", rest))
    options["add_bias_linear"] = not options.pop("disable_bias_linear", False)
    options["activation_func"] = F.silu if "gated_linear_unit" in options else F.gelu
    if per_chunk := options.pop("num_layers_per_virtual_pipeline_stage", None):
        per_rank = options["num_layers"] // options["pipeline_model_parallel_size"]
        options["virtual_pipeline_model_parallel_size"] = per_rank // per_chunk
    assert set(options) <= {field.name for field in fields(megatron.TransformerConfig)}
    return megatron.TransformerConfig(**options, pipeline_dtype=torch.bfloat16)


def layers_built(core):
    from megatron.core.transformer.transformer_block import get_num_layers_to_build

    if layout := core.pipeline_model_parallel_layout:
        return [sum(kind.name == "decoder" for c in rank for kind in c) for rank in layout.layout]
    chunks = core.virtual_pipeline_model_parallel_size
    return [
        sum(get_num_layers_to_build(core, c, rank) for c in (range(chunks) if chunks else [None]))
        for rank in range(core.pipeline_model_parallel_size)
    ]


@pytest.mark.parametrize(
    "values",
    [
        {"model": "gpt-10b", "gpus": 16, "attention": "eager"},
        {"model": "qwen2.5-7b", "gpus": 16, "seq_len": 8192, "precision": "fp16"},
        {"model": "qwen3-30b-a3b", "gpus": 16},
    ],
    ids=lambda values: values["model"],
)
def test_megatron_core_takes_the_flags_and_builds_the_planned_stages(values):
    job = resolve_job(values | {"global_batch": 32}, detect=False)
    # Only later releases recompute under ep_overlap, and the contract tests check those.
    found = layouts(job, load_space(), {"framework": "megatron", "ep_overlap": False})[0]
    for layout in random.Random(0).sample(found, 60):
        core = core_config(export_for(job.config | layout.settings()).content)

        planned = layout.stage_layers or [job.shape.layers // layout.pp] * layout.pp
        assert layers_built(core) == list(planned)
        assert core.tensor_model_parallel_size == layout.tp
        assert core.context_parallel_size == layout.cp
        assert core.expert_model_parallel_size == layout.ep
        assert core.sequence_parallel == layout.sequence_parallel
        assert (core.virtual_pipeline_model_parallel_size or 1) == layout.virtual_stages
        assert (core.recompute_granularity or "none") == layout.recompute
        assert core.num_query_groups == job.shape.kv_heads


def test_deepseek_is_exported_with_folded_experts_and_uneven_virtual_stages():
    layout = {"tp": 2, "pp": 4, "virtual_stages": 4, "ep": 64, "expert_tp": 1, "zero": 1}
    layout |= {"stage_layers": [16, 16, 16, 13], "sequence_parallel": True, "micro_batch": 1}
    config = config_of(model="deepseek-v3", gpus=256, framework="megatron", **layout)
    options = {RENAMED.get(k, k): v for k, v in options_of(autotune.export(config)).items()}
    options["moe_layer_freq"] = eval(options["moe_layer_freq"])  # as Megatron's parser does
    known = {field.name for field in fields(megatron.MLATransformerConfig)}

    core = megatron.MLATransformerConfig(
        **{key: value for key, value in options.items() if key in known},
        add_bias_linear=False,
        pipeline_dtype=torch.bfloat16,
    )

    assert options.keys() - known <= {*OF_THE_SCRIPT, "disable_bias_linear"}
    assert layers_built(core) == [16, 16, 16, 13]
    assert core.virtual_pipeline_model_parallel_size == 4
    assert (core.expert_model_parallel_size, core.expert_tensor_parallel_size) == (64, 1)
    assert (core.q_lora_rank, core.kv_lora_rank, core.ffn_hidden_size) == (1536, 512, 18432)
    assert (core.moe_layer_freq[2:4], core.moe_shared_expert_intermediate_size) == ([0, 1], 2048)


def test_irregular_split_becomes_a_pipeline_layout():
    split = [15, 18, 17, 14]
    config = config_of(model="gpt-4b", gpus=8, framework="megatron", pp=4, stage_layers=split)

    assert layers_built(core_config(export_for(config).content)) == split


def test_tensor_parallel_launch_sets_the_variable_that_megatron_asserts():
    export = export_for(config_of(model="gpt-4b", gpus=8, framework="megatron", tp=2))

    assert export.env["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"
    assert "--mock-data" in export.argv
    assert "--mock-data" not in export.content


def test_megatron_deepspeed_flags_agree_with_their_json():
    layout = {"tp": 2, "pp": 2, "zero": 1, "micro_batch": 4, "recompute": "full"}
    export = export_for(config_of(model="gpt-4b", gpus=8, framework="megatron-deepspeed", **layout))

    options, settings = options_of(export.content["args"]), export.content["deepspeed_config"]

    assert options["global_batch_size"] == settings["train_batch_size"] == 128
    assert options["micro_batch_size"] == settings["train_micro_batch_size_per_gpu"] == 4
    assert options["zero_stage"] == settings["zero_optimization"]["stage"] == 1
    assert settings["gradient_accumulation_steps"] == 16
    assert options["deepspeed_config"] in export.files
    assert "tensor_parallel" not in settings


def test_prediction_layers_follow_the_last_stages_own_layers():
    layout = {"pp": 4, "stage_layers": [14, 16, 15, 16], "ep": 8, "mtp_layers": 1}

    words = autotune.export(config_of(model="deepseek-v3", gpus=32, framework="megatron", **layout))

    assert options_of(words)["pipeline_model_parallel_layout"] == "Et*14|t*16|t*15|t*16mL"


def test_tp_above_the_kv_heads_keeps_the_models_own_kv_heads():
    config = config_of(model="qwen3-32b", gpus=16, framework="megatron", tp=16)

    core = core_config(autotune.export(config))

    assert (core.num_query_groups, core.tensor_model_parallel_size) == (8, 16)
    with pytest.raises(
        autotune.InvalidInput, match="8 KV heads do not split across 16 tensor ranks"
    ):
        autotune.export(config, "megatron-deepspeed")


def test_megatron_builds_no_attention_mask_in_its_data_loader():
    config = config_of(model="llama-3.1-8b", gpus=8, framework="megatron", seq_len=131072)

    assert "--no-create-attention-mask-in-dataloader" in autotune.export(config)


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"model": "mixtral-8x7b"}, "experts do not start"),
        ({"model": "gpt-4b", "precision": "fp32"}, "flash attention needs 16 bits"),
    ],
)
def test_megatron_deepspeed_refuses_what_it_cannot_start(values, reason):
    config = config_of(**values, gpus=8, framework="megatron")

    with pytest.raises(autotune.InvalidInput, match=reason):
        autotune.export(config, "megatron-deepspeed")
