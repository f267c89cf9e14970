"""A job is read as it would run, or the search asks. An export holds all of a layout, or fails."""

import json
import re

import pytest
import yaml

import autotune
from autotune import InvalidInput
from autotune.frameworks.baseline.export import with_changes

MODEL = "--model_name_or_path llama-3.2-1b --max_length 512 --bf16"
BATCH = "--per_device_train_batch_size 1 --gradient_accumulation_steps 8"
FLAGS = f"{MODEL} {BATCH}"
LAUNCH = "torchrun --nproc_per_node 4 train.py"
SIZED = f"{LAUNCH} {MODEL} --per_device_train_batch_size $SIZE --gradient_accumulation_steps 8"
SWIFT = "NPROC_PER_NODE=4 swift sft --model qwen3-8b --max_length 512"
TRL = f"trl sft --model_name_or_path qwen3-8b {BATCH}"
ZERO_3 = json.dumps({"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 3}})
AXOLOTL = "base_model: llama-3.2-1b\nsequence_len: 512\n"
FACTORY = "model_name_or_path: llama-3.2-1b\ncutoff_len: 512\nper_device_train_batch_size: 2\n"
TRAINER = "model_name_or_path: llama-3.2-1b\nbf16: true\nper_device_train_batch_size: 4\n"
MEGATRON = (
    "pretrain_gpt.py --num-layers 8 --hidden-size 4096 --num-attention-heads 32 --seq-length 512 "
    "--micro-batch-size $SIZE --global-batch-size 64 --fp16 --tensor-model-parallel-size 2"
)
GRPO = f"trl grpo --nproc_per_node 2 --model_name_or_path llama-3.2-1b {BATCH}"
GRPO += " --max_prompt_length 64"
PLAIN = {"zero": 0, "offload": "none", "recompute": "none"}


def search(baseline, **flags):
    return autotune.search(baseline=baseline, **{"gpu": "h100"} | flags)


def given_back(baseline, **flags):
    return autotune.export(search(baseline, **flags), "baseline")


def job_of(config):
    """Returns the job with the layout that it has now."""
    return config | config["evidence"]["baseline"]["settings"]


def picked(found, expected):
    return {key: found.get(key) for key in expected}


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"SIZE=2\nf() {{ local SIZE=4; }}\nf\n{SIZED}", {"global_batch": 64}),
        (f"SIZE=2\n(SIZE=4)\n{SIZED}", {"global_batch": 64}),
        (f"SIZE=2\nif [ $# -gt 0 ]; then SIZE=$1; fi\n{SIZED}", {"global_batch": 64}),
        (f"SIZE=2\n{SIZED}\nexit\n{LAUNCH} {FLAGS} --optim adafactor", {"global_batch": 64}),
        (f'[ -z "$1" ] && exit 1\nSIZE=2\n{SIZED}', {"global_batch": 64}),
        (f"read -r -d '' ALL <<END\n{FLAGS}\nEND\n{LAUNCH} $ALL", {"global_batch": 32}),
        (
            "python submit.py --queue long -- accelerate launch --num_processes 2 --use_deepspeed "
            f"--zero_stage 3 train.py {FLAGS}",
            {"gpus": 2, "framework": "deepspeed", "zero": 3},
        ),
        (f"#SBATCH -N 2\n#SBATCH --gres=gpu:8\n{LAUNCH} {FLAGS}", {"gpus": 4}),
        (f"#SBATCH -n 2\n#SBATCH --gres=gpu:8\nsrun python train.py {FLAGS}", {"gpus": 2}),
        *(
            (f"{LAUNCH} {FLAGS} --lora_r 4 {flag}", {"lora_rank": 4, "weight_bits": 4})
            for flag in ("--bits 4", "--use_4bit", "--quantization nf4", "--q_lora True")
        ),
        (
            f"{SWIFT} --tuner_type full --deepspeed zero3",
            {"precision": "bf16", "zero": 3, "recompute": "full", "global_batch": 16},
        ),
        (
            f"{SWIFT} --model_name my-bot --quant_method bnb --quant_bits 4",
            {"model": "qwen3-8b", "lora_rank": 8, "weight_bits": 4},
        ),
        (
            "NPROC_PER_NODE=8 megatron sft --model qwen3-8b --max_length 512 "
            "--tensor_model_parallel_size 4",
            {"framework": "megatron", "tp": 4, "zero": 1, "recompute": "selective", "seq_len": 512},
        ),
        (
            f"{TRL} --accelerate_config zero3",
            {"gpus": 8, "framework": "deepspeed", "zero": 3, "fused_loss": "chunked"},
        ),
        (f"{TRL} --nproc_per_node 2 --use_peft", {"gpus": 2, "weight_bits": 32}),
        (
            f"{TRL} --nproc_per_node 2 --use_peft --dtype bfloat16 --packing",
            {"weight_bits": 16, "packing": True},
        ),
        (
            f'#SBATCH -N 2\n#SBATCH --constraint=v100-32g\nSIZE=1\nexport JOB="`pwd`/{MEGATRON} '
            '--swiglu --checkpoint-activations --pad-vocab-size-to 65536"\n'
            'srun bash -c "torchrun --nnodes 2 --nproc_per_node 4 --node_rank \\$RANK $JOB"',
            {
                "gpu": "v100-32gb",
                "gpus": 8,
                "recompute": "full",
                "vocab": 65536,
                "ffn_hidden": 10880,
            },
        ),
    ],
    ids=lambda value: "",
)
def test_script_is_read_as_it_would_run(save, script, expected):
    config = search(
        save("run.sh", script), gpu=None if "gpu" in expected else "h100", micro_batch=1
    )

    assert picked(job_of(config), expected) == expected
    assert "jobs" not in " ".join(config["evidence"]["warnings"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            AXOLOTL + "adapter: QLoRA\nlora_r: 4\nload_in_4bit: true",
            {"lora_rank": 4, "weight_bits": 4},
        ),
        (
            AXOLOTL + "bf16: auto\nmicro_batch_size: 2\nbatch_size: 8",
            {"global_batch": 4, "optimizer": "adamw-bf16"},
        ),
        (AXOLOTL + "bf16: false\nfp16: false\nfloat16: true", {"precision": "fp16"}),
        (
            "all: &all {micro_batch_size: 4}\n" + AXOLOTL + "micro_batch_size: 1\n<<: *all",
            {"global_batch": 2},
        ),
        (AXOLOTL + "sample_packing: true", {"packing": True}),
        (
            AXOLOTL + "rl: dpo\nprecompute_ref_log_probs: true",
            {"task": "dpo", "reference": "precomputed"},
        ),
        (
            AXOLOTL + "micro_batch_size: 4\nrl: grpo\n"
            "trl: {num_generations: 4, use_vllm: true, vllm_mode: server}",
            {"task": "grpo", "num_generations": 4, "generation": "server", "seq_len": 1024},
        ),
        (FACTORY + "stage: dpo\npref_loss: simpo", {"task": "dpo", "reference": "none"}),
        (FACTORY + "stage: pt", {"task": "lm", "packing": True}),
        (
            TRAINER
            + "num_generations: 8\nmax_prompt_length: 128\nmax_completion_length: 256\nbeta: 0.04",
            {"task": "grpo", "seq_len": 384, "generation": "transformers", "reference": "online"},
        ),
    ],
    ids=lambda value: "",
)
def test_config_is_read_as_its_tool_does(save, text, expected):
    assert picked(job_of(search(save("job.yaml", text), gpus=2)), expected) == expected


