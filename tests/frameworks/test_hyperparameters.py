"""A target that builds the model gives it the mathematics of its config.json, or refuses."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import autotune
from autotune.specs.inputs.files import package_data
from autotune.specs.models.resolve import presets
from tests.frameworks.configs import config_of, hub_model, options_of

DATA = package_data("frameworks", "hyperparameters.yaml")
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 8192
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def config_for(model, **values):
    return config_of(model=model, gpus=2, global_batch=2, framework="megatron", **values)


def tiny(model_type="llama", **keys):
    return config_for(hub_model(model_type, **{"num_key_value_heads": 4} | keys))


def flags_of(config, target="megatron"):
    content = autotune.export(config, target)
    return options_of(content if target == "megatron" else content["args"])


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"rope_theta": 500000.0, "rope_scaling": LLAMA3, "max_position_embeddings": 131072},
        {"rope_parameters": LLAMA3 | {"rope_theta": 1e6}, "max_position_embeddings": 131072},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_scaling": {"type": "dynamic", "factor": 4.0}},
        {"rope_scaling": YARN},
        {"rope_scaling": YARN | {"attention_factor": 1.3, "beta_fast": 4, "truncate": False}},
    ],
)
def test_megatron_rotates_by_the_same_angles_as_transformers(keys, monkeypatch):
    embeddings = pytest.importorskip("megatron.core.models.common.embeddings")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    flags = flags_of(tiny(hidden_size=512, **keys))
    theirs = LlamaRotaryEmbedding(AutoConfig.from_pretrained("."))
    shared = {"kv_channels": 64, "rotary_percent": 1.0, "rotary_base": flags["rotary_base"]}

    if flags["position_embedding_type"] == "yarn":
        angles, scale = embeddings.YarnRotaryEmbedding(
            **shared,
            scaling_factor=flags["rotary_scaling_factor"],
            original_max_position_embeddings=flags["yarn_original_max_position_embeddings"],
            beta_fast=flags["yarn_beta_fast"],
            beta_slow=flags["yarn_beta_slow"],
            mscale=flags.get("mscale", 1.0),
            correction_range_round_to_int="no_yarn_correction_range_round_to_int" not in flags,
        )(128)
    else:
        angles, scale = (
            embeddings.RotaryEmbedding(
                **shared,
                seq_len_interpolation_factor=flags.get("rotary_seq_len_interpolation_factor"),
                rope_scaling="use_rope_scaling" in flags,
                rope_scaling_factor=flags.get("rope_scaling_factor", 8.0),
            )(128),
            1,
        )

    _, sin = theirs(torch.zeros(1), torch.arange(128)[None])
    torch.testing.assert_close(scale * angles.squeeze().sin(), sin[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "keys", "expected"),
    [
        ("llama", {}, {"norm_epsilon": 1e-6, "rotary_base": 10000, "hidden_dropout": 0}),
        ("llama", {"rms_norm_eps": 3e-5}, {"norm_epsilon": 3e-5}),
        ("llama", {"attention_dropout": 0.2}, {"attention_dropout": 0.2}),
        ("llama", {"initializer_range": 0.01}, {"init_method_std": 0.01}),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"disable_bias_linear": None}),
        ("llama", {"tie_word_embeddings": True}, {"untie_embeddings_and_output_weights": None}),
        ("mistral", {"sliding_window": 16}, {"window_size": "15,0"}),
        ("phi3", {"partial_rotary_factor": 0.75}, {"rotary_percent": 0.75}),
        ("smollm3", {}, {"no_rope_freq": "[0,0,0,1]", "rotary_base": 2000000}),
        ("qwen2", {"sliding_window": 16}, {"add_qkv_bias": True, "window_size": None}),
        (
            "qwen3",
            {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 3},
            {"qk_layernorm": True, "window_size": "15,0", "window_attn_skip_freq": "[0,0,0,1]"},
        ),
        ("qwen3_moe", EXPERTS, {"moe_router_pre_softmax": True, "moe_aux_loss_coeff": 0.001}),
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}, {"moe_router_pre_softmax": None}),
        ("mixtral", {"router_jitter_noise": 0.01}, {"moe_input_jitter_eps": 0.01}),
        ("gpt2", {"attn_pdrop": 0}, {"attention_dropout": 0, "hidden_dropout": 0.1}),
        (
            "gpt_neox",
            {"use_parallel_residual": False, "rotary_emb_base": 5000},
            {"rotary_percent": 0.25, "rotary_base": 5000, "no_bias_gelu_fusion": True},
        ),
    ],
)
def test_megatron_carries_a_setting_over(model_type, keys, expected):
    flags = flags_of(tiny(model_type, **keys))

    assert {name: flags.get(name) for name in expected} == expected


@pytest.mark.parametrize("target", ["megatron", "megatron-deepspeed", "torchtitan"])
@pytest.mark.parametrize(
    ("model_type", "keys", "reason"),
    [
        ("llama", {"hidden_act": "relu"}, "gated relu activation"),
        ("llama", {"mlp_bias": True}, "biases in its MLP layers"),
        ("phi3", {"rope_scaling": {"type": "longrope"}}, "longrope rotary scaling"),
        ("granite", {"residual_multiplier": 0.22}, "a residual multiplier"),
        ("gemma", {"head_dim": 8}, "embeddings scaled"),
        ("gemma2", {"head_dim": 8}, "soft-capped logits"),
    ],
)
def test_every_target_refuses_a_model_that_it_would_change(target, model_type, keys, reason):
    with pytest.raises(autotune.InvalidInput, match=f"{reason}.*would not build"):
        autotune.export(tiny(model_type, **keys), target)


@pytest.mark.parametrize(
    ("model_type", "keys", "reason"),
    [
        ("llama", {"attention_bias": True}, "biases in its qkv and output layers"),
        ("llama", {"rope_scaling": LLAMA3 | {"high_freq_factor": 2}}, "high_freq_factor 4"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.5}}, "whole number"),
        ("llama", {"rope_theta": "large"}, "rope_theta must be a number"),
        ("mixtral", {"num_experts_per_tok": 1}, "one expert of weight 1"),
        ("gpt2", {"embd_pdrop": 0}, "embedding dropout"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scaled by the layer"),
        ("gpt_neox", {}, "side by side"),
        ("falcon", {}, "side by side"),
        ("bloom", {}, "ALiBi"),
        ("opt", {}, "relu activation"),
        ("olmo2", {}, "norms after attention"),
    ],
)
def test_megatron_refuses_what_it_has_no_flag_for(model_type, keys, reason):
    with pytest.raises(autotune.InvalidInput, match=reason):
        autotune.export(tiny(model_type, **keys))


def test_megatron_deepspeed_carries_the_base_and_epsilon_and_refuses_scaling():
    flags = flags_of(config_for("llama-3-8b"), "megatron-deepspeed")

    assert (flags["rotary_position_embeddings_theta"], flags["layernorm_epsilon"]) == (5e5, 1e-5)
    with pytest.raises(autotune.InvalidInput, match="llama3 rotary scaling"):
        flags_of(config_for("llama-3.1-8b"), "megatron-deepspeed")


@pytest.mark.parametrize(
    ("model", "theta", "scaling", "epsilon"),
    [
        ("llama-3-8b", 5e5, "none", 1e-5),
        ("llama-3.2-1b", 5e5, "llama", 1e-5),
        ("llama-7b", 1e4, "none", 1e-6),
        ("qwen3-235b-a22b", 1e6, "none", 1e-6),
    ],
)
def test_torchtitan_recipe_replaces_the_settings_of_its_flavor(model, theta, scaling, epsilon, cli):
    """torchtitan does not import beside our torch, so the recipe runs on a mock of it."""
    job = ["--model", model, "--gpu", "h100-80gb", "--gpus", 128, "--framework", "torch"]
    cli("search", *job, "--tp", 1, "--pp", 1, "--cp", 1, "--zero", 3, "--study", "s")
    cli("export", "s", "--to", "torchtitan", "--output", "run")
    module, part = MagicMock(), SimpleNamespace()
    module.build_model_config().traverse.return_value = [(None, part, None, None)]
    names = {"__builtins__": {"__import__": lambda *args: module}}

    exec(Path("run/torchtitan_recipe.py").read_text(), names)
    names["build_model"](seq_len=8, attn_backend="varlen", parallelism=module)

    assert (part.theta, part.scaling, part.eps) == (theta, scaling, epsilon)


def test_built_in_workload_is_not_launched_as_a_model_that_it_is_not(cli):
    job = ["--model", hub_model("gemma", num_key_value_heads=4), "--gpu", "h100-80gb", "--gpus", 2]
    cli("search", *job, "--framework", "megatron", "--tp", 2, "--study", "s")

    shown = " ".join(cli("export", "s", "--to", "torch").stdout.split())

    assert "That leaves out" in shown
    assert "train.py --config" in shown


def test_search_answers_although_its_winner_cannot_be_exported(cli):
    job = ["--model", hub_model("bloom"), "--gpu", "h100-80gb", "--gpus", 2, "--study", "s"]

    results = [cli("search", *job, "--framework", "megatron")]
    results += [cli(command, "s") for command in ("show", "report", "export")]

    assert [result.exit_code for result in results] == [0, 0, 0, 2]
    assert "ALiBi" in results[-1].stderr


def test_changed_model_keeps_the_settings_that_the_shape_keys_leave_alone():
    name = hub_model(rope_theta=123456)

    assert flags_of(config_for(name, layers=2))["rotary_base"] == 123456
    assert flags_of(config_for("llama-3.2-1b", layers=2))["rope_scaling_factor"] == 32


def test_search_keeps_its_config_json_and_an_estimate_needs_the_same_file():
    estimated = tiny(rope_theta=123456)
    searched = autotune.search(model="config.json", gpu="h100-80gb", gpus=2, framework="megatron")

    hub_model(num_hidden_layers=2)
    with pytest.raises(autotune.InvalidInput, match="no longer has the shape"):
        autotune.export(estimated)
    Path("config.json").unlink()
    with pytest.raises(autotune.InvalidInput, match="cannot be read"):
        autotune.export(estimated)
    assert flags_of(searched)["rotary_base"] == 123456


def test_every_preset_has_its_settings_and_exports_to_megatron():
    assert DATA["presets"].keys() == presets().keys()
    assert all("norm_epsilon" in flags_of(config_for(name)) for name in presets())


@pytest.mark.parametrize(
    "name", ["gpt2-large", "llama-3.1-8b", "mixtral-8x7b", "qwen2.5-7b", "qwen3-30b-a3b"]
)
def test_preset_is_exported_as_its_published_config_json_is(name, shared):
    published = str(shared / "hf-configs" / f"{name}.json")

    assert flags_of(config_for(name)) == flags_of(config_for(published))


@pytest.mark.parametrize("model_type", DATA["architectures"])
def test_defaults_are_those_of_transformers(model_type):
    ours = DATA["architectures"][model_type]["defaults"]
    windowed = {"use_sliding_window": True} if ours.get("sliding_window") else {}
    theirs = AutoConfig.for_model(model_type, **windowed).to_dict()
    theirs |= theirs.get("rope_parameters") or {}
    ours = ours | ours.get("rope_scaling", {})

    stated = [key for key in ours if key in theirs and ours[key] is not None]
    assert {key: (ours | windowed)[key] for key in stated} == {key: theirs[key] for key in stated}
    assert ours.get("rope_theta", 10000) == theirs.get("rope_theta", 10000)
