"""These frameworks cannot be installed beside our torch, so their settings are held to values."""

import sys
from types import SimpleNamespace

import pytest

import autotune
from autotune.jobs.training.export import export_for
from tests.frameworks.configs import config_of


def gpt(framework, **layout):
    return config_of(model="gpt-4b", gpus=8, framework=framework, **layout)


def test_torchtitan_counts_its_batches_in_tokens_and_names_each_stage():
    layout = {"pp": 2, "virtual_stages": 2, "tp": 2, "zero": 2, "micro_batch": 2}
    job = {"model": "llama-3-8b", "gpus": 16, "seq_len": 4096, "global_batch": 64}

    export = export_for(config_of(**job, **layout, framework="torch"))

    parallelism, training = export.content["parallelism"], export.content["training"]
    assert training["num_tokens_per_microbatch_per_dp_rank"] == 8192
    assert training["num_tokens_per_train_step"] == 64 * 4096
    assert parallelism["data_parallel_shard_degree"] == 4
    assert parallelism["fsdp_reshard_after_forward"] == "never"
    assert parallelism["pipeline_parallel_schedule"] == "Interleaved1F1B"
    assert parallelism["num_pp_microbatches"] == 8
    parts = parallelism["pipeline_parallel_module_fqns_per_model_part"]
    assert [len(part) for part in parts] == [9, 8, 8, 10]
    assert (parts[0][0], parts[1][0], parts[3][-1]) == ("tok_embeddings", "layers.8", "lm_head")
    assert 'build_model_config("8B"' in export.files["torchtitan_recipe.py"]
    assert export.at("out").env["PYTHONPATH"] == "out"


def test_torchtitan_says_when_it_has_no_such_model():
    assert "no model of this kind" in export_for(gpt("torch", zero=3), "torchtitan").notes[0]


def test_colossalai_pipeline_takes_the_whole_replica_batch_at_once():
    layout = {"tp": 2, "pp": 2, "virtual_stages": 2, "zero": 1, "micro_batch": 4}

    content = export_for(gpt("colossalai", **layout, sequence_parallel=True)).content

    assert content["plugin"] == "HybridParallelPlugin"
    assert (content["batch_size"], content["gradient_accumulation"]) == (64, 1)
    expected = {"num_microbatches": 16, "pp_style": "interleaved", "num_model_chunks": 2}
    assert (expected | {"sequence_parallelism_mode": "split_gather"}).items() <= content[
        "arguments"
    ].items()


def test_colossalai_zero_3_is_gemini():
    content = export_for(gpt("colossalai", zero=3, offload="optimizer")).content

    arguments = content["arguments"]
    assert content["plugin"] == "GeminiPlugin"
    assert (arguments["offload_optim_frac"], arguments["offload_param_frac"]) == (1, 0)
    assert arguments["enable_gradient_accumulation"]


def test_colossalai_legacy_config_runs_as_python(monkeypatch):
    amp = SimpleNamespace(AMP_TYPE=SimpleNamespace(NAIVE="naive"))
    monkeypatch.setitem(sys.modules, "colossalai.legacy.amp", amp)
    export = export_for(gpt("colossalai", tp=8, tp_mode="2.5d", tp_depth=2, micro_batch=8))

    names = {}
    exec(export.files["colossalai_config.py"], names)

    assert {key: names[key] for key in export.content} == export.content
    assert names["parallel"] == {"pipeline": 1, "tensor": {"size": 8, "mode": "2.5d", "depth": 2}}
    assert (names["BATCH_SIZE"], names["gradient_accumulation"]) == (8, 16)
    assert any("trains in fp16" in note for note in export.notes)


def test_patrickstar_chunk_holds_the_largest_module():
    config = gpt("patrickstar", zero=3, offload="full", micro_batch=16)

    chunk = export_for(config).content["default_chunk_size"]

    assert 1 <= chunk / (config["vocab"] * config["hidden"]) < 2


def test_patrickstar_clips_gradients_as_the_other_targets_do():
    config = gpt("patrickstar", zero=3, offload="full", micro_batch=16)

    assert autotune.export(config)["gradient_clipping"] == 1


def test_colossalai_orders_its_ranks_as_they_were_planned():
    assert autotune.export(gpt("colossalai", pp=2))["arguments"]["dp_outside"] is False


def test_gemini_names_its_own_adam_even_without_offload():
    assert any("HybridAdam" in note for note in export_for(gpt("colossalai", zero=3)).notes)


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"model": "gpt-4b", "zero": 1, "precision": "fp32"}, "ZeRO trains in 16 bits only"),
        ({"model": "qwen3-30b-a3b", "tp": 8}, "4 KV heads do not split across 8 tensor ranks"),
        ({"model": "mistral-7b", "seq_len": 8192}, "would drop the model's sliding window"),
        ({"model": "mistral-7b", "tp": 2, "sequence_parallel": True}, "ignores sequence parallel"),
    ],
)
def test_colossalai_refuses_what_it_would_reject_or_ignore(values, reason):
    config = config_of(**values, gpus=8, framework="megatron")

    with pytest.raises(autotune.InvalidInput, match=reason):
        autotune.export(config, "colossalai")


def test_torchtitan_names_the_flash_attention_that_it_needs():
    export = export_for(config_of(model="llama-3-8b", gpus=8, framework="torch", zero=3))

    assert any("FlashAttention 3 on Hopper" in note for note in export.notes)
