import json
import random
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import autotune
from autotune.errors import InvalidInput
from autotune.frameworks.builtin import refusal, stands_in
from autotune.frameworks.export import launch_line
from autotune.frameworks.profile import frameworks
from autotune.frameworks.targets import targets, write_exports
from autotune.jobs.training.config import read_config
from autotune.jobs.training.export import default_export, export_for
from autotune.jobs.training.job import resolve_job
from autotune.jobs.training.method import read_method
from autotune.jobs.training.option import Option
from autotune.jobs.training.space import layouts, load_space
from autotune.specs.inputs.settings import declared
from autotune.specs.settings.training import Job, Layout
from tests.frameworks.configs import config_of, hub_model, refusal_of
from tests.frameworks.sampling import valid_configs

JOBS = {
    "gpt": {"model": "gpt-4b", "gpus": 8, "global_batch": 16},
    "fp32": {"model": "gpt-4b", "gpus": 4, "global_batch": 4, "precision": "fp32"},
    "uneven": {"model": "gpt-10b", "gpus": 24, "global_batch": 24, "attention": "eager"},
    "long": {"model": "llama-3.2-1b", "gpus": 4, "seq_len": 8192, "global_batch": 4},
    "experts": {"model": "mixtral-8x7b", "gpus": 8, "seq_len": 1024, "global_batch": 4},
    "fp8": {"model": "llama-3-8b", "gpu": "h100-80gb", "gpus": 4, "precision": "fp8"},
    "cpu": {"model": "stories260K", "gpus": 4, "device": "cpu", "global_batch": 8},
    "fp16": {"model": "llama-2-7b", "gpus": 2, "global_batch": 2, "precision": "fp16"},
    "hub": {"model": "config.json", "gpus": 8, "global_batch": 8},
    "qlora": {"model": "config.json", "gpus": 2, "lora_rank": 8, "weight_bits": 4},
    "adafactor": {"model": "llama-2-7b", "gpus": 2, "optimizer": "adafactor"},
}
# What these two refuse in a model's config.json, which a search does not read.
OF_THE_MODEL = "llama3 rotary scaling, which Megatron-DeepSpeed|in a pipeline for mixtral"


def default_target(config):
    return default_export(*read_config(config))[0]


def unexportable(config, names):
    command = [f"{{{name}}}" for name in names]
    option = Option(*read_config(config), prediction=None)
    return read_method({}, None, command).refusal(option)


def proposed(values, **pins):
    """One layout of each kind: which batch and threads it has decides nothing here."""
    hub_model()
    job = resolve_job(values, detect=False)
    kinds = {}
    for layout in layouts(job, load_space(), pins)[0]:
        settings = layout.settings()
        kind = settings | {"micro_batch": 0, "threads": 0, "accumulation": layout.accumulation > 1}
        kinds[json.dumps(kind)] = job.config | settings
    assert kinds
    return list(kinds.values())


@pytest.mark.parametrize("name", JOBS)
def test_every_layout_that_a_search_can_propose_has_a_default_export(name):
    for config in proposed(JOBS[name], framework=list(frameworks())):
        own = config["framework"]
        if own in ("megatron-deepspeed", "colossalai") and (reason := refusal_of(config, own)):
            assert re.search(OF_THE_MODEL, reason)
            continue
        export = export_for(config)

        assert json.loads(json.dumps(export.content)) == export.content
        assert export.argv[0] in ("torchrun", "accelerate")
        assert export.env["OMP_NUM_THREADS"] == str(config["threads"])


@pytest.mark.parametrize("name", ["megatron", "deepspeed", "torch"])
@pytest.mark.parametrize(
    "model", ["llama-3.1-8b", "deepseek-v3", "gpt-oss-20b", "qwen3.5-35b-a3b", "nemotron-3-nano"]
)
def test_every_layout_that_the_rules_pass_exports_whatever_its_software(model, name):
    configs = list(valid_configs(model, name, 12))

    assert len(configs) > 3
    assert all(export_for(config).argv for config in configs)


@pytest.mark.parametrize("name", ["gpt", "uneven", "long", "experts", "cpu", "hub", "qlora"])
def test_built_in_workload_runs_every_layout_that_a_search_proposes(name):
    """But for Megatron's fastest software for experts. Those layouts come without it too."""
    configs = [each for each in proposed(JOBS[name]) if each.get("cuda_graphs") != "partial"]
    plain = [each for each in configs if each.get("dispatcher") != "hybridep"]

    assert {refusal(*read_config(config)) for config in plain} == {None}


