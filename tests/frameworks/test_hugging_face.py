import json
import os
from unittest import mock

import pytest
import torch
from accelerate import FullyShardedDataParallelPlugin, ParallelismConfig, init_empty_weights
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.state import AcceleratorState
from accelerate.utils.launch import prepare_deepspeed_cmd_env, prepare_multi_gpu_env
from peft import LoraConfig, get_peft_model
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    HfArgumentParser,
    TrainingArguments,
)
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import autotune
from autotune.errors import InvalidInput
from autotune.frameworks.transformers_model import attention_implementation
from autotune.jobs.training.config import read_config
from autotune.jobs.training.export import export_for
from autotune.jobs.training.job import resolve_job
from autotune.jobs.training.layout import layout_from
from autotune.specs.inputs.files import package_data
from tests.frameworks.configs import config_of, hub_model, refusal_of, write_files

# The entries that come before the hybrids and the models with latent attention.
DECODERS = list(package_data("frameworks", "hyperparameters.yaml")["architectures"])
DECODERS = DECODERS[: DECODERS.index("qwen3_moe") + 1]


@pytest.fixture(autouse=True)
def own_state(monkeypatch):
    # The launcher would try its port on this machine.
    monkeypatch.setattr("accelerate.utils.launch.is_port_in_use", lambda port: False)
    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    unset_hf_deepspeed_config()


def exported(target, **values):
    job = {"model": hub_model(), "gpus": 8, "global_batch": 64, "micro_batch": 2}
    export = export_for(config_of(**job | values), target)
    write_files(export)
    return export


def parsed_by_accelerate(export):
    variables = {"$MASTER_ADDR": "127.0.0.1", "$NODE_RANK": "1"}
    words = [variables.get(word, word) for word in export.argv[2:]]
    return _validate_launch_command(launch_command_parser().parse_args(words))[0]


def parsed_by_transformers(export):
    flags = [*export.argv[export.argv.index("train.py") + 1 :], "--use_cpu"]
    return HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(flags)[0]


@pytest.mark.parametrize(("zero", "offload"), [(2, "none"), (3, "full")])
def test_accelerate_makes_the_planned_fsdp_plugin(zero, offload):
    export = exported("accelerate", framework="torch", zero=zero, offload=offload, recompute="full")

    arguments = parsed_by_accelerate(export)
    os.environ.update(prepare_multi_gpu_env(arguments))
    plugin = FullyShardedDataParallelPlugin()

    assert (plugin.fsdp_version, plugin.reshard_after_forward) == (2, zero == 3)
    assert (type(plugin.cpu_offload).__name__ == "CPUOffloadPolicy") == (offload == "full")
    assert plugin.activation_checkpointing
    assert (arguments.nproc_per_node, arguments.mixed_precision) == ("8", "bf16")


def test_accelerate_takes_tensor_and_context_parallelism():
    export = exported("accelerate", framework="torch", zero=3, tp=2, cp=2)

    variables = prepare_multi_gpu_env(parsed_by_accelerate(export))

    sizes = [variables[f"PARALLELISM_CONFIG_{name}_SIZE"] for name in ("DP_SHARD", "TP", "CP")]
    assert sizes == ["2", "2", "2"]


def test_accelerate_takes_ulysses_on_deepspeed():
    export = exported("accelerate", framework="deepspeed", zero=3, cp=4)

    arguments = parsed_by_accelerate(export)
    arguments.deepspeed_fields_from_accelerate_config = ""  # as launch_command adds it
    os.environ.update(prepare_deepspeed_cmd_env(arguments)[1])
    split = ParallelismConfig()

    assert (split.sp_size, split.dp_shard_size, split.sp_backend) == (4, 2, "deepspeed")
    assert split.sp_handler.sp_attn_implementation == "sdpa"


def test_ring_attention_and_dp_shard_reach_the_trainer_through_accelerate():
    export = exported(None, framework="torch", zero=3, cp=2, dp_shard=4, recompute="full")

    os.environ.update(prepare_multi_gpu_env(parsed_by_accelerate(export)))
    split = ParallelismConfig()
    arguments = json.loads(export.files["training_args.json"])

    assert (split.dp_replicate_size, split.dp_shard_size, split.cp_size) == (2, 2, 2)
    assert TrainingArguments(**arguments, use_cpu=True).gradient_accumulation_steps == 8
    with pytest.raises(InvalidInput, match="Export it to accelerate"):
        exported("transformers", framework="torch", zero=3, cp=2)


def test_trainer_takes_the_software_settings():
    software = {"fused_loss": "linear_cross_entropy", "compile": True, "activation_offload": True}
    export = exported(
        "transformers", framework="torch", zero=3, recompute="full", recompute_layers=2, **software
    )

    arguments = parsed_by_transformers(export)

    assert arguments.use_liger_kernel and arguments.torch_compile
    assert arguments.activation_checkpointing_kwargs == {"every_n_layers": 2, "offload": True}
    assert not arguments.fsdp_plugin_args["activation_checkpointing"]