def test_relative_path_leads_from_where_cd_has_gone(save):
    save("ds.json", ZERO_3)
    save("work/ds.json", ZERO_3.replace("3", "1"))

    config = search(save("run.sh", f"cd work\n{LAUNCH} {FLAGS} --deepspeed ds.json"))

    assert job_of(config)["zero"] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"SIZE=1\n((SIZE *= 2))\n{SIZED}", r"\$SIZE.* add --global-batch"),
        (f"SIZE=1\nlet SIZE+=1\n{SIZED}", r"\$SIZE.* add --global-batch"),
        (f"SIZE=1\nread SIZE < size.txt\n{SIZED}", r"\$SIZE.* add --global-batch"),
        (f"SIZE=1\nfor n in 1 2; do\n{SIZED}\nSIZE=2\ndone", r"\$SIZE.* add --global-batch"),
        (f"CARDS=$(nvidia-smi -L | wc -l)\nSIZE=$((32 / CARDS))\n{SIZED}", "add --global-batch"),
        (
            f"{LAUNCH} {MODEL} --batch_size 2 --output_dir out",
            "--batch_size 2 .* add --global-batch",
        ),
        (
            f"{LAUNCH} {FLAGS} --total_batch_size 512",
            "--total_batch_size 512 .* add --global-batch",
        ),
        (f"{LAUNCH} {BATCH} --model gpt2 --precision amp", "--precision amp .* add --precision"),
        (f"{LAUNCH} {FLAGS} --sharded_ddp simple", "--sharded_ddp simple .* --baseline zero="),
        (f"{LAUNCH} {FLAGS} --deepspeed gone.json", "gone.json was not found"),
        (f"{LAUNCH} {FLAGS} $(cat more.txt)", "may hold further flags"),
        (f"{LAUNCH} {FLAGS} --lora_r 4 --quantize_base", "--quantize_base .* add --weight-bits"),
        (f"{SWIFT} --tuner_type $1 --lora_rank 4", r"--tuner_type \(\$1\).* add --lora-rank"),
        (f"torchrun --nnodes=<how many> --nproc_per_node=8 t.py {FLAGS}", "--nnodes .* add --gpus"),
        (f"{LAUNCH} {FLAGS} --load_in_4bit", "add --lora-rank"),
        (f"{LAUNCH} {FLAGS} --beta 0.1", "--beta 0.1 .* --task dpo"),
        (f"torchrun run_orpo.py {FLAGS}", "run_orpo.py.* --task dpo"),
        (f"deepspeed --hostfile hosts --num_gpus 8 train.py {FLAGS}", "--hostfile .* add --gpus"),
        (f"python submit.py --num_nodes 4 -- {LAUNCH} {FLAGS}", "--num_nodes 4 .* add --gpus"),
        (
            f"{LAUNCH} --model_name_or_path qwen3-8b --bf16 --lora_r 4 "
            "--per_device_train_batch_size 16",
            "Add --seq-len",
        ),
        (
            "model:\n  _component_: torchtune.models.lora_llama3\nbatch_size: 2",
            "torchtune .*-- COMMAND",
        ),
        ("deepspeed --module openrlhf.cli.train_sft --max_len 512", "OpenRLHF .*-- COMMAND"),
        ("python -m verl.trainer.main_ppo data.train_batch_size=8", "verl .*-- COMMAND"),
        (f"trl kto {FLAGS}", "KTO.*-- COMMAND"),
        (FACTORY + "stage: ppo", "ppo .*-- COMMAND"),
        (
            f"SIZE=1\ntorchrun --nproc_per_node 20 {MEGATRON} --pipeline-model-parallel-size 5 "
            "--deepspeed --pp-partition-method 'type:transformer|embedding'",
            "8 layers and two embeddings fill 5 stages, at dp 2",
        ),
        (AXOLOTL + "rl: kto", "kto .*-- COMMAND"),
    ],
    ids=lambda value: "",
)
def test_what_would_be_a_guess_exits_with_2_and_says_what_to_add(save, cli, text, message):
    result = cli("search", "--baseline", save("job", text), "--gpu", "h100", "--trials", 0)

    assert result.exit_code == 2
    assert re.search(message, " ".join(result.stderr.split()))


