import re

import pytest

import autotune
from autotune.jobs.training.export import export_for
from tests.frameworks.configs import config_of

JOB = {"model": "llama-2-7b", "gpu": "h100-80gb", "framework": "deepspeed", "zero": 3}


def asked_gib(config):
    (mib,) = re.findall(r"^#SBATCH --mem=(\d+)M?$", autotune.export(config, "slurm"), re.MULTILINE)
    return int(mib) / 1024


def test_job_on_a_shared_node_asks_for_the_memory_that_offload_needs():
    plain = autotune.search(**JOB, gpus=4, offload="none")
    offloaded = autotune.search(**JOB, gpus=4, offload="optimizer")

    needed = offloaded["evidence"]["figures"]["host_memory_gib"]
    assert needed < asked_gib(offloaded) < offloaded["node_memory_gib"]
    assert 13 < asked_gib(plain) < asked_gib(offloaded)


def test_server_on_a_shared_node_asks_for_room_to_load_its_weights():
    job = {"gpu": "h100-80gb", "gpus": 2, "input_tokens": 26, "output_tokens": 100}

    assert 128 < asked_gib(autotune.inference(model="llama-2-70b", **job)) < 256


def test_job_on_whole_nodes_takes_all_their_memory():
    assert asked_gib(autotune.search(**JOB, gpus=8)) == 0


@pytest.mark.parametrize("gpus", [4, 8])
@pytest.mark.parametrize("own", [["--mem=90G"], ["--mem", "90G"], ["--mem-per-gpu=90G"]])
def test_users_own_memory_option_is_the_only_one(gpus, own):
    config = autotune.estimate(**JOB, gpus=gpus) | {"evidence": {"slurm_options": own}}

    assert re.findall("--mem.*", autotune.export(config, "slurm")) == [" ".join(own)]


def test_accelerate_gets_its_node_rank_from_slurm_and_no_note_asks_for_it():
    layout = {"framework": "torch", "implementation": "transformers", "zero": 3, "dp_shard": 8}

    export = export_for(config_of(model="llama-3-8b", gpus=16, **layout), "slurm")

    assert "NODE_RANK=$SLURM_NODEID" in export.content and "accelerate launch" in export.content
    assert [note for note in export.notes if "NODE_RANK" in note or "MASTER_ADDR" in note] == []