@pytest.mark.parametrize(
    "name",
    [
        "deepseek-v3",
        "qwen3-30b-a3b",
        "gpt-oss-20b",
        "gemma-3-27b",
        "qwen3.5-35b-a3b",
        "t5-v1.1-xxl",
    ],
)
def test_peft_adds_as_many_adapter_parameters_as_were_planned(name):
    from autotune.workloads.training import hugging_face

    layers = {} if name.startswith("t5") else {"layers": 4}
    job = resolve_job({"model": name, "gpus": 1, "lora_rank": 4} | layers, detect=False)
    layout = layout_from({"framework": "torch"}, job)

    model = hugging_face.empty_model(
        job, layout, hugging_face.model_config(job, job.model.hf_config)
    )

    planned = autotune.estimate(name, gpus=1, lora_rank=4, **layers)["trained_parameters"]
    assert model.get_nb_trainable_parameters()[0] == pytest.approx(planned, rel=0.01)


def test_accelerate_starts_deepspeed_on_two_nodes_without_ssh():
    export = exported("accelerate", framework="deepspeed", gpus=16, zero=3, offload="optimizer")

    arguments = parsed_by_accelerate(export)
    arguments.deepspeed_fields_from_accelerate_config = ""  # as launch_command adds it
    command, variables = prepare_deepspeed_cmd_env(arguments)

    assert command is None
    assert (arguments.nnodes, arguments.nproc_per_node, arguments.node_rank) == ("2", "8", 1)
    assert variables["ACCELERATE_DEEPSPEED_ZERO_STAGE"] == "3"
    assert variables["ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE"] == "cpu"
    assert variables["ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE"] == "none"
    assert variables["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] == "2"


@pytest.mark.parametrize("through", ["flags", "file"])
def test_training_arguments_hold_the_fsdp_layout(through):
    export = exported("transformers", framework="torch", zero=2, offload="full", recompute="full")

    if through == "flags":
        arguments = parsed_by_transformers(export)
    else:
        arguments = TrainingArguments(
            **json.loads(export.files["training_args.json"]), use_cpu=True
        )

    plugin = arguments.fsdp_plugin_args
    assert (arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps) == (2, 4)
    assert (plugin["fsdp_version"], plugin["reshard_after_forward"]) == (2, False)
    assert plugin["cpu_offload"] and plugin["activation_checkpointing"]
    assert arguments.bf16 and not arguments.gradient_checkpointing
    assert arguments.accelerator_config.gradient_accumulation_kwargs == {"sync_each_batch": True}


def test_trainer_finds_no_conflict_with_its_deepspeed_config():
    export = exported("transformers", framework="deepspeed", zero=3, offload="full", tp=2)
    export.argv.extend(["--learning_rate", "0.003", "--max_grad_norm", "0.5"])

    arguments = parsed_by_transformers(export)
    filled = arguments.hf_deepspeed_config
    filled.trainer_config_finalize(arguments, model=None, num_training_steps=10)

    assert '"auto"' not in json.dumps(filled.config)
    assert filled.config["optimizer"]["params"]["lr"] == 0.003
    assert filled.config["gradient_accumulation_steps"] == 8
    assert filled.config["tensor_parallel"] == {"autotp_size": 2}
    assert filled.is_zero3() and filled.is_offload() and filled.dtype() == torch.bfloat16


def test_qlora_settings_are_the_arguments_of_their_classes():
    job = {"lora_rank": 16, "lora_targets": "q,v", "weight_bits": 4, "optimizer": "adamw-8bit"}
    export = exported("transformers", framework="torch", **job)

    lora = LoraConfig(**json.loads(export.files["lora_config.json"]))
    quantised = BitsAndBytesConfig(**json.loads(export.files["quantization_config.json"]))

    assert (lora.r, lora.target_modules) == (16, {"q_proj", "v_proj"})
    assert quantised.load_in_4bit and quantised.bnb_4bit_quant_storage == torch.bfloat16
    assert parsed_by_transformers(export).optim == "adamw_bnb_8bit"


@pytest.mark.parametrize("model_type", DECODERS)
def test_lora_targets_name_every_linear_layer_of_the_architecture(model_type):
    sizes = {"num_hidden_layers": 1, "num_key_value_heads": 8, "pad_token_id": 0}
    name = hub_model(model_type, **sizes)
    export = export_for(config_of(model=name, gpus=1, lora_rank=4, framework="torch"))
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    in_blocks = {
        name.removesuffix(".weight")
        for name, parameter in model.named_parameters()
        if ".0." in name and parameter.dim() > 1 and not name.endswith("mlp.gate.weight")
    }

    adapted = get_peft_model(model, LoraConfig(**json.loads(export.files["lora_config.json"])))

    assert {*adapted.targeted_module_names, *adapted.targeted_parameter_names} == in_blocks


@pytest.mark.parametrize("model_type", DECODERS)
def test_planned_attention_and_tensor_split_are_ones_that_the_architecture_has(model_type):
    model = hub_model(model_type, num_key_value_heads=8)
    config = config_of(model=model, gpus=2, framework="deepspeed", tp=2, attention="flash")
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[model_type]]
    plan = CONFIG_MAPPING[model_type].base_model_tp_plan or {}

    attention = attention_implementation(*read_config(config))

    assert (attention == "sdpa") == model_class._supports_sdpa
    assert "flash" not in attention or model_class._supports_flash_attn
    beyond_autotp = "AutoTP cannot split" in (refusal_of(config, "deepspeed") or "")
    assert beyond_autotp == ("rowwise_split_input" in plan.values())