def test_answers_to_the_questions_give_a_baseline(save):
    script = save("run.sh", f"{LAUNCH} {MODEL} --batch_size 2")

    config = search([script, "zero=0,micro_batch=2,recompute=none"], global_batch=64)

    assert picked(job_of(config), ["micro_batch", "accumulation"]) == {
        "micro_batch": 2,
        "accumulation": 8,
    }
    with pytest.raises(InvalidInput, match="nothing was written"):  # no flag of its own is ours
        autotune.export(config, "baseline")


def test_batch_of_fewer_processes_is_traced_to_them():
    with pytest.raises(InvalidInput, match=r"4 processes .* --global-batch 32"):
        search(f"{LAUNCH} {MODEL} --per_device_train_batch_size 1", gpus=32)


def test_log_that_counts_tokens_gives_the_samples_length(save):
    record = {"step": 10, "num_input_tokens_seen": 32_000, "train_samples_per_second": 100.0}
    log = save("trainer_state.json", json.dumps({"log_history": [record]}, indent=1))

    assert search(f"{LAUNCH} {FLAGS}", baseline_log=log)["sample_lengths"] == [100]


def test_shared_file_stays_and_the_launch_gets_its_own(save):
    save("ds.json", ZERO_3)
    other = f"{LAUNCH} --per_device_train_batch_size 1 --deepspeed $CONFIG\n"
    script = save("run.sh", f"CONFIG=ds.json\n{LAUNCH} {FLAGS} --deepspeed $CONFIG\n{other}")

    texts = given_back(script, **PLAIN | {"zero": 1}, micro_batch=1)

    assert texts["run.sh"] == f"CONFIG=ds.json\n{LAUNCH} {FLAGS} --deepspeed ds.tuned.json\n{other}"
    assert (texts["ds.json"], texts["ds.tuned.json"]) == (ZERO_3, ZERO_3.replace("3", "1"))


