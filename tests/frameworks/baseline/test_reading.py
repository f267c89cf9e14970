"""What a search takes from each tool's files."""

import json

import pytest

import autotune
from autotune import InvalidInput
from autotune.frameworks.baseline.merge import with_baseline
from autotune.jobs.training.request import read_request
from autotune.jobs.training.space import layouts

MODEL = "llama-3-8b"
JOB = {"model": MODEL, "global_batch": 16}
ZERO_3 = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
}
TRAINER = "--per_device_train_batch_size 2 --gradient_accumulation_steps 4 --bf16"


def has(found, **expected):
    return {key: found.get(key) for key in expected} == expected or pytest.fail(str(found))


def test_deepspeed_json_gives_the_gpus_by_its_three_batch_sizes(save, read):
    sizes = {"train_batch_size": 64, "train_micro_batch_size_per_gpu": 2}
    config = ZERO_3 | sizes | {"gradient_accumulation_steps": 8, "bf16": {"enabled": True}}

    found = read(save("ds.json", json.dumps(config)), model=MODEL)

    assert has(found, gpus=4, global_batch=64, micro_batch=2, zero=3, offload="optimizer")
    assert has(found, framework="deepspeed", precision="bf16")


def test_auto_takes_its_values_from_the_trainer(save, read):
    found = read(save("ds.json", json.dumps(ZERO_3)), TRAINER, model=MODEL, gpus=8)

    assert has(found, global_batch=64, micro_batch=2, precision="bf16", framework="deepspeed")


def test_auto_alone_leaves_the_batch_and_the_precision_to_be_asked(save, read):
    with pytest.raises(InvalidInput, match=r"add --global-batch N\.\n.* add --precision"):
        read(save("ds.json", json.dumps(ZERO_3)), model=MODEL, gpus=8)


def test_deepspeed_json_may_have_comments_tabs_and_a_trailing_comma(save, read):
    text = '// ours\r\n{\r\n\t"zero_optimization": {"stage":2,}, # why\r\n"x": "a // b"\r\n}'

    assert has(read(save("ds.json", "\ufeff" + text), "micro_batch=1", **JOB, gpus=2), zero=2)


def test_weights_are_not_offloaded_below_zero_3(save, read):
    config = {"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}

    found = read(save("ds.json", json.dumps(config)), TRAINER, model=MODEL, gpus=2)

    assert found["offload"] == "none"
    assert "ignores offload_param" in found["told"]


def test_keys_that_are_not_modelled_are_named(save, read):
    zero = {"stage": 3, "zero_quantized_weights": True, "zero_quantized_gradients": False}
    line = f"{TRAINER} --optim lion_8bit"

    told = read(
        save("ds.json", json.dumps({"zero_optimization": zero})), line, model=MODEL, gpus=2
    )["told"]

    assert "--optim lion_8bit" in told and "zero_quantized_weights" in told
    assert "zero_quantized_gradients" not in told


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        ("fsdp_sharding_strategy: SHARD_GRAD_OP", {"zero": 2}),
        ("fsdp_sharding_strategy: 1", {"zero": 3}),
        ("fsdp_sharding_strategy: HYBRID_SHARD", {"zero": 3, "dp_shard": 8}),
        ("fsdp_reshard_after_forward: false", {"zero": 2}),
        ("fsdp_offload_params: true", {"zero": 3, "offload": "full"}),
        ("fsdp_activation_checkpointing: true", {"recompute": "full"}),
    ],
)
def test_accelerate_yaml_of_either_fsdp_version(save, read, block, expected):
    text = f"""
        distributed_type: FSDP
        mixed_precision: bf16
        num_machines: 2
        num_processes: 16
        fsdp_config:
          {block}
    """

    assert has(
        read(save("a.yaml", text), TRAINER, model=MODEL), gpus=16, framework="torch", **expected
    )


def test_accelerate_launch_leads_to_its_files_and_its_flags_override_them(save, read):
    save("configs/ds.json", json.dumps(ZERO_3))
    text = """
        distributed_type: DEEPSPEED
        num_processes: 8
        deepspeed_config:
          deepspeed_config_file: configs/ds.json
    """
    save("configs/accelerate.yaml", text)
    launch = "accelerate launch --config_file configs/accelerate.yaml --num_processes=4 sft.py"

    found = read(save("scripts/run.sh", f"{launch} {TRAINER} --model_name_or_path {MODEL}"))

    assert has(found, gpus=4, global_batch=32, zero=3, offload="optimizer", model=MODEL)


def test_training_arguments_as_json_hold_their_deepspeed_config(save, read):
    arguments = {"per_device_train_batch_size": 4, "fp16": True, "optim": "adamw_bnb_8bit"}
    arguments |= {"use_liger_kernel": True, "activation_checkpointing": True, "deepspeed": ZERO_3}

    found = read(save("args.json", json.dumps(arguments)), model=MODEL, gpus=2)

    assert has(found, global_batch=8, precision="fp16", optimizer="adamw-8bit", zero=3)
    assert has(found, recompute="full", fused_loss="linear_cross_entropy")


