"""`export --to baseline` changes the layout's keys, and nothing else."""

import json
import os
import shlex
from pathlib import Path
from textwrap import dedent

import pytest

import autotune
from autotune import InvalidInput

JOB = {"model": "gpt-4b", "gpus": 8, "seq_len": 512}
BATCH = "--per_device_train_batch_size 8 --bf16"
DEEPSPEED = """
    {
    \t// What the Trainer knows is left to it.
    \t"train_batch_size": "auto",
    \t"train_micro_batch_size_per_gpu": "auto",
    \t"optimizer": {"type": "AdamW", "params": {"lr": 1.5e-5}},
    \t"zero_optimization": {
    \t\t"stage": 2
    \t}
    }
"""
SCRIPT = """
    export HF_TOKEN=hf_abcdefghijklmnopqrstuvwxyz
    BATCH=1  # for training and for evaluation
    STEPS=$((16 / 2))
    deepspeed --num_gpus 8 train.py --deepspeed configs/ds.json --bf16 \\
        --per_device_train_batch_size $BATCH --per_device_eval_batch_size $BATCH \\
        --gradient_accumulation_steps=$STEPS --hub_token hunter2 \\
        --gradient_checkpointing
"""


def given_back(baseline, **pins):
    return autotune.export(autotune.search(baseline=baseline, **JOB | pins), "baseline")


def changed(text, *pairs):
    text = dedent(text).lstrip("\n")
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    return text


@pytest.fixture
def run(save):
    save("configs/ds.json", DEEPSPEED)
    return save("run.sh", SCRIPT)


@pytest.mark.parametrize(("start", "ending"), [("", "\n"), ("\ufeff", "\r\n")])
def test_only_the_keys_of_the_layout_change(run, start, ending):
    def as_saved(text):
        return start + text.replace("\n", ending)

    for name in (run, "configs/ds.json"):
        Path(name).write_bytes(as_saved(Path(name).read_text()).encode())

    texts = given_back(run, zero=3, offload="optimizer", micro_batch=4, recompute="none", threads=3)

    offload = '"stage": 3,\n\t\t"offload_optimizer": {"device": "cpu"}'
    offload += ',\n\t\t"stage3_gather_16bit_weights_on_model_save": true'
    assert texts["ds.json"] == as_saved(changed(DEEPSPEED, ('"stage": 2', offload)))
    assert texts["run.sh"] == as_saved(
        changed(
            SCRIPT,
            ("train_batch_size $BATCH", "train_batch_size 4"),  # evaluation keeps the variable
            ("$((16 / 2))", "2"),
            ("deepspeed --num", "OMP_NUM_THREADS=3 deepspeed --num"),
            (" \\\n    --gradient_checkpointing", ""),
        )
    )


def test_command_writes_the_files_and_prints_the_difference_but_no_secret(run, cli):
    os.chmod(run, 0o700)
    before = Path(run).read_bytes()
    autotune.search(baseline=run, **JOB, zero=1, offload="none", micro_batch=2, study="mine")

    result = cli("export", "mine", "--to", "baseline", "--output", "new")

    assert sorted(os.listdir("new")) == ["ds.json", "run.sh"]
    assert os.stat("new/run.sh").st_mode & 0o777 == 0o700
    assert Path(run).read_bytes() == before
    assert '-"stage":2+"stage":1' in "".join(result.stdout.split())
    stored = b"".join(path.read_bytes() for path in Path("studies").rglob("*") if path.is_file())
    for secret in ("hunter2", "hf_abcdef"):
        assert secret in Path("new/run.sh").read_text()
        assert secret not in result.stdout and secret.encode() not in stored


def test_originals_are_never_replaced(run, cli):
    before = Path(run).read_bytes()
    autotune.search(baseline=run, **JOB, micro_batch=2, study="mine")

    result = cli("export", "mine", "--to", "baseline", "--output", ".")

    assert result.exit_code == 2 and "is an input" in result.stderr
    assert Path(run).read_bytes() == before and not Path("ds.json").exists()


def test_file_that_has_changed_or_gone_is_named(run):
    config = autotune.search(baseline=run, **JOB, micro_batch=2)

    Path("configs/ds.json").write_text("{}")
    with pytest.raises(InvalidInput, match=r"ds\.json has changed since the search"):
        autotune.export(config, "baseline")
    Path("configs/ds.json").unlink()
    with pytest.raises(InvalidInput, match=r"ds\.json is no longer there"):
        autotune.export(config, "baseline")


def test_search_without_files_or_for_another_framework_is_refused(run):
    with pytest.raises(InvalidInput, match="given none of your files"):
        given_back("zero=3", framework="deepspeed", tp=1, pp=1)
    with pytest.raises(InvalidInput, match="Your files run on deepspeed"):
        given_back(run, framework="torch", tp=1, pp=1)