def test_search_does_not_propose_a_change_to_a_config_that_cannot_be_copied(save):
    launches = f"{LAUNCH} {FLAGS} --deepspeed ds.json\npython convert.py ds.json"
    script = save("run.sh", f"cat <<END > ds.json\n{ZERO_3}\nEND\n{launches}")

    config = search(script)

    assert (config["zero"], config["micro_batch"]) == (3, 8)
    assert ZERO_3 in autotune.export(config, "baseline")["run.sh"]
    with pytest.raises(InvalidInput, match="could not be changed to zero 1"):
        given_back(script, zero=1)


def test_other_server_keeps_its_split(save):
    other = "vllm serve llama-3-70b -tp $TP\n"
    script = save("run.sh", f"TP=2\nvllm serve llama-3-8b -tp $TP --max-num-seqs 8 &\n{other}")

    config = autotune.inference(baseline=script, gpu="h100", tp=1, pp=1)

    text = autotune.export(config, "baseline")["run.sh"]
    assert text.startswith("TP=2\n") and "-tp 1 " in text and text.endswith(other)


@pytest.mark.parametrize(
    "command",
    [
        "--model qwen3-8b --tensor-parallel-size 2 --max-model-len 4096",
        ">\n      --model qwen3-8b\n      --tensor-parallel-size 2\n      --max-model-len 4096",
        '["--model", "qwen3-8b", "--tensor-parallel-size", "2", "--max-model-len", "4096"]',
        "\n      - --model=qwen3-8b\n      - -tp=2\n      - --max-model-len=4096",
    ],
    ids=["line", "folded", "list", "block"],
)
def test_compose_file_is_read_and_stays_valid(save, command):
    text = f"services:\n  chat:\n    image: vllm/vllm-openai:v1\n    command: {command}\n"

    config = autotune.inference(baseline=save("compose.yml", text), gpu="h100", tp=2, max_batch=77)

    new = yaml.safe_load(autotune.export(config, "baseline")["compose.yml"])["services"]["chat"]
    words = new["command"] if isinstance(new["command"], list) else new["command"].split()
    assert (config["model"], config["gpus"]) == ("qwen3-8b", 2)
    assert "--max-num-seqs 77 " in " ".join(words).replace("=", " ") and " " not in "".join(words)


