import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

import autotune
from autotune.frameworks.export import launch_line
from autotune.jobs.serving.export import export_for
from tests.frameworks.configs import hub_model

JOB = {"model": "llama-2-7b", "gpu": "a100-80gb", "input_tokens": 26, "output_tokens": 1000}


def config_of(**settings):
    return autotune.estimate(**JOB | settings)


def memory_flag(config, engine=None):
    content = autotune.export(config, engine)
    content |= content.get("kv_cache_config", {})
    keys = ("gpu-memory-utilization", "mem-fraction-static", "free_gpu_memory_fraction")
    return next(content[key] for key in keys if key in content)


def test_the_batch_is_per_micro_batch_for_trtllm_and_a_total_for_the_others():
    config = config_of(pp=4, max_batch=62)

    assert autotune.export(config, "trtllm")["max_batch_size"] == 16
    assert autotune.export(config, "vllm")["max-num-seqs"] == 62
    assert autotune.export(config, "sglang")["max-running-requests"] == 64
    llama = autotune.export(config, "llamacpp")
    assert (llama["parallel"], llama["ctx-size"]) == (62, 62 * 1026)
    assert (llama["split-mode"], llama["tensor-split"]) == ("layer", "8,8,8,9")


@pytest.mark.parametrize("engine", ["trtllm", "sglang"])
def test_a_memory_limit_becomes_the_flag_that_leaves_the_same_kv_cache(engine):
    config = config_of(max_batch=8, memory_limit=40, engine=engine)

    flagged = config_of(max_batch=8, engine=engine, gpu_memory_utilization=memory_flag(config))

    assert flagged["kv_pool_gib"] == pytest.approx(config["kv_pool_gib"], abs=0.1)
    assert autotune.export(config, "vllm")["gpu-memory-utilization"] == 0.5


@pytest.mark.parametrize("engine", ["vllm", "trtllm", "sglang"])
def test_a_memory_flag_keeps_its_kv_cache_on_every_engine(engine):
    config = config_of(max_batch=8, gpu_memory_utilization=0.6)

    there = config_of(
        max_batch=8, engine=engine, gpu_memory_utilization=memory_flag(config, engine)
    )

    assert there["kv_pool_gib"] == pytest.approx(config["kv_pool_gib"], abs=0.1)


def test_without_a_limit_vllm_is_left_to_size_its_own_cache():
    config = config_of(max_batch=8)

    assert "gpu-memory-utilization" not in autotune.export(config)
    assert autotune.export(config, "trtllm")["kv_cache_config"] == {"free_gpu_memory_fraction": 0.9}


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_the_config_file_holds_what_export_returns(engine):
    export = export_for(config_of(tp=2, pp=2, max_batch=16), engine)

    assert [yaml.safe_load(text) for text in export.files.values()] == [export.content]
    assert "meta-llama/Llama-2-7b-hf" in export.argv


def test_fp8_is_asked_of_each_engine_in_its_own_way():
    config = config_of(gpu="h100", precision="fp8", kv_precision="fp8", max_batch=8)
    vllm, sglang, trtllm = (export_for(config, name) for name in ("vllm", "sglang", "trtllm"))

    assert "--quantization fp8_per_tensor --kv-cache-dtype fp8" in launch_line(vllm)
    assert "--quantization fp8 --kv-cache-dtype fp8_e4m3" in launch_line(sglang)
    assert trtllm.content["kv_cache_config"]["dtype"] == "fp8"
    assert trtllm.argv[-1] in trtllm.files
    assert "Name a checkpoint whose weights are in fp8." in trtllm.notes
    assert "quantization" not in autotune.export(config | {"checkpoint_precision": "fp8"})


def test_replicas_are_data_parallel_ranks_or_else_servers_on_their_own_gpus():
    job = JOB | {"gpus": 4, "tp": 2, "pp": 1, "max_batch": 8}

    (vllm,) = autotune.inference(**job)["evidence"]["launch"]
    servers = autotune.inference(**job, engine="trtllm")["evidence"]["launch"]
    experts = autotune.inference(**job | {"model": "mixtral-8x7b"})["evidence"]["launch"]

    assert "--data-parallel-size 2 --max-num-seqs 8" in vllm
    for lines in (servers, experts):
        assert [line.split()[0][-3:] for line in lines] == ["0,1", "2,3"]
        assert [line.split()[-1] for line in lines] == ["8000", "8001"]