@pytest.mark.parametrize(("switch", "rank"), [("--use_peft", 32), ("--use_peft false", None)])
def test_lora_flags_count_only_where_they_are_switched_on(read, switch, rank):
    line = f"{TRAINER} {switch} --lora_r 32 --lora_target_modules q_proj v_proj --load_in_4bit"

    found = read(line, model=MODEL, gpus=1)

    assert has(found, lora_rank=rank, weight_bits=rank and 4, lora_targets=rank and ["q", "v"])


def test_axolotl_yaml(save, read):
    text = """
        base_model: llama-3-8b
        load_in_4bit: true
        adapter: qlora
        lora_r: 32
        lora_target_linear: true
        sequence_len: 4096
        micro_batch_size: 2
        gradient_accumulation_steps: 4
        optimizer: paged_adamw_8bit
        bf16: auto
        gradient_checkpointing: true
        flash_attention: true
        deepspeed:
        tiled_mlp: true
    """

    found = read(save("qlora.yml", text), gpus=2)

    assert has(found, model=MODEL, seq_len=4096, global_batch=16, lora_rank=32, weight_bits=4)
    assert has(found, optimizer="adamw-8bit", attention_kernel="fa2", framework="torch", zero=0)
    assert "not modelled: tiled_mlp." in found["told"]


def test_llama_factory_has_its_own_defaults_and_takes_overrides_on_its_line(save, read):
    save("sft.yaml", f"model_name_or_path: {MODEL}\nstage: sft\ncutoff_len: 1024\nbf16: true\n")
    line = "CUDA_VISIBLE_DEVICES=0,1 llamafactory-cli train sft.yaml per_device_train_batch_size=2"

    found = read(line)

    assert has(found, gpus=2, global_batch=4, seq_len=1024, lora_rank=8, recompute="full")


MEGATRON = (
    "torchrun --nproc_per_node 8 --nnodes 2 pretrain_gpt.py --num-layers 32 --hidden-size 4096 "
    "--num-attention-heads 32 --seq-length 2048 --micro-batch-size 1 --global-batch-size 64 --bf16 "
    "--pipeline-model-parallel-size 4 "
)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--num-layers-per-virtual-pipeline-stage 2", {"virtual_stages": 4, "stage_layers": None}),
        ("--decoder-last-pipeline-num-layers 5", {"stage_layers": [9, 9, 9, 5]}),
        (
            "--num-layers 30 --account-for-embedding-in-pipeline-split "
            "--account-for-loss-in-pipeline-split",
            {"stage_layers": [7, 8, 8, 7]},
        ),
        (
            "--pipeline-model-parallel-layout 'Et*3|(t*4|)*6t*5L'",
            {"virtual_stages": 2, "stage_layers": [7, 8, 8, 9]},
        ),
        ("--sequence-parallel", {"sequence_parallel": False}),
        ("--num-query-groups 8", {"kv_heads": None}),
        (
            "--group-query-attention --num-query-groups 8 --swiglu",
            {"kv_heads": 8, "family": "llama"},
        ),
        (
            "--recompute-granularity full --recompute-method block --recompute-num-layers 3",
            {"recompute": "full", "recompute_layers": 3},
        ),
        ("--fp8-format hybrid", {"precision": "fp8", "fp8_recipe": "delayed", "gpu": "h100-80gb"}),
    ],
)
def test_megatron_flags(read, flags, expected):
    assert has(read(MEGATRON + flags), gpus=16, pp=4, framework="megatron", **expected)


def test_flags_win_over_files_and_the_answer_says_what_was_read(save, cli):
    script = save("run.sh", MEGATRON + "--tensor-model-parallel-size 2")

    result = cli(
        "search",
        "--baseline",
        script,
        "--gpus",
        32,
        "--seq-len",
        1024,
        "--tp",
        2,
        "--pp",
        2,
        "--trials",
        0,
    )

    printed = " ".join(result.stdout.split())
    assert "on 32 x a100-80gb, batch 64 x 1,024 tokens" in printed
    assert "From run.sh (torchrun, Megatron): 2 node(s), 8 GPUs a node, layers 32" in printed
    assert "Your flags replace their gpus, seq_len." in printed


def test_search_stays_with_the_tool_unless_a_framework_is_named(save):
    job = {"model": "gpt-4b", "gpus": 8, "baseline": [save("ds.json", json.dumps(ZERO_3)), TRAINER]}

    within = autotune.search(**job)
    beyond = autotune.search(**job, framework="megatron", tp=2, pp=1)

    tried = [within, *(each["settings"] for each in within["evidence"]["alternatives"])]
    assert {(each["framework"], each["tp"], each["pp"]) for each in tried} == {("deepspeed", 1, 1)}
    assert beyond["framework"] == "megatron"
    assert beyond["evidence"]["baseline"]["settings"]["framework"] == "deepspeed"