@pytest.mark.parametrize("name", ["hub", "qlora"])
def test_transformers_model_is_exported_to_what_runs_it_unported(name):
    for config in proposed(JOBS[name], framework=["deepspeed", "torch"]):
        assert default_target(config) in ("deepspeed", "transformers")
        assert refusal_of(config, "transformers") is None
        assert stands_in(*read_config(config)) is None


@pytest.mark.parametrize("name", ["gpt", "long", "experts", "qlora"])
def test_any_target_either_refuses_a_layout_or_writes_files_that_parse(name):
    configs = proposed(JOBS[name])
    parsers = {
        ".json": json.loads,
        ".yaml": yaml.safe_load,
        ".py": lambda s: compile(s, "", "exec"),
    }
    parsed = 0
    for config in random.Random(0).sample(configs, min(30, len(configs))):
        for target in (t for t in targets() if not refusal_of(config, t)):
            for file, text in export_for(config, target).files.items():
                parsed += bool(parsers[Path(file).suffix](text))
    assert parsed > 30


@pytest.mark.parametrize(
    ("name", "starts"),
    [("torchtitan", "torchtitan.train"), ("trl", "trl.scripts.sft"), ("accelerate", "launch")],
)
def test_program_named_as_the_framework_gets_only_layouts_that_it_exports(name, starts):
    job = {"model": "llama-3.1-8b", "gpu": "a100-40gb", "gpus": 8, "seq_len": 8192}

    config = autotune.search(**job, global_batch=8, pp=1, framework=name)

    assert starts in export_for(config).argv
    assert autotune.export(config) == autotune.export(config, name)


def test_named_program_refuses_a_pin_that_it_cannot_run():
    pins = {"recompute": "full", "recompute_layers": 4, "pp": 1, "tp": 1}

    with pytest.raises(InvalidInput, match="torchtitan recomputes the same in every layer"):
        autotune.search(model="llama-3.1-8b", gpus=8, framework="torchtitan", **pins)


def test_no_launch_line_trains_the_built_in_workload():
    export = export_for(config_of(model="gpt-4b", gpus=8, framework="torch", zero=2))

    assert export.argv[-3:] == ["train.py", "--config", "torch.json"]


def test_one_gpu_never_gets_fsdp():
    configs = proposed(JOBS["qlora"] | {"gpus": 1}, framework=["torch"])

    assert {config["zero"] for config in configs} == {0}


@pytest.mark.parametrize("name", list(targets()))
def test_export_refuses_a_setting_that_it_does_not_list(name):
    job, layout = read_config(config_of(model="gpt-4b", gpus=8, framework="torch", micro_batch=2))
    target = targets()[name]
    forgetful = replace(target, settings=tuple(set(target.settings) - {"micro_batch"}))

    with pytest.raises(InvalidInput, match="does not carry the setting micro_batch"):
        forgetful.export(job, layout)
    assert set(target.settings) <= set(declared(Job, Layout))


def test_quantised_checkpoint_is_trained_from_its_16_bit_weights():
    config = config_of(model="gpt-oss-20b", gpus=1, framework="torch", lora_rank=8, weight_bits=4)

    assert "Mxfp4Config(dequantize=True)" in " ".join(export_for(config).notes)
    assert "quantization_config" not in autotune.export(config, "torch")["model_config"]


def test_search_refuses_fp8_on_top_of_quantised_weights():
    job = {"model": "llama-3-8b", "gpu": "h100", "gpus": 1, "lora_rank": 8, "weight_bits": 4}

    with pytest.raises(InvalidInput, match="in 16 bits, not in fp8"):
        autotune.search(**job, precision="fp8", framework="torch")


def test_search_result_exports_through_the_public_functions():
    config = autotune.search(model="gpt-4b", gpus=8, framework="deepspeed", tp=1)

    settings = autotune.export(config, "DeepSpeed")

    assert settings == autotune.export(config)
    assert settings["train_batch_size"] == 128
    assert settings["zero_optimization"]["stage"] == config["zero"]
    assert "auto" not in json.dumps(settings)


@pytest.mark.parametrize(
    ("values", "target"),
    [
        ({"model": "llama-3-8b"}, "torchtitan"),
        ({"model": "llama-2-7b"}, "torchtitan"),
        ({"model": "llama-3.2-1b", "pp": 2}, "torch"),
        ({"model": "gpt-4b"}, "torch"),
    ],
)
def test_native_layout_goes_to_torchtitan_where_that_has_the_model(values, target):
    assert default_target(config_of(**values, gpus=8, framework="torch", zero=3)) == target