def test_a_replica_across_nodes_gets_the_rendezvous_flags():
    config = config_of(model="llama-3.1-405b", tp=8, pp=2, max_batch=8)

    assert '--nnodes 2 --node-rank "$NODE_RANK"' in launch_line(export_for(config, "vllm"))
    assert '--dist-init-addr "$MASTER_ADDR:25000"' in launch_line(export_for(config, "sglang"))


@pytest.mark.parametrize(
    ("layout", "reason"),
    [({"tp": 2, "pp": 2, "max_batch": 4}, "never by both"), ({"max_batch": 257}, "256 slots")],
)
def test_llama_cpp_refuses_what_it_cannot_run(layout, reason):
    with pytest.raises(autotune.InvalidInput, match=reason):
        autotune.export(config_of(**layout), "llamacpp")


def test_llama_server_knows_every_flag_and_variable(require):
    bench = os.environ.get("LLAMA_BENCH") or shutil.which("llama-bench")
    server = bench and shutil.which("llama-server", path=Path(bench).parent)
    require(server, "needs llama-server beside llama-bench, on PATH or in LLAMA_BENCH")
    export = export_for(config_of(tp=2, max_batch=4, kv_precision="fp8"), "llamacpp")

    # It parses the arguments in order, so a wrong one would end it before --help.
    shown = subprocess.run([server, *export.argv[1:], "--help"], capture_output=True, text=True)

    assert shown.returncode == 0, shown.stderr
    for line in export.files["llamacpp.env"].splitlines():
        assert f"(env: {line.partition('=')[0]})" in shown.stdout


@pytest.mark.parametrize("batch", [8, 48, 200])
def test_trtllm_runs_every_batch_as_a_padded_cuda_graph(batch):
    export = export_for(config_of(max_batch=batch), "trtllm")

    assert export.content["cuda_graph_config"] == {"max_batch_size": batch, "enable_padding": True}
    assert export.argv[-2:] == ["--extra_llm_api_options", "trtllm.yaml"]


def test_trtllm_keeps_the_precision_that_was_planned():
    assert autotune.export(config_of(max_batch=8, precision="fp16"), "trtllm")["dtype"] == "float16"


def test_trtllm_refuses_an_amd_gpu():
    with pytest.raises(autotune.InvalidInput, match="NVIDIA GPUs only"):
        autotune.export(config_of(gpu="mi300x", max_batch=8), "trtllm")


@pytest.mark.parametrize(
    ("values", "served"),
    [
        ({"model": "cfg"}, "cfg"),
        ({"model": "cfg/config.json"}, "cfg"),
        ({"model": "cfg/x.json"}, "MODEL"),
        ({"model": "cfg", "layers": 2}, "MODEL"),
        ({"model": "llama-2-7b", "layers": 2}, "MODEL"),
    ],
)
def test_launch_line_serves_only_a_checkpoint_of_the_planned_model(values, served):
    text = Path(hub_model()).read_text()
    Path("cfg").mkdir()
    for name in ("config.json", "x.json"):
        Path("cfg", name).write_text(text)

    config = autotune.inference(**JOB | values | {"gpus": 1, "output_tokens": 32, "max_batch": 4})

    assert config["evidence"]["launch"][0].split()[:3] == ["vllm", "serve", served]


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_an_engine_refuses_a_setting_that_it_does_not_list(engine):
    with pytest.raises(autotune.InvalidInput, match="has no setting for threads 4"):
        autotune.export(config_of(max_batch=8, engine=engine) | {"threads": 4})


def test_vllm_is_not_asked_for_an_int8_that_leaves_the_dense_layers_wide():
    export = export_for(config_of(max_batch=8, precision="int8"))

    assert "quantization" not in export.content
    assert "Name a checkpoint whose weights are in int8." in export.notes