@pytest.mark.parametrize(
    "sizes",
    [
        "micro_batch_size: &size 1\neval_batch_size: *size\n",
        "eval_batch_size: &size 1\nmicro_batch_size: *size\n",
        "evaluation: &both\n  micro_batch_size: 1\n<<: *both\n",
    ],
)
def test_keys_that_share_an_anchor_keep_their_value(save, sizes):
    text = f"{AXOLOTL}{sizes}gradient_accumulation_steps: 8\n"

    new = given_back(save("job.yaml", text), gpus=2, **PLAIN, micro_batch=4)["job.yaml"]

    changes = {"micro_batch_size": 4, "gradient_accumulation_steps": 2}
    assert yaml.safe_load(new) == yaml.safe_load(text) | changes


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        (
            "CUDA_VISIBLE_DEVICES=4,5 torchrun --nproc_per_node 2",
            "CUDA_VISIBLE_DEVICES=0,1,4,5 torchrun --nproc_per_node 4",
        ),
        (
            "accelerate launch --gpu_ids 0,1 --num_processes 2",
            "accelerate launch --gpu_ids 0,1,2,3 --num_processes 4",
        ),
        (
            "CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node $(count_cards)",
            "CUDA_VISIBLE_DEVICES=0,1,2,3 torchrun --nproc_per_node 4",
        ),
        ("deepspeed --include localhost:0,1", "deepspeed --include localhost:0,1,2,3"),
        (
            "#SBATCH --ntasks-per-node=2 --gres=gpu:2\nsrun python",
            "#SBATCH --ntasks-per-node=4 --gres=gpu:4\nsrun python",
        ),
    ],
)
def test_more_gpus_reach_device_lists_and_task_counts(save, start, expected):
    texts = given_back(save("run.sh", f"{start} t.py {FLAGS}"), gpus=4, **PLAIN, micro_batch=1)

    assert texts["run.sh"] == f"{expected} t.py {FLAGS}".replace("steps 8", "steps 4")


def test_launch_that_cannot_reach_more_nodes_is_not_written():
    with pytest.raises(InvalidInput, match="cannot start 16 ranks on 2 node"):
        given_back(f"torchrun --standalone --nproc_per_node 8 t.py {FLAGS}", gpus=16)


def test_flag_and_written_config_change_together(save):
    config = '{"train_micro_batch_size_per_gpu": $SIZE, "gradient_accumulation_steps": 8}'
    launch = f"torchrun --nproc_per_node 4 {MEGATRON} --deepspeed --deepspeed_config ds.json"
    text = f"SIZE=4\ncat <<END > ds.json\n{config}\nEND\n{launch} --checkpoint-activations\n"

    texts = given_back(
        save("run.sh", text), tp=2, pp=1, sequence_parallel=False, **PLAIN, micro_batch=2
    )

    expected = text.replace("SIZE=4", "SIZE=2").replace('steps": 8', 'steps": 16')
    assert texts["run.sh"] == expected.replace(" --checkpoint-activations", "")


@pytest.mark.parametrize(
    ("line", "pins", "written"),
    [
        (f"{LAUNCH} {FLAGS}", {"zero": 3}, '{"sync_each_batch": true}'),
        (
            f"{SWIFT} --deepspeed zero3",
            {"zero": 2, "offload": "optimizer"},
            "--deepspeed zero2_offload",
        ),
        (f"{TRL} --use_peft --accelerate_config zero3", {"zero": 2}, "--accelerate_config zero2"),
        (
            f"{GRPO} --steps_per_generation 16",
            {"micro_batch": 2},
            "steps 4 --max_prompt_length 64 --steps_per_generation 8",
        ),
        (
            f"{GRPO} --use_vllm",
            {"gpu_memory_utilization": 0.2},
            "--vllm_gpu_memory_utilization 0.2",
        ),
    ],
    ids=["sync", "swift", "trl", "generation batch", "vllm"],
)
def test_key_that_the_layout_needs_is_written(line, pins, written):
    assert written in given_back(line, **PLAIN | {"micro_batch": 1} | pins)["command.sh"]


