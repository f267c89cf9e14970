import json
from pathlib import Path

import pytest

from autotune import InvalidInput
from autotune.specs.models.execution import Execution, Split, Tokens
from autotune.specs.models.resolve import model_of_config, resolve_model

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 12,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "intermediate_size": 512,
    "vocab_size": 100,
}
MOE = LLAMA | {"model_type": "glm4_moe", "num_key_value_heads": 4, "moe_intermediate_size": 128}
FP4 = {"num_bits": 4, "type": "float", "group_size": 16}


def quantised(quantization, config=LLAMA):
    return resolve_model({"model": config | {"quantization_config": quantization}})


def weight_bytes(model, precision=None, tp=1):
    precision = precision or model.weight_precision
    served = model.served_in(precision)
    run = Execution(split=Split(tp=tp), precision=precision, trains=False)
    return sum(block.weight_bytes(run) for block in served.blocks) + served.table_bytes(run)


def left_wide(model, layer):
    block = model.served_in(model.weight_precision).blocks[layer]
    return [each.name for each in block.linears if each.stored == "wide"]


@pytest.mark.parametrize(
    ("quantization", "precision", "each_weight"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, "int4", 0.5 + 2.5 / 128),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, "int4", 0.5 + 2.5 / 32),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, "int8", 1),
        ({"quant_method": "fbgemm_fp8"}, "fp8", 1),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8", 1 + 4 / 128**2),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "int8", 1),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "int4", 0.5 + 4 / 64),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4", 0.5 + 1 / 16),
        ({"config_groups": {"a": {"weights": {"num_bits": 8, "type": "float"}}}}, "fp8", 1),
        ({"config_groups": {"a": {"weights": FP4}}}, "nvfp4", 0.5 + 1 / 16),
        ({"config_groups": {"a": {"weights": FP4 | {"group_size": 32}}}}, "mxfp4", 0.5 + 1 / 32),
        ({"global_quant_config": {"weight": {"dtype": "fp4"}}}, "mxfp4", 0.5 + 1 / 32),
    ],
)
def test_checkpoint_has_its_width_with_the_scales(quantization, precision, each_weight):
    model = quantised(quantization)
    narrow = 12 * (4 * 256 * 256 + 3 * 256 * 512)

    assert model.weight_precision == precision
    assert weight_bytes(model) == pytest.approx(
        narrow * each_weight + 2 * (model.architecture.parameters - narrow)
    )


@pytest.mark.parametrize(
    ("pattern", "in_layer_1", "in_layer_11"),
    [
        ("lm_head", [], []),
        ("model.layers.1", ["q", "k", "v", "o", "gate", "up", "down"], []),
        ("model.layers.1.mlp.down_proj", ["down"], []),
        ("model.layers.1.self_attn*", ["q", "k", "v", "o"], []),
        ("model.layers.*.self_attn", ["q", "k", "v", "o"], ["q", "k", "v", "o"]),
        ("re:.*layers\\.11\\..*[qo]_proj$", [], ["q", "o"]),
        ("o_proj", ["o"], ["o"]),
        ("layers.*.mlp.up_proj", ["up"], ["up"]),
        ("model.layers.1.self_attn.", ["q", "k", "v", "o"], []),
        (".*down_proj", ["down"], ["down"]),
        ("language_model.model.layers.1.mlp.up_proj", ["up"], []),
        ("vision_model.model.layers.1.self_attn.q_proj", [], []),
        ("model.layers.1.mlp.gate", [], []),
    ],
)
def test_modules_that_a_checkpoint_names_stay_wide(pattern, in_layer_1, in_layer_11):
    model = quantised({"quant_method": "fp8", "modules_to_not_convert": [pattern]})

    assert (left_wide(model, 1), left_wide(model, 11)) == (in_layer_1, in_layer_11)


def test_shared_experts_stay_wide_beside_narrow_routed_ones():
    ignore = ["re:.*shared_experts.*"]
    model = quantised({"config_groups": {"a": {"weights": FP4}}, "ignore": ignore}, MOE)

    assert left_wide(model, 0) == []
    assert left_wide(model, 1) == ["gate", "up", "down", "router"]