def test_layout_that_cannot_run_on_the_new_gpus_is_left_out_with_a_warning(read):
    found = read(MEGATRON, gpus=6)

    assert "baseline" not in found
    assert "cannot run this batch on 6 GPUs" in found["told"]


@pytest.mark.parametrize("form", ["dict", "text", "file"])
def test_our_own_settings_are_still_a_baseline(save, read, form):
    forms = {
        "dict": {"tp": 2, "pp": 2},
        "text": "tp=2,pp=2",
        "file": save("b.yaml", "tp: 2\npp: 2"),
    }

    found = read(forms[form], model=MODEL)

    assert {key: int(value) for key, value in found["baseline"].items()} == {"tp": 2, "pp": 2}
    assert "baseline_files" not in found


def test_settings_beside_the_files_say_what_those_cannot(save, read):
    own = "recompute=full,micro_batch=2,accumulation=4"

    found = read(save("ds.json", json.dumps(ZERO_3)), own, model=MODEL, gpus=8, precision="bf16")

    assert has(found, zero=3, recompute="full", global_batch=64)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "vllm serve llama-3-8b -tp 2 --max-num-seqs=64 --max-model-len 32K "
            "--kv-cache-dtype fp8",
            {"engine": "vllm", "tp": 2, "gpus": 2, "max_model_len": 32768, "kv_precision": "fp8"},
        ),
        (
            "docker run --gpus all vllm/vllm-openai:latest --model llama-3-8b "
            "--tensor_parallel_size 4 --max-num-seqs 64 --gpu-memory-utilization 0.8",
            {"engine": "vllm", "tp": 4, "gpu_memory_utilization": 0.8},
        ),
        (
            "python3 -m sglang.launch_server --model-path llama-3-8b --tp 8 --dp 8 "
            "--enable-dp-attention --max-running-requests 64",
            {"engine": "sglang", "tp": 8, "attention_dp": 8, "gpus": 8, "replicas": None},
        ),
    ],
)
def test_serving_lines(read, line, expected):
    assert has(read(line, kind="inference"), model=MODEL, max_batch=64, **expected)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"zero_optimization": {"stage": 3}', "a.json: line 1 is not valid JSON"),
        ("a.yaml", "name: ci\non: push\n", "a.yaml: its keys are not those of DeepSpeed"),
        ("a.yaml", "- 1\n- 2\n", "a.yaml: it holds neither keys"),
        ("a.sh", "ls -l\n", "a.sh: it has no command that trains or serves"),
        ("a.sh", "", "a.sh: it has no command"),
        ("a.sh", "vllm serve x", "a.sh is for vLLM. Give it to `autotune inference`."),
        ("a.sh", f"python t.py {TRAINER}", "it names no model. Name the model"),
        ("a.sh", f"python t.py {TRAINER} --model_name_or_path /no/such", "/no/such, is not on"),
        (
            "a.sh",
            f"python t.py {TRAINER} --model_name_or_path $1",
            r"\(\$1\) could not be resolved",
        ),
        (
            "a.sh",
            f"torchrun --nproc_per_node $(nvidia-smi -L | wc -l) t.py {TRAINER} --model {MODEL}",
            r"--nproc_per_node \(\$\(nvidia-smi\)\) could not be resolved: add --gpus N",
        ),
        ("a.sh", "A=xx\n" + "A=$A$A\n" * 40, "grows past"),
        ("a.sh", "source a.sh\n" * 3, "nested too deeply|more than 20,000 statements"),
        ("a.yaml", "a: &a {b: *a}", "nested too deeply"),
        ("a.json", "{" + " " * 300_000 + "}", "over the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_files_get_a_message_that_names_the_cause(save, read, name, text, message):
    with pytest.raises(InvalidInput, match=message):
        read(save(name, text))


def test_megatron_model_that_is_no_plain_decoder_is_said_to_need_its_name(read):
    line = MEGATRON + "--multi-latent-attention"

    assert "no plain decoder" in read(line)["told"]
    assert "no plain decoder" not in read(line, model=MODEL)["told"]


def test_deepspeed_file_that_is_given_replaces_the_one_that_the_script_names(save, read):
    save("old.json", json.dumps(ZERO_3))
    script = save("run.sh", f"deepspeed --num_gpus 2 train.py --deepspeed old.json {TRAINER}")

    found = read(script, save("new.json", '{"zero_optimization": {"stage": 1}}'), model=MODEL)

    assert has(found, zero=1, offload="none")
    assert "run.sh names old.json, in place of which" in found["told"]


@pytest.mark.parametrize(
    ("name", "stages"), [("adamw_bnb_8bit", {0}), ("adamw_torch_8bit", {0, 2, 3})]
)
def test_fsdp_is_not_proposed_for_an_optimizer_that_cannot_update_its_shards(name, stages):
    flags = {"baseline": f"{TRAINER} --optim {name}", "model": MODEL, "gpus": 8}
    request = read_request(with_baseline(flags, "search", detect=False), detect=False)

    assert {each.zero for each in layouts(request.job, request.space, request.pins)[0]} == stages
