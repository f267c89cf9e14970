"""Megatron parses and checks our launch lines, and builds the models that we planned."""

import pytest

from autotune.jobs.training.config import read_config
from autotune.jobs.training.export import export_for
from tests.frameworks.configs import config_of
from tests.frameworks.sampling import valid_configs

MODELS = [
    *("gpt-4b", "llama-3.1-8b", "mistral-7b", "qwen3-30b-a3b", "deepseek-v3", "kimi-k2"),
    *("glm-5", "gpt-oss-20b", "qwen3.5-35b-a3b", "nemotron-3-nano"),
]
BUILT = {
    "gpt": {"model": "gpt-4b", "tp": 2, "pp": 2, "virtual_stages": 2},
    "uneven": {"model": "llama-3.1-8b", "pp": 4, "stage_layers": [7, 9, 9, 7], "zero": 1},
    "layout": {"model": "qwen2.5-7b", "tp": 2, "pp": 4, "stage_layers": [6, 8, 7, 7]},
    "experts": {"model": "mixtral-8x7b", "ep": 4, "pp": 2, "recompute": "full"},
}
SETTINGS = ("dp", "tp", "pp", "cp", "ep", "virtual_stages", "micro_batch", "global_batch")
SETTINGS += ("zero", "recompute")


@pytest.fixture(scope="module")
def resolved(tool):
    """Returns pairs of a config and what Megatron made of it, by the name of a model or a build."""
    named = [(model, each) for model in MODELS for each in valid_configs(model, "megatron", 12)]
    named += [(k, config_of(**v, gpus=8, framework="megatron")) for k, v in BUILT.items()]
    cases = []
    for name, config in named:
        export = export_for(config)
        script = next(index for index, word in enumerate(export.argv) if word.endswith(".py"))
        words, gpus = export.argv[script:], config["gpus"]
        cases.append({"words": words, "env": export.env, "gpus": gpus, "build": name in BUILT})
    found = {}
    results = tool("megatron").answer("build_megatron.py", cases)
    for (name, config), result in zip(named, results, strict=True):
        found.setdefault(name, []).append((config, result))
    return found


@pytest.mark.parametrize("model", MODELS)
def test_megatron_accepts_random_layouts_and_resolves_them_as_planned(resolved, model):
    assert len(resolved[model]) > 3
    for config, result in resolved[model]:
        assert "error" not in result, result["error"]
        assert result == {key: config[key] for key in SETTINGS}


@pytest.mark.parametrize("name", BUILT)
def test_megatron_builds_the_planned_stages_and_parameters(resolved, name):
    ((config, result),) = resolved[name]
    job, layout = read_config(config)

    assert "error" not in result, result["error"]
    assert result["layers"] == layout.rank_layers(job.shape.layers)
    # Megatron pads the vocabulary, and a tied head on the last stage is a second copy.
    copy = job.shape.vocab * job.shape.hidden if job.shape.tied_embeddings else 0
    assert result["parameters"] == pytest.approx(job.architecture.parameters + copy, rel=5e-4)
