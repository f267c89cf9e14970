import csv
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import autotune
from autotune import InvalidInput
from autotune.specs.inputs.files import package_data
from autotune.specs.models.execution import Execution
from autotune.specs.models.resolve import hub_name, model_of_config, resolve_model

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


def published(shared):
    """Yields the name, path and transformers' count of each published config."""
    for folder, suffix in ((shared / "hf-configs", ".json"), (shared / "hf-configs/recent", "")):
        with (folder / "parameters.csv").open() as file:
            for row in csv.DictReader(file):
                yield row["name"], folder / (row["name"] + suffix), int(row["parameters"])


def test_published_configs_count_exactly_and_equal_their_presets(shared):
    found = list(published(shared))
    assert len(found) > 20

    for name, path, count in found:
        model = resolve_model({"model": path})
        assert (model.architecture.parameters, model.reading) == (count, None), name
        if name != "pythia-1b-vocab32k":  # which is not the published Pythia
            assert resolve_model({"model": name}).architecture == model.architecture, name


def test_new_name_for_a_known_class_is_read_as_that_class(shared):
    model = resolve_model({"model": shared / "hf-configs/recent/kimi-k2"})

    assert model.architecture == resolve_model({"model": "kimi-k2"}).architecture
    assert "read as deepseek_v3" in model.notes[-1]


def test_known_architectures_are_read_without_torch_or_another_process(repo):
    script = (
        "import subprocess, sys; subprocess.run = None\n"
        "from autotune.specs.models.resolve import preset_names, resolve_model\n"
        "for name in preset_names(): resolve_model({'model': name})\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )

    subprocess.run([sys.executable, "-c", script], cwd=repo, check=True)


def real_parameters(config):
    pytest.importorskip("transformers")
    from autotune.workloads.inspect_model import build

    return build(json.loads(json.dumps(config))).num_parameters()


@pytest.mark.parametrize("model_type", package_data("specs/models", "architectures.yaml"))
def test_each_architecture_counts_like_the_real_transformers_model(model_type):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(model_type).to_dict()
    text = config.get("text_config", config)
    if "gemma4" in model_type:  # a model with inputs for each layer is read off the real one
        text["hidden_size_per_layer_input"] = 0
    if model_type == "glm4_moe":  # its default heads do not divide its width
        text["head_dim"] = 128
    if "per_layer_config" in text:
        del text["per_layer_config"]
    if model_type.startswith("qwen3_vl") and text is config:  # alone, it has no output layer
        config["tie_word_embeddings"] = True

    model = resolve_model({"model": config})

    assert model.reading is None
    assert model.architecture.parameters == real_parameters(config)


@pytest.mark.parametrize(
    "keys",
    [
        {"attention_bias": True},
        {"mlp_bias": True},
        {"model_type": "mistral", "num_key_value_heads": 2, "attention_bias": True},
        {"model_type": "qwen3", "num_key_value_heads": 2, "attention_bias": True},
        {"model_type": "starcoder2", "use_bias": False},
        {"model_type": "falcon", "bias": True},
        {"model_type": "gpt_neox", "attention_bias": False},
        {"model_type": "opt", "enable_bias": False},
    ],
)
def test_biases_are_those_of_the_real_model(keys):
    assert from_config(LLAMA | keys).architecture.parameters == real_parameters(LLAMA | keys)


@pytest.mark.parametrize(
    "name", ["LlamaForSequenceClassification", "BertModel", "BertForTokenClassification"]
)
def test_classifier_has_no_layer_over_the_vocabulary(name):
    config = LLAMA | {"model_type": "bert" if "Bert" in name else "llama", "architectures": [name]}

    model = from_config(config).architecture

    assert model.parameters == pytest.approx(real_parameters(config), abs=2)  # its biases
    assert model.labels == 2


@pytest.mark.parametrize("name", ["kimi-k2", "gemma-3-27b", "pythia-1b", "bert-base"])
def test_preset_without_a_published_config_here_counts_like_its_real_model(name):
    model = resolve_model({"model": name})

    assert model.architecture.parameters == real_parameters(model.hf_config)


def test_windows_of_gemma_3_shrink_its_cache_to_a_fifth():
    blocks = resolve_model({"model": "gemma-3-27b"}).architecture.blocks

    cache = sum(block.cache_bytes(Execution(trains=False), 32768) for block in blocks)

    assert cache == (10 * 32768 + 52 * 1024) * 2 * 16 * 128 * 2


def test_towers_are_counted_and_that_is_stated():
    model = resolve_model({"model": "gemma-4-26b-a4b"})

    assert model.architecture.parameters - model.architecture.tower_parameters == 25_233_141_760
    assert "towers hold 573M parameters" in model.notes[0]


def test_prediction_layer_is_apart_from_the_parameters_until_it_is_trained():
    model = resolve_model({"model": "deepseek-v3"}).architecture

    trained = model.with_prediction_layers(model.stated_prediction_layers)

    assert (model.layers, trained.layers) == (61, 62)
    join, norms = 2 * 7168 * 7168, 3 * 7168
    assert trained.parameters - model.parameters == model.blocks[-1].parameters + join + norms


@pytest.mark.parametrize(
    ("name", "plain"),
    [("llama-3-8b", True), ("opt-1.3b", True), ("gpt-oss-20b", False), ("bert-base", False)],
)
def test_model_says_whether_its_shape_describes_it(name, plain):
    assert resolve_model({"model": name}).is_plain == plain


def test_shape_key_changes_a_model_that_is_not_plain_and_keeps_its_blocks():
    whole = resolve_model({"model": "gpt-oss-20b"})

    cut = resolve_model({"model": "gpt-oss-20b", "layers": 4})

    assert cut.architecture.blocks == whole.architecture.blocks[:4]
    assert model_of_config(cut.config()).architecture == cut.architecture
    with pytest.raises(InvalidInput, match="its family cannot be set"):
        resolve_model({"model": "gpt-oss-20b", "family": "gpt"})


def test_config_without_its_evidence_does_not_turn_into_a_plain_decoder():
    model = from_config(resolve_model({"model": "deepseek-v3"}).hf_config)

    assert model_of_config(model.config()).architecture == model.architecture


def test_config_object_gives_a_json_config_that_estimate_reproduces():
    transformers = pytest.importorskip("transformers")
    model = transformers.Gemma3TextConfig(num_hidden_layers=6, sliding_window=128)

    config = autotune.search(model=model, gpus=2, gpu="h100-80gb", seq_len=1024, global_batch=8)
    stored = json.loads(json.dumps(config, allow_nan=False))

    assert (
        autotune.estimate(**stored)["step_seconds"] == config["evidence"]["figures"]["step_seconds"]
    )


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
        ("deepseek-v3", 671),
        ("gpt-oss-120b", 116.8),
        ("gemma-3-27b", 27.4),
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
        (LLAMA | {"num_key_value_heads": 3}, "do not share 3 KV heads"),
        (LLAMA | {"model_type": "gemma2", "layer_types": ["full_attention"]}, "lists 1 layers"),
        (LLAMA | {"model_type": "jamba", "num_hidden_layers": 10**7}, "at most 4,096"),
        (LLAMA | {"intermediate_size": None}, "no intermediate_size"),
        (LLAMA | {"hidden_size": "wide"}, "whole number"),
        ([1, 2], "no model_type"),
    ],
)
def test_config_that_would_need_a_guess_is_refused(config, message):
    with pytest.raises(InvalidInput, match=message):
        from_config(config)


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
