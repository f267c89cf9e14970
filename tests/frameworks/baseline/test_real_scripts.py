"""Idioms of public repositories' launch scripts are read right, asked about, or left unedited."""

import json
import re
import subprocess

import pytest

import autotune
from autotune import InvalidInput

MODEL = "--model_name_or_path llama-3.2-1b --max_length 512 --bf16"
BATCH = "--per_device_train_batch_size 1 --gradient_accumulation_steps 8"
FLAGS = f"{MODEL} {BATCH}"
LAUNCH = f"torchrun --nproc_per_node 4 train.py {FLAGS}"
DEFAULTED = LAUNCH.replace("size 1", "size ${SIZE:-1}")
ZERO_3 = json.dumps({"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 3}})
COMPOSE = """
    services:
      vllm:
        image: vllm/vllm-openai:latest
        command:
          - --model=${MODEL:-qwen3-14b}
          - --max-model-len=8192
          - --tensor-parallel-size=${TP:-1}
        deploy:
          resources:
            reservations:
              devices:
                - driver: nvidia
                  count: 2
"""


def job_of(config):
    return config | config["evidence"]["baseline"]["settings"]


def search(baseline, **flags):
    return autotune.search(baseline=baseline, gpu="h100", **flags)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f'eval "$(conda shell.bash hook)"\nsource /opt/site/env.sh\n{DEFAULTED}', {"gpus": 4}),
        (f"[ -f .env ] && source .env\n{DEFAULTED}", {"global_batch": 32}),
        (f"source lost.sh\nSIZE=2\n{DEFAULTED}", {"global_batch": 64}),
        (
            "#SBATCH -N 2 --gpus-per-task=4\nsrun torchrun --nnodes $SLURM_NNODES "
            f"--nproc_per_node $SLURM_GPUS_PER_TASK train.py {FLAGS}",
            {"gpus": 8},
        ),
        (f"docker run --gpus 2 image accelerate launch train.py {FLAGS}", {"gpus": 2}),
        (f"{LAUNCH} --freeze_llm True --use_llm_lora 16", {"lora_rank": 16}),
        (f"{LAUNCH} --train_mode qlora --lora_rank 8", {"lora_rank": 8, "weight_bits": 4}),
        (f"{LAUNCH} --train_mode full --lora_rank 8", {"lora_rank": 0}),
        (
            LAUNCH.replace("--max_length 512", "--max_source_length 64 --max_target_length 128"),
            {"seq_len": 192},
        ),
        (LAUNCH.replace("llama-3.2-1b", "/data/Llama-3.2-1B-Instruct"), {"model": "llama-3.2-1b"}),
    ],
)
def test_script_is_read_without_a_question(save, script, expected):
    job = job_of(search(save("run.sh", script), micro_batch=1, zero=0, recompute="none"))

    assert {key: job[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("script", "flag"),
    [
        (f"source lost.sh\n{DEFAULTED}", "--global-batch"),
        (f"export $(xargs < .env)\n{DEFAULTED}", "--global-batch"),
        (f"SIZE=1\neval $(python settings.py)\n{DEFAULTED}", "--global-batch"),
        ("IDS=($(ls))\n" + LAUNCH.replace("node 4", "node ${#IDS[@]}"), "--gpus"),
        (f"sed -i s/3/2/ ./ds.json\n{LAUNCH} --deepspeed ds.json", "written by the script.*zero="),
        (f"cp other.json ds.json\n{LAUNCH} --deepspeed ds.json", "zero="),
        (LAUNCH.replace("train.py", "train_lora.py"), "--lora-rank"),
        (LAUNCH.replace("train.py", "qlora.py --lora_r 8"), "--weight-bits"),
        (f"{LAUNCH} --peft_type lora", "--lora-rank"),
        (f"{LAUNCH} --low_rank_training True", "--lora-rank"),
        (f"{LAUNCH} --tune_mm_mlp_adapter True", "--trained-parts"),
        (f"{LAUNCH} --pre_seq_len 128", "cannot be planned"),
        (LAUNCH.replace("llama-3.2-1b", "/data/Llama-3.2-1B-AWQ"), "--model"),
    ],
)
def test_what_the_script_leaves_open_is_asked(save, script, flag):
    save("ds.json", ZERO_3)

    with pytest.raises(InvalidInput, match=flag):
        search(save("run.sh", script))


@pytest.mark.parametrize("flags", ["-tp $(python count.py)", "$(cat more.txt)"])
def test_servers_unknown_split_is_asked(flags):
    line = f"vllm serve qwen3-14b --max-model-len 8192 {flags}"

    with pytest.raises(InvalidInput, match="--baseline tp=N"):
        autotune.inference(baseline=line, gpu="h100", gpus=2)

    assert job_of(autotune.inference(baseline=[line, "tp=2"], gpu="h100"))["tp"] == 2


def test_compose_file_takes_the_variables_beside_it_and_gets_the_gpus_that_it_needs(save):
    save(".env", "TP=2\n")

    config = autotune.inference(baseline=save("compose.yaml", COMPOSE), gpu="h100", gpus=4, tp=4)

    text = autotune.export(config, "baseline")["compose.yaml"]
    assert config["evidence"]["baseline"]["settings"]["tp"] == 2
    assert "--tensor-parallel-size=4" in text
    assert "count: 4" in text


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("docker run --gpus 4 image ", "--gpus 8 image"),
        ("docker run --gpus '\"device=0,1,2,3\"' image ", "device=0,1,2,3,4,5,6,7\"' image"),
        ("docker run -e CUDA_VISIBLE_DEVICES=0,1,2,3 image ", "=0,1,2,3,4,5,6,7 image"),
        ("#SBATCH --gpus-per-task=4\nsrun ", "--gpus-per-task=8"),
    ],
)
def test_more_ranks_get_more_devices(save, before, after):
    config = search(save("run.sh", before + LAUNCH), gpus=8, micro_batch=1, zero=0)

    text = autotune.export(config, "baseline")["run.sh"]

    assert after in text
    assert "--nproc_per_node 8" in text


