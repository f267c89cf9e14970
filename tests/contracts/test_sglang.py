"""SGLang resolves our exports into the arguments that were planned, and passes its own checks."""

import pytest

from tests.contracts.serving_cases import JOBS, resolve_all

DTYPES = {"fp16": "torch.float16"}


@pytest.fixture(scope="module")
def resolved(tool, shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang")
    return resolve_all(tool("sglang"), "sglang", shared, folder, ["mem-fraction-static"])


@pytest.mark.parametrize("name", JOBS)
def test_the_layout_and_the_scheduler_are_the_planned_ones(resolved, name):
    config, theirs = resolved[name].config, resolved[name].theirs

    for key in ("tp", "pp", "ep", "attention_dp"):
        assert theirs[key] == config[key]
    assert theirs["dp"] == (config["replicas"] if config["attention_dp"] == 1 else 1)
    assert 0 <= theirs["batch"] - config["max_batch"] < config["pp"] * config["attention_dp"]
    assert theirs["tokens"] == config["max_batched_tokens"]
    assert theirs["async"] == config["async_scheduling"] or config["pp"] > 1


@pytest.mark.parametrize("name", JOBS)
def test_the_widths_and_the_length_are_the_planned_ones(resolved, name):
    config, theirs = resolved[name].config, resolved[name].theirs
    evidence = config["evidence"]

    assert bool(theirs["quantization"]) == (config["precision"] == "fp8")
    assert theirs["dtype"] == DTYPES.get(config["precision"], "torch.bfloat16")
    assert theirs["cache"].startswith("fp8") == (config["kv_precision"] == "fp8")
    own = evidence["hf_config"]["max_position_embeddings"]
    assert theirs["length"] == (config["max_model_len"] or evidence.get("cut_length") or own)


@pytest.mark.parametrize("name", JOBS)
def test_the_memory_share_is_the_one_that_it_would_take_itself(resolved, name):
    found = resolved[name]
    expected = found.config["gpu_memory_utilization"] or found.defaults["share"]

    assert found.theirs["share"] == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize("name", JOBS)
def test_the_file_says_the_same_as_the_line(resolved, name):
    assert resolved[name].from_file == resolved[name].theirs
