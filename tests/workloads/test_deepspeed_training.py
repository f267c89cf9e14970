import pytest

from autotune.jobs.training.export import export_for
from tests.workloads.comparing import assert_same_training, layout_id
from tests.workloads.shapes import GPT, SHAPES, cpu_config

LAYOUTS = [
    ("gpt", {"dp": 2, "zero": 0}),
    ("llama", {"dp": 2, "zero": 1}),
    ("mixtral", {"dp": 2, "zero": 2, "recompute": "full"}),
    ("gpt", {"dp": 2, "zero": 3, "recompute": "full"}),
    ("gpt", {"dp": 2, "zero": 1, "offload": "optimizer"}),
    ("llama", {"dp": 2, "zero": 2, "offload": "optimizer"}),
    ("llama", {"dp": 2, "zero": 3, "offload": "optimizer"}),
    ("gpt", {"dp": 2, "zero": 3, "offload": "full"}),
    ("gpt", {"tp": 2}),
    ("qwen", {"tp": 2, "dp": 2, "zero": 2}),
    ("llama", {"tp": 2, "dp": 2, "zero": 3}),
    ("gpt", {"pp": 2, "recompute": "full"}),
    ("deep-llama", {"pp": 2, "stage_layers": [1, 3], "dp": 2, "zero": 1}),
    ("gpt", {"pp": 2, "dp": 2, "zero": 1}),
    ("llama", {"pp": 2, "tp": 2}),
]


@pytest.fixture
def train_from_export(train, tmp_path):
    def run(config):
        path = tmp_path / "exported.json"
        path.write_text(export_for(config, "deepspeed").files["deepspeed.json"])
        return train(config, deepspeed_config=str(path))

    return run


@pytest.mark.parametrize(("name", "layout"), LAYOUTS, ids=layout_id)
def test_exported_json_gives_the_losses_of_a_single_process(train, train_from_export, name, layout):
    shape = SHAPES[name]

    events = train_from_export(cpu_config(shape, framework="deepspeed", **layout))

    assert_same_training(events, train(cpu_config(shape)), norms=layout.get("zero", 0) > 0)


@pytest.mark.parametrize(
    "layout", [{"dp": 2}, {"dp": 2, "zero": 2}, {"dp": 2, "zero": 3}, {"pp": 2}], ids=layout_id
)
def test_bf16_follows_fp32_closely(train, train_from_export, layout):
    events = train_from_export(cpu_config(GPT, framework="deepspeed", precision="bf16", **layout))

    assert_same_training(events, train(cpu_config(GPT)), tolerance=2e-3, norms=False)