def test_more_ranks_are_not_written_under_a_request_to_pbs(save):
    script = save("run.sh", f"#PBS -l select=1:ngpus=4\n{LAUNCH}")

    with pytest.raises(InvalidInput, match="other than Slurm"):
        autotune.export(search(script, gpus=8, micro_batch=1, zero=0), "baseline")


def test_micro_batch_stays_where_a_file_that_cannot_be_seen_may_repeat_it(save):
    text = """
        SIZE=1
        sed "s/MBSIZE/$SIZE/" template.json > ds.json
        deepspeed --num_gpus 2 pretrain_gpt.py --num-layers 4 --hidden-size 1024 --seq-length 512 \\
            --num-attention-heads 8 --micro-batch-size $SIZE --global-batch-size 64 --fp16 \\
            --deepspeed --deepspeed_config ds.json --zero-stage 1
    """

    config = search(save("run.sh", text), tp=1, pp=1)

    assert (config["micro_batch"], config["zero"]) == (1, 1)


def test_variable_that_a_usage_message_only_names_is_no_other_use(save):
    save("ds.json", ZERO_3)
    text = f"CONFIG=ds.json\nusage() {{ echo 'run.sh [CONFIG]'; }}\n{LAUNCH} --deepspeed $CONFIG\n"

    texts = autotune.export(search(save("run.sh", text), zero=2, micro_batch=1), "baseline")

    assert json.loads(texts["ds.json"])["zero_optimization"]["stage"] == 2


@pytest.mark.parametrize(
    "count", ["nvidia-smi -L | wc -l", "python -c 'import torch; print(torch.cuda.device_count())'"]
)
def test_script_that_counts_its_gpus_finds_those_of_the_search(save, count):
    line = LAUNCH.replace("node 4", "node $CARDS").replace("steps 8", "steps $((32 / CARDS))")
    script = save("run.sh", f"CARDS=$({count})\n{line}")

    config = search(script, gpus=8, micro_batch=2, zero=0)

    text = autotune.export(config, "baseline")["run.sh"]
    assert config["global_batch"] == 32
    assert "--nproc_per_node $CARDS" in text
    assert "--per_device_train_batch_size 2 --gradient_accumulation_steps 2" in text
    with pytest.raises(InvalidInput, match="--global-batch"):
        search(script, gpus=16)  # which are not one machine's