def test_llama_factory_is_moved_to_fsdp2_but_not_to_a_zero_3_that_it_refuses(save):
    plain = save("plain.yaml", FACTORY + "finetuning_type: full\nbf16: true\n")
    save("ds.json", ZERO_3.replace("3", "2"))
    pure = (
        "model_name_or_path: qwen3-14b\nfinetuning_type: full\npure_bf16: true\ndeepspeed: ds.json"
    )

    new = yaml.safe_load(given_back(plain, gpus=2, zero=3, offload="none")["plain.yaml"])

    assert (new["fsdp"], new["fsdp_config"]) == ("full_shard auto_wrap", {"version": 2})
    assert search(save("pure.yaml", pure), gpus=8)["zero"] < 3


@pytest.mark.parametrize(
    "line",
    [
        f"torchrun train.py {FLAGS} --lora_r 4",
        f"CUDA_VISIBLE_DEVICES=0,1 python train.py {FLAGS}",
        f"{LAUNCH} {FLAGS} --lora_r 4 --load_in_4bit",
    ],
    ids=["one GPU", "no launcher", "quantised in code"],
)
def test_fsdp_is_not_proposed_where_it_would_not_start(line):
    config = search(line)

    shown = [config, *(each["settings"] for each in config["evidence"]["alternatives"])]
    assert {each["zero"] for each in shown} == {0}


def test_setting_beside_the_files_does_not_stop_the_edit_of_its_flag():
    line = f"{LAUNCH} {FLAGS} --gradient_checkpointing"

    texts = given_back([line, "recompute=full"], **PLAIN, micro_batch=1)

    assert texts["command.sh"] == f"{LAUNCH} {FLAGS}\n"


def test_observed_setting_is_changed_only_where_the_files_set_it(save):
    before = {"gpus": 4, "dp": 4, "global_batch": 32, "framework": "torch", "recompute": "full"}
    before |= {"micro_batch": 1, "accumulation": 8}
    change = (before, {"recompute": "none"}, {"dataloader_num_workers": 2})
    save("flag.sh", f"{LAUNCH} {FLAGS} --gradient_checkpointing\n")
    save("code.sh", f"{LAUNCH} {FLAGS}\n")

    text = with_changes(["bash", "flag.sh"], *change).texts["flag.sh"]

    assert text.replace("--dataloader_num_workers 2 ", "", 1) == f"{LAUNCH} {FLAGS}\n" != text
    with pytest.raises(InvalidInput, match="recompute none"):
        with_changes(["bash", "code.sh"], *change)


def test_present_layout_that_cannot_be_planned_is_named_as_the_cause(save):
    sizes = "dp_shard_size: 4\ntensor_parallel_size: 2\nfsdp_version: 2\ncut_cross_entropy: true\n"

    with pytest.raises(InvalidInput, match=r"layout of your files .* which tp would split"):
        search(save("job.yaml", f"{AXOLOTL}{sizes}fsdp_config: {{offload_params: false}}"))


def test_flags_alone_stay_flags_where_the_layout_needs_a_variable(save):
    flags = f"{FLAGS} --deepspeed {save('ds.json', ZERO_3)}"

    texts = given_back(flags, gpus=4, **PLAIN | {"zero": 3, "offload": "optimizer"}, micro_batch=1)

    assert texts["command.sh"] == f"{flags}\n" and "offload_optimizer" in texts["ds.json"]


def test_server_on_more_gpus_is_let_to_see_them():
    line = "CUDA_VISIBLE_DEVICES=0 vllm serve llama-3-8b --max-model-len 4096"

    config = autotune.inference(baseline=line, gpu="h100", gpus=2, tp=2)

    assert autotune.export(config, "baseline")["command.sh"].startswith("CUDA_VISIBLE_DEVICES=0,1 ")