@pytest.mark.parametrize(
    ("target", "layout", "reason"),
    [
        ("deepspeed", {"pp": 2, "zero": 2}, "no ZeRO-2 in a pipeline"),
        ("deepspeed", {"offload": "optimizer"}, "offload needs a ZeRO stage"),
        ("deepspeed", {"offload": "full", "zero": 2}, "offloading the weights needs ZeRO-3"),
        ("deepspeed", {"tp": 4, "tp_mode": "2d", "micro_batch": 2}, "no 2d tensor parallelism"),
        ("megatron", {"zero": 3}, "is ZeRO-1, not ZeRO-3"),
        ("megatron-deepspeed", {"pp": 2, "virtual_stages": 2}, "no virtual stages"),
        ("accelerate", {"pp": 2}, "no pipeline parallelism"),
        ("transformers", {"zero": 1}, "FSDP has no ZeRO-1"),
        ("torchtitan", {"precision": "fp16"}, "no fp16"),
        ("colossalai", {"pp": 2, "zero": 3}, "no ZeRO-3 in a pipeline"),
        ("patrickstar", {"tp": 2}, "data parallelism only"),
    ],
)
def test_layout_that_a_target_cannot_express_is_refused_with_the_reason(target, layout, reason):
    config = config_of(model="gpt-4b", gpus=8, framework="torch", **layout)

    with pytest.raises(InvalidInput, match=f"to {target}: .*{reason}.*Export it to torch"):
        export_for(config, target)


@pytest.mark.parametrize(
    ("change", "target", "message"),
    [
        ({}, "deepsped", "deepspeed"),
        ({}, "vllm", "training config"),
        ({"tp": 2}, None, "is not the config's 8 GPUs"),
        ({"micro_batch": 3}, None, "global batch, 128"),
        ({"dp": "eight"}, None, "dp must be a whole number"),
        ({"gpus_per_node": 0}, None, "gpus_per_node must be"),
        ({"offload": "nvme"}, None, "offload"),
        ({"zero": 4}, None, "zero"),
        ({"stage_layers": [1, 2]}, None, "stage_layers"),
        ({"seq_len": None}, None, "has no seq_len"),
        ({"framework": None}, None, "Only a config from"),
    ],
)
def test_bad_target_or_edited_config_gets_a_message(change, target, message):
    config = config_of(model="gpt-4b", gpus=8, framework="deepspeed") | change

    with pytest.raises(InvalidInput, match=message):
        autotune.export(config, target)


def test_export_to_another_framework_says_that_the_figures_are_not_its_own():
    config = config_of(model="gpt-4b", gpus=8, framework="megatron", zero=1)

    assert "chosen for megatron" in export_for(config, "deepspeed").notes[0]
    assert not any("chosen for" in note for note in export_for(config).notes)
    assert "in place of Megatron" in stands_in(*read_config(config))


def test_shell_reads_the_launch_line_back_with_its_variables_filled_in():
    config = config_of(model="gpt-4b", gpus=16, framework="deepspeed", zero=2, offload="optimizer")
    export = export_for(config).at("it's $HOME")
    script = 'torchrun() { printf "%s\\n" "$OMP_NUM_THREADS" "$@"; }; MASTER_ADDR=first; '

    printed = subprocess.check_output(["bash", "-c", script + launch_line(export)], text=True)

    assert config["threads"] > 1
    assert printed.splitlines() == [
        str(config["threads"]),
        *["--nnodes", "2", "--nproc-per-node", "8", "--rdzv-backend", "c10d"],
        *[
            "--rdzv-endpoint",
            "first",
            "train.py",
            "--deepspeed_config",
            "it's $HOME/deepspeed.json",
        ],
    ]
    assert '--rdzv-endpoint "${env:MASTER_ADDR}"' in launch_line(export, windows=True)


def test_placeholders_become_paths_and_flags(tmp_path):
    config = config_of(model="gpt-4b", gpus=8, framework="deepspeed", zero=3, micro_batch=4)

    values, variables = write_exports(
        *read_config(config), {"deepspeed_config", "training_args", "tp"}, tmp_path
    )

    assert json.loads(Path(values["deepspeed_config"]).read_text()) == autotune.export(config)
    assert values["training_args"][:2] == ["--per_device_train_batch_size", "4"]
    assert '"auto"' in Path(values["training_args"][-1]).read_text()
    assert variables["OMP_NUM_THREADS"] == "1"
    assert unexportable(config, ["deepspeed_config"]) is None
    assert "ZeRO-3" in unexportable(config, ["deepspeed_config", "megatron_args"])