@pytest.mark.parametrize(
    ("file", "precision"),
    [
        ("qwen3-32b-Q4_K_M.gguf", "q4_k_m"),
        ("/m/Qwen3-UD-Q3_K_XL-00001-of-00002.gguf", "ud-q3_k_xl"),
    ],
)
def test_name_of_a_gguf_file_that_is_not_here_gives_its_type(file, precision):
    line = f"llama-server --model {file} --n-gpu-layers 99"

    config = autotune.inference(baseline=line, model="qwen3-32b", gpu="rtx-4090", gpus=1)

    assert config["precision"] == precision
    assert "--n-gpu-layers 99" in autotune.export(config, "baseline")["command.sh"]


def test_line_is_stored_without_its_secrets_and_runs_once_they_are_set():
    login = "docker login -u me -p hunter22"
    flags = "--data 'https://host/x?sig=c2lnbmVk&a=1' --header 'Authorization: Bearer abc123'"
    config = search(f"{login} && {LAUNCH} {flags}", micro_batch=2, zero=0)

    line = autotune.export(config, "baseline")["command.sh"]

    assert not any(each in json.dumps(config) for each in ("hunter22", "c2lnbmVk", "abc123"))
    stand_ins = 'docker() { echo "$@"; }; torchrun() { echo "$@"; }\n'
    secrets = {"LOGIN_PASSWORD": "one", "URL_SECRET": "two", "AUTH_TOKEN": "three"}
    printed = subprocess.check_output(["/bin/bash", "-c", stand_ins + line], env=secrets, text=True)
    assert all(each in printed for each in ("-p one", "sig=two&a=1", "Bearer three"))


def test_loop_on_accelerate_is_given_none_of_the_trainers_flags(save):
    line = f"accelerate launch --num_processes 4 run_clm_no_trainer.py {FLAGS} --with_tracking"
    config = search(save("run.sh", f"command -v accelerate\n{line}"))

    text = autotune.export(config, "baseline")["run.sh"]

    assert config["global_batch"] == 32
    assert re.findall(r"--\w+", text) == re.findall(r"--\w+", line)


@pytest.mark.parametrize(
    "settings",
    [
        {"task": "dpo", "reference": "precomputed", "pad_to_multiple_of": 64},
        {"task": "grpo", "num_generations": 4, "num_iterations": 2, "max_completion_length": 128}
        | {"generation_batch": 32, "generation": "colocate", "gpu_memory_utilization": 0.4}
        | {"vllm_tp": 2, "vllm_sleep": True},
    ],
)
def test_trl_arguments_that_we_export_are_read_back_as_they_were(save, settings):
    job = {"model": "llama-3.2-1b", "gpus": 2, "global_batch": 16, "seq_len": 512}
    config = autotune.search(**job, **settings, gpu="h100", framework="torch", zero=0, tp=1, pp=1)
    save("args.json", json.dumps(autotune.export(config, "transformers")))

    line = f"trl {settings['task']} --config args.json --num_processes 2"
    found = job_of(search(line, model=job["model"]))

    assert {key: found[key] for key in job | settings} == job | settings


def test_loop_is_tuned_only_if_its_jobs_can_share_a_layout(save):
    rates = f"for rate in 1e-5 2e-5; do {LAUNCH} --learning_rate $rate; done"
    models = f"for size in 1b 70b; do {LAUNCH.replace('-1b', '-$size')}; done"

    assert search(save("rates.sh", rates), micro_batch=1, zero=0)["global_batch"] == 32
    with pytest.raises(InvalidInput, match="a loop changes --model_name_or_path"):
        search(save("models.sh", models), model="llama-3.2-1b")