def test_global_batch_stays_on_more_gpus_and_a_derived_variable_is_left_to_follow(save):
    text = """
        #SBATCH --nodes=1
        TP=1
        MICRO=2
        ARGS=(
            --tensor-model-parallel-size $TP
            --micro-batch-size $MICRO
            --recompute-granularity full  # or it does not fit
            --recompute-method uniform --recompute-num-layers 1
        )
        srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 8 pretrain_gpt.py ${ARGS[@]} --bf16
    """
    grid = {"gpus": 16, "tp": 2, "pp": 1, "cp": 1, "sequence_parallel": False}

    texts = given_back(save("run.sh", text), **grid, zero=0, recompute="none", micro_batch=1)

    assert texts["run.sh"] == changed(
        text,
        ("nodes=1", "nodes=2"),
        ("TP=1", "TP=2"),
        ("srun", "CUDA_DEVICE_MAX_CONNECTIONS=1 srun"),
        ("MICRO=2", "MICRO=1"),
        ("    --micro-batch", "    --global-batch-size 16\n    --micro-batch"),
        ("--recompute-granularity full  ", ""),
        ("    --recompute-method uniform --recompute-num-layers 1\n", ""),
    )


def test_yaml_keeps_its_comments_and_takes_up_fsdp(save):
    text = """
        base_model: gpt-4b
        micro_batch_size: 1   # was 2
        gradient_accumulation_steps: 8
        fsdp_config:
        bf16: auto
        gradient_checkpointing: True
        # the end
    """

    texts = given_back(save("a.yml", text), zero=2, offload="none", micro_batch=4, recompute="none")

    fsdp = (
        "fsdp_config:\n  auto_wrap_policy: TRANSFORMER_BASED_WRAP\n  reshard_after_forward: false"
    )
    sync = "accelerator_config:\n  gradient_accumulation_kwargs:\n    sync_each_batch: true"
    assert texts["a.yml"] == changed(
        text,
        ("size: 1", "size: 4"),
        ("steps: 8", "steps: 2"),
        ("fsdp_config:", fsdp),
        ("True", f"False\nfsdp_version: 2\n{sync}"),
    )


def test_pin_that_the_files_cannot_hold_is_refused_by_name(save):
    config = save("ds.json", '{"train_batch_size": 32, "train_micro_batch_size_per_gpu": 1}')

    with pytest.raises(InvalidInput, match="could not be changed to recompute full"):
        given_back(config, zero=2, offload="none", micro_batch=2, recompute="full")


@pytest.mark.parametrize("zero", [0, 2, 3])
def test_trainer_and_deepspeed_accept_the_changed_files(save, zero):
    from deepspeed.runtime.zero.config import get_zero_config
    from transformers import HfArgumentParser, TrainingArguments

    offload = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    config = save("ds.json", json.dumps({"zero_optimization": {"stage": 3, **offload}}))
    pins = {
        "model": "gpt-4b",
        "layers": 4,
        "zero": zero,
        "offload": "none",
        "micro_batch": 2,
        "recompute": "full",
    }

    engine = get_zero_config(json.loads(given_back([config, BATCH], **pins)["ds.json"]))
    line = given_back("--use_cpu false --per_device_train_batch_size 8 --optim adamw_torch", **pins)
    parser = HfArgumentParser(TrainingArguments)
    parsed = parser.parse_args(shlex.split(line["command.sh"]))

    assert (engine.stage, engine.offload_optimizer.device) == (zero, "none")
    assert (parsed.per_device_train_batch_size, parsed.gradient_accumulation_steps) == (2, 4)
    assert parsed.gradient_checkpointing
    assert parsed.fsdp == {0: None, 2: "shard_grad_op auto_wrap", 3: "full_shard auto_wrap"}[zero]


def test_serving_line_comes_back_with_its_key_as_a_variable():
    line = "vllm serve llama-3-8b --api-key sesame --tensor-parallel-size 4 --max-num-seqs 16"
    config = autotune.inference(baseline=line, tp=2, pp=1, replicas=2, max_batch=32)

    assert "sesame" not in json.dumps(config)
    assert autotune.export(config, "baseline")["command.sh"] == (
        "vllm serve llama-3-8b --api-key $API_KEY --data-parallel-size 2 --tensor-parallel-size 2 "
        "--max-num-seqs 32\n"
    )


def test_fsdp_options_change_in_a_launch_whose_program_is_a_variable():
    line = 'torchrun --nproc_per_node 8 $SCRIPT --bf16 --fsdp "full_shard auto_wrap offload"'

    texts = given_back(line, zero=2, offload="none", recompute="full", micro_batch=8)

    assert '--fsdp "shard_grad_op auto_wrap"' in texts["command.sh"]
    assert "--gradient_checkpointing true" in texts["command.sh"].partition("$SCRIPT")[2]


def test_dict_comes_back_with_the_same_global_batch_on_other_gpus():
    sizes = {"train_batch_size": 64, "train_micro_batch_size_per_gpu": 2}
    config = sizes | {"gradient_accumulation_steps": 8, "bf16": {"enabled": True}}

    texts = given_back(config, zero=2, offload="none", micro_batch=2)

    new = {"gradient_accumulation_steps": 4, "zero_optimization": {"stage": 2}}
    assert json.loads(texts["config.json"]) == config | new
