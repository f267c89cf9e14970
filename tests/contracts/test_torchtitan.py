"""torchtitan accepts our recipes, and trains from one on a single rank. More need torch 2.15."""

import pytest

from autotune.jobs.training.config import read_config
from autotune.jobs.training.export import export_for
from tests.contracts import training
from tests.frameworks.configs import config_of, refusal_of
from tests.frameworks.sampling import valid_configs

MODELS = ["llama-3.1-8b", "llama-2-7b", "qwen3-30b-a3b", "deepseek-v3", "gpt-oss-20b"]
NATIVE = {"implementation": "native"}


def exportable(model):
    """Returns random layouts, less those whose narrow formats need a nightly torchao."""
    configs = valid_configs(model, "torch", 40, **NATIVE)
    wide = (config for config in configs if config["precision"] not in ("fp8", "fp4"))
    return [config for config in wide if not refusal_of(config, "torchtitan")][:6]


def recipe_of(config):
    return {"recipe": export_for(config, "torchtitan").files["torchtitan_recipe.py"]}


@pytest.fixture(scope="module")
def resolved(tool, tiny_model, tmp_path_factory):
    """Returns pairs of a config and what torchtitan made of it, by the model's name."""
    named = [(model, config) for model in MODELS for config in exportable(model)]
    cases = [recipe_of(config) for _, config in named]
    layout = {"framework": "torch", "micro_batch": 2, "cuda_graphs": "none"}
    tiny = config_of(**training.JOB | {"gpus": 1}, model=tiny_model, **layout, **NATIVE)
    samples = tmp_path_factory.mktemp("torchtitan") / "own.jsonl"
    training.write_samples(samples, text=training.TEXT)
    named.append(("tiny", tiny))
    cases.append(recipe_of(tiny) | {"tokenizer": tiny_model, "samples": str(samples)})
    results = tool("torchtitan").answer("run_torchtitan.py", cases)
    found = {}
    for (name, config), result in zip(named, results, strict=True):
        found.setdefault(name, []).append((config, result))
    return found


@pytest.mark.parametrize("model", MODELS)
def test_torchtitan_accepts_random_layouts_and_resolves_them_as_planned(resolved, model):
    assert len(resolved[model]) > 1
    for config, result in resolved[model]:
        assert "error" not in result, result["error"]
        assert result == {key: config[key] for key in result}


def test_recipe_trains_the_planned_model_on_the_planned_batch(resolved):
    ((config, result),) = resolved["tiny"]
    job, layout = read_config(config)

    assert "error" not in result, result["error"]
    assert result["losses"][-1] < result["losses"][0]
    assert result["accumulation"] == layout.accumulation
    assert result["tokens"] == job.global_batch * job.seq_len
    assert result["parameters"] == job.architecture.parameters
    assert result["weights"] == ["torch.float32"]
