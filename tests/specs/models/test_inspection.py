"""Architectures outside the table, which are read off the real model."""

import json
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")

import transformers

from autotune import InvalidInput
from autotune.specs.models import inspection
from autotune.specs.models.parts.feed_forward import FeedForward
from autotune.specs.models.resolve import model_of_config, resolve_model
from autotune.workloads import inspect_model
from tests.specs.models.tiny import SIZES, real_model

JAMBA = SIZES | {"model_type": "jamba", "attn_layer_period": 2, "attn_layer_offset": 1}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def in_process(monkeypatch):
    """Spares a test the import of torch in another process."""
    monkeypatch.setattr(inspection, "_built", inspect_model.answer)


@pytest.fixture
def no_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


def test_unknown_architecture_is_built_in_another_process_once_and_no_remote_code_runs(monkeypatch):
    for module in ("remote", "transformers"):  # a checkpoint's folder may hold any Python file
        Path(f"{module}.py").write_text("open('ran', 'w')")
    remote = {"auto_map": {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}}
    Path("config.json").write_text(json.dumps(JAMBA | remote))

    model = resolve_model({"model": "."})
    monkeypatch.setattr(inspection, "_built", None)

    assert model.architecture.parameters == real_model(JAMBA).num_parameters()
    assert "JambaMambaMixer as a Mamba-2 layer" in " ".join(model.notes)
    assert not Path("ran").exists()
    assert resolve_model({"model": "."}) == model


def test_damaged_cache_entry_is_made_again(in_process):
    model = resolve_model({"model": JAMBA})
    (entry,) = Path("cache").rglob("*.json.gz")
    entry.write_text('{"blocks": [')

    assert resolve_model({"model": JAMBA}) == model


def test_stored_config_rebuilds_the_model_without_transformers(in_process, request):
    Path("config.json").write_text(json.dumps(JAMBA))
    model = resolve_model({"model": "config.json"})
    stored = json.loads(json.dumps(model.config() | {"evidence": model.evidence()}))
    Path("config.json").unlink()
    request.getfixturevalue("no_transformers")

    assert model_of_config(stored).architecture == model.architecture


def test_known_architecture_with_a_key_that_changes_it_is_read_off_the_real_model(in_process):
    config = SIZES | {"model_type": "opt", "word_embed_proj_dim": 64}

    assert resolve_model({"model": config}).architecture.parameters == (
        real_model(config).num_parameters()
    )


@pytest.mark.parametrize(
    ("installed", "words"), [(True, "nor does transformers"), (False, "is not installed")]
)
def test_key_that_nothing_reads_is_named(installed, words, request):
    if not installed:
        request.getfixturevalue("no_transformers")

    model = resolve_model({"model": SIZES | {"model_type": "llama", "num_memory_banks": 8}})

    assert "does not read num_memory_banks" in model.notes[0]
    assert words in model.notes[0]


def test_unknown_architecture_without_transformers_names_the_extra(no_transformers):
    with pytest.raises(InvalidInput, match=r"jamba is not an architecture.*pip install"):
        resolve_model({"model": JAMBA})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "own_code", "auto_map": {"AutoConfig": "a.B"}}, "remote code is never run"),
        (JAMBA | {"hidden_size": "wide"}, "cannot build it from this config"),
        ({"model_type": "vit"}, "not a language model"),
    ],
)
def test_model_that_cannot_be_read_is_refused_with_the_cause(in_process, config, message):
    with pytest.raises(InvalidInput, match=message):
        resolve_model({"model": config})


def test_towers_of_an_unknown_multimodal_model_are_told_from_its_language_model(in_process):
    text = SIZES | {"model_type": "llama"}
    config = {"model_type": "llava", "text_config": text}

    model = resolve_model({"model": config}).architecture

    assert model.parameters == real_model(config).num_parameters()
    assert model.parameters - model.tower_parameters == real_model(text).num_parameters()


def test_heads_of_an_indexer_are_not_taken_for_those_of_attention(in_process):
    types = {"num_hidden_layers": 1, "layer_types": ["minimax_m3_sparse"]}
    config = transformers.AutoConfig.for_model("minimax_m3_vl_text", **types)

    model = resolve_model({"model": config})

    assert model.shape.heads == config.num_attention_heads
    assert "as softmax attention over all tokens" in " ".join(model.notes)


def test_attention_with_unknown_matrices_is_priced_by_its_config_and_named(in_process):
    config = transformers.AutoConfig.for_model("jetmoe", num_hidden_layers=1)

    model = resolve_model({"model": config})

    assert model.shape.kv_heads == config.num_key_value_heads
    assert "JetMoeAttention as softmax attention" in " ".join(model.notes)


def test_remote_wrapper_is_planned_by_its_known_language_model(in_process):
    vision = {"hidden_size": 64, "num_hidden_layers": 2}
    config = {"model_type": "own", "llm_config": SIZES | {"model_type": "llama"}}

    model = resolve_model({"model": config | {"vision_config": vision}})

    assert model.architecture.tower_parameters > 2 * 12 * 64**2
    assert "towers are only estimated" in model.notes[0]


@pytest.mark.parametrize("model_type", ["qwen2_moe", "phimoe", "granitemoe", "ernie4_5_moe"])
def test_experts_are_found_whatever_they_are_called(in_process, model_type):
    config = transformers.AutoConfig.for_model(model_type, **SIZES)

    model = resolve_model({"model": config}).architecture
    experts = model.blocks[-1].parts[-1]

    assert isinstance(experts, FeedForward)
    assert experts.experts_per_token == config.num_experts_per_tok
    assert [e.name for e in experts.linears if e.experts > 1] == ["gate", "up", "down"]
    assert experts.extra_parameters <= experts.experts
