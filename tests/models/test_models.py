import csv
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from autotune import InvalidInput
from autotune.inputs.files import package_data
from autotune.models.resolve import hub_name, resolve_model

REFUSED = {
    "deepseek-v3": "latent attention",
    "gemma-4-26b-a4b": "two head sizes",
    "t5-v1.1-xxl": "encoder-decoder",
}
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "intermediate_size": 128,
    "vocab_size": 100,
}


def from_config(config):
    Path("config.json").write_text(json.dumps(config))
    return resolve_model({"model": "config.json"})


def test_published_configs_count_within_half_a_percent_or_name_what_is_not_modelled(shared):
    with (shared / "hf-configs/parameters.csv").open() as file:
        counts = {row["name"]: int(row["parameters"]) for row in csv.DictReader(file)}
    assert len(counts) > len(REFUSED)

    for name, count in counts.items():
        values = {"model": shared / "hf-configs" / f"{name}.json"}
        if name in REFUSED:
            with pytest.raises(InvalidInput, match=REFUSED[name]):
                resolve_model(values)
        else:
            assert resolve_model(values).architecture.parameters == pytest.approx(
                count, rel=0.005
            ), name


@pytest.mark.parametrize("model_type", package_data("models", "architectures.yaml"))
def test_each_architecture_counts_like_the_real_transformers_model(model_type):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(model_type)
    if model_type == "bloom":  # its default is a toy, in which one norm is a visible share
        config.hidden_size = 1024
    config.save_pretrained("model")
    with torch.device("meta"):
        real = transformers.AutoModelForCausalLM.from_config(config)

    model = resolve_model({"model": "model"})

    assert model.architecture.parameters == pytest.approx(real.num_parameters(), rel=0.001)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("gpt-4b", 4.2),
        ("gpt-10b", 10.3),
        ("gpt3-175b", 175),
        ("llama-2-7b", 6.74),
        ("llama-3.1-405b", 405.9),
        ("mixtral-8x22b", 141),
        ("qwen2.5-72b", 72.7),
        ("qwen3-235b-a22b", 235),
        ("stories15M", 0.01519),
    ],
)
def test_preset_has_the_size_that_its_makers_publish(name, billions):
    parameters = resolve_model({"model": name}).architecture.parameters

    assert parameters / 1e9 == pytest.approx(billions, rel=0.005)


@pytest.mark.parametrize("spelling", ["Llama-2-7B", "llama2-7b", "llama_2_7b"])
def test_preset_is_found_however_it_is_spelt(spelling):
    assert resolve_model({"model": spelling}).name == "llama-2-7b"


def test_shape_keys_stand_in_for_a_model_and_their_defaults_are_told():
    model = resolve_model({"layers": "12", "hidden": 768, "heads": 12.0, "vocab": ""})

    assert model.shape.ffn_hidden == 3072
    assert "vocab 50304" in model.notes[0]


def test_shape_key_beside_a_model_changes_it_and_what_followed_from_it():
    shape = resolve_model({"model": "gpt-4b", "hidden": 1024}).shape

    assert (shape.layers, shape.head_dim, shape.ffn_hidden) == (64, 64, 4096)


def test_model_comes_back_from_its_own_config():
    model = from_config(LLAMA)

    assert resolve_model(model.config()) == model


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "Name a model"),
        ({"model": "lama-3-8b"}, "Did you mean llama-3-8b"),
        ({"model": "missing/config.json"}, "Cannot read"),
        ({"layers": 2, "hidden": 64}, "no heads"),
        ({"layers": 2, "hidden": 64, "heads": 7}, "nearest that does is heads 8"),
        ({"layers": 2, "hidden": 64, "heads": 8, "kv_heads": 5}, "kv_heads 4"),
        ({"layers": 10**6, "hidden": 64, "heads": 8}, "at most 1,024"),
    ],
)
def test_bad_model_gets_the_nearest_valid_value(values, message):
    with pytest.raises(InvalidInput, match=message):
        resolve_model(values)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LLAMA | {"model_type": "mamba"}, "not an architecture that autotune knows"),
        (LLAMA | {"intermediate_size": None}, "no intermediate_size"),
        (LLAMA | {"hidden_size": "wide"}, "whole number"),
        (LLAMA | {"quantization_config": {"quant_method": "gptq", "bits": 3}}, "3 bits"),
        ([1, 2], "no model_type"),
    ],
)
def test_config_that_would_need_a_guess_is_refused(config, message):
    with pytest.raises(InvalidInput, match=message):
        from_config(config)


@pytest.mark.parametrize(
    ("quantization", "precision"),
    [
        ({"quant_method": "awq", "bits": 4}, "int4"),
        ({"quant_method": "fbgemm_fp8"}, "fp8"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "int8"),
        ({"config_groups": {"group_0": {"weights": {"num_bits": 8, "type": "float"}}}}, "fp8"),
    ],
)
def test_quantised_checkpoint_states_its_weights(quantization, precision):
    assert from_config(LLAMA | {"quantization_config": quantization}).weight_precision == precision


def test_remote_code_beside_a_config_is_not_run():
    Path("remote.py").write_text("open('ran', 'w')")

    model = from_config(LLAMA | {"auto_map": {"AutoConfig": "remote.Config"}})

    assert "not run" in model.notes[0]
    assert not Path("ran").exists()


def test_gated_model_names_the_login_step_and_the_matching_preset(monkeypatch):
    import huggingface_hub

    def refuse(*arguments):
        response = SimpleNamespace(headers={}, request=None)
        raise huggingface_hub.errors.GatedRepoError("401", response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)

    with pytest.raises(InvalidInput, match=r"hf auth login.*--model llama-3\.1-8b"):
        resolve_model({"model": "meta-llama/Llama-3.1-8B-Instruct"})


def test_hub_model_is_read_from_the_real_hub(require):
    try:
        model = resolve_model({"model": "openai-community/gpt2"})
    except InvalidInput as error:
        require("Cannot fetch" not in str(error), "the Hub is out of reach")
        raise

    assert model.shape == resolve_model({"model": "gpt2"}).shape
    assert model.is_hugging_face


def test_hub_name_is_what_from_pretrained_takes():
    assert hub_name("llama-2-7b") == "meta-llama/Llama-2-7b-hf"
    assert hub_name("weights/config.json") == "weights"
    assert hub_name("gpt-4b") is None
