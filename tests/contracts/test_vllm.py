"""vLLM resolves our exports into the config that was planned."""

import pytest

from autotune.frameworks.engines.memory import default_step_tokens
from autotune.specs.hardware.resolve import cluster_of_config
from tests.contracts.serving_cases import JOBS, resolve_all

DTYPES = {"fp16": "torch.float16"}


@pytest.fixture(scope="module")
def resolved(tool, shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    return resolve_all(tool("vllm"), "vllm", shared, folder, ["max-num-batched-tokens"])


@pytest.mark.parametrize("name", JOBS)
def test_the_layout_and_the_scheduler_are_the_planned_ones(resolved, name):
    config, theirs = resolved[name].config, resolved[name].theirs
    copies = config["attention_dp"]

    assert (theirs["tp"] * copies, theirs["pp"]) == (config["tp"], config["pp"])
    assert theirs["dp"] == copies * (1 if config["experts"] > 1 else config["replicas"])
    assert theirs["ep"] == (config["ep"] > 1)
    assert theirs["nodes"] == -(-config["tp"] * config["pp"] // config["gpus_per_node"])
    assert theirs["batch"] * copies == config["max_batch"]
    assert theirs["tokens"] == config["max_batched_tokens"]
    assert theirs["async"] == config["async_scheduling"]


@pytest.mark.parametrize("name", JOBS)
def test_the_widths_the_memory_and_the_length_are_the_planned_ones(resolved, name):
    config, theirs = resolved[name].config, resolved[name].theirs
    evidence = config["evidence"]

    if config["precision"] == "int8":  # it cannot make these, and the answer says so
        assert "Name a checkpoint whose weights are in int8." in evidence["launch_notes"]
    else:
        assert bool(theirs["quantization"]) == (config["precision"] == "fp8")
    assert theirs["narrows_dense_layers"] == (name == "fp8 on loading")
    assert theirs["dtype"] == DTYPES.get(config["precision"], "torch.bfloat16")
    assert theirs["cache"].startswith("fp8") == (config["kv_precision"] == "fp8")
    assert theirs["share"] == config["gpu_memory_utilization"]
    own = evidence["hf_config"]["max_position_embeddings"]
    assert theirs["length"] == (config["max_model_len"] or evidence.get("cut_length") or own)
    assert theirs["length"] * config["attention_dp"] <= evidence["figures"]["kv_tokens"]


@pytest.mark.parametrize("name", JOBS)
def test_the_file_says_the_same_as_the_line(resolved, name):
    assert resolved[name].from_file == resolved[name].theirs


@pytest.mark.parametrize("name", JOBS)
def test_its_default_size_of_a_pass_is_the_one_that_we_take(resolved, name):
    cluster = cluster_of_config(resolved[name].config)

    assert resolved[name].defaults["tokens"] == default_step_tokens("vllm", cluster, 1)