def test_each_matmul_of_a_mixed_checkpoint_has_its_own_precision():
    layers = {
        "model.layers.1.self_attn.o_proj": {"quant_algo": "FP8"},
        **{f"model.layers.{n}.mlp.experts": {"quant_algo": "NVFP4"} for n in range(12)},
    }
    model = quantised({"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}, MOE)

    block, run = model.served_in("nvfp4").blocks[1], Execution(precision="nvfp4", trains=False)
    products = [e for e in block.operations(run, Tokens(8, 0, 8)) if hasattr(e, "frozen")]

    assert model.weight_precision == "nvfp4"
    assert [each.precision for each in products] == ["bf16", "fp8", "bf16", "bf16", "bf16", "nvfp4"]


def test_405b_in_fp8_holds_its_attention_and_its_outer_layers_wide():
    """Meta's checkpoint narrows the MLPs alone, and of those not the first or the last."""
    wide = [f"model.layers.{n}.self_attn.{each}_proj" for n in range(126) for each in "qkvo"]
    wide += [f"model.layers.{n}.mlp.{e}_proj" for n in (0, 125) for e in ("gate", "up", "down")]
    sizes = {"num_hidden_layers": 126, "hidden_size": 16384, "num_attention_heads": 128}
    sizes |= {"num_key_value_heads": 8, "intermediate_size": 53248, "vocab_size": 128256}

    model = quantised({"quant_method": "fbgemm_fp8", "modules_to_not_convert": wide}, LLAMA | sizes)

    assert weight_bytes(model, tp=8) / 2**30 == pytest.approx(57.75, rel=0.025)


@pytest.mark.parametrize(
    ("folder", "precision", "cache", "block"),
    [
        ("llama-3.1-70b-fp8", "fp8", "fp8", 0),
        ("qwen3-235b-a22b-nvfp4", "nvfp4", "fp8", 0),
        ("qwen3-235b-a22b-fp8", "fp8", None, 128),
        ("gpt-oss-120b", "mxfp4", None, 0),
    ],
)
def test_published_checkpoint_is_read_as_its_preset_and_again_from_a_stored_config(
    shared, folder, precision, cache, block
):
    model = resolve_model({"model": shared / "hf-configs/recent" / folder})
    stored = json.loads(json.dumps(model.config() | {"evidence": model.evidence()}))

    for same in (model, model_of_config(stored), resolve_model({"model": folder})):
        assert (same.weight_precision, same.fp8_block) == (precision, block)
        assert same.quantisation.cache_precision == cache
        assert weight_bytes(same) == weight_bytes(model)


def test_precision_asked_of_a_wide_model_leaves_tables_and_routers_wide():
    model = resolve_model({"model": "qwen3-30b-a3b"})
    wide = 2 * 151936 * 2048 + 48 * (2048 * 128 + 2 * 2048 + 2 * 128) + 2048

    assert weight_bytes(model, "fp8") == model.architecture.parameters + wide


def test_mxfp4_narrows_the_experts_alone():
    model = resolve_model({"model": "qwen3-30b-a3b"})
    experts = 48 * 128 * 3 * 2048 * 768

    saved = weight_bytes(model, "bf16") - weight_bytes(model, "mxfp4")

    assert saved == experts * (2 - 17 / 32)


def test_checkpoint_that_quantises_only_its_cache_has_wide_weights():
    Path("config.json").write_text(json.dumps(LLAMA))
    beside = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    Path("hf_quant_config.json").write_text(json.dumps(beside))

    model = resolve_model({"model": "."})

    assert (model.weight_precision, model.quantisation.cache_precision) == (None, "fp8")


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "gptq", "bits": 3}, "gptq, 3 bits"),
        ({"quant_method": "aqlm"}, "aqlm, unknown bits"),
        ({"quant_method": "awq", "bits": 4, "group_size": "many"}, "whole number"),
        ({"quant_method": "fp8", "ignore": ["re:(open"]}, "is not valid"),
    ],
)
def test_quantisation_that_would_need_a_guess_is_refused(quantization, message):
    with pytest.raises(InvalidInput, match=message):
        weight_bytes(quantised(quantization))
