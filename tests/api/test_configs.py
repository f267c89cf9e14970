import copy
import io
import json
import pickle

import pytest
import yaml

import autotune

JOB = {"model": "gpt2", "gpus": 4, "gpu": "h100", "global_batch": 64, "framework": "deepspeed"}
LAYOUT = {"tp": 1, "pp": 1, "micro_batch": 2, "zero": 2, "offload": "none"}


@pytest.fixture
def config():
    return autotune.search(**JOB, **LAYOUT, study="s")


def test_a_config_prints_in_a_few_lines_and_names_all_its_evidence(config):
    for each in (config, autotune.best("s")):
        assert len(repr(each)) < 3000 < len(json.dumps(each))
        assert all(repr(key) in repr(each) for key in each["evidence"])


def test_a_config_is_saved_whole(config):
    import torch

    torch.save(config, checkpoint := io.BytesIO())
    checkpoint.seek(0)

    assert torch.load(checkpoint, weights_only=True) == config
    assert pickle.loads(pickle.dumps(config)) == json.loads(json.dumps(config)) == config
    for dump in (yaml.dump, yaml.safe_dump):
        assert yaml.safe_load(dump(config)) == yaml.safe_load(dump(copy.deepcopy(config))) == config


@pytest.mark.parametrize(
    ("edit", "derived"),
    [
        ({"micro_batch": 8}, {"accumulation": 2}),
        ({"accumulation": 4}, {"micro_batch": 4}),
        ({"tp": 2}, {"dp": 2, "accumulation": 16}),
        ({"gpus": 2}, {"dp": 2, "accumulation": 16}),
        ({"global_batch": 8}, {"accumulation": 1}),
    ],
)
def test_estimate_derives_again_what_follows_from_an_edit(config, edit, derived):
    assert (edit | derived).items() <= autotune.estimate(**config | edit).items()


def test_an_edit_to_offload_gets_its_threads(config):
    assert autotune.estimate(**config | {"offload": "optimizer"})["threads"] > config["threads"]


def test_edits_that_contradict_each_other_are_refused(config):
    with pytest.raises(autotune.InvalidInput, match="global batch of 256, not 64"):
        autotune.estimate(**config | {"micro_batch": 16, "accumulation": 4})


def test_an_edited_serving_config_is_derived_again():
    config = autotune.inference("llama-2-7b", gpus=2, gpu="h100", tp=1, pp=1, max_batch=8)

    assert autotune.estimate(**config | {"max_batch": 16})["concurrency"] == 32
    assert autotune.estimate(**config | {"tp": 2})["replicas"] == 1
