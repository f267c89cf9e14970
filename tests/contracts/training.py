"""Trains a tiny Llama in a real trainer, and compares what that holds with what was planned."""

import json
import re
import shlex
from pathlib import Path

import yaml

import autotune
from autotune.jobs.training.config import read_config
from autotune.jobs.training.export import export_for
from tests.frameworks.loopback import run_on_loopback

PROGRAMS = Path(__file__).resolve().parent / "programs"
LAYERS, SEQ_LEN = 4, 64
TEXT = "the quick brown fox jumps over the lazy dog " * 12  # longer than SEQ_LEN
# Two GPUs that have bf16. The trainers run on CPU ranks in their place.
JOB = {"gpu": "a100-80gb", "gpus": 2, "seq_len": SEQ_LEN, "global_batch": 8}


def write_tiny_model(folder):
    """Writes a checkpoint with random weights, and a tokenizer that has a token for each letter."""
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM

    letters = ["<unk>", "<s>", "</s>", "<pad>", *" \nabcdefghijklmnopqrstuvwxyz"]
    vocabulary = {letter: index for index, letter in enumerate(letters)}
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = LlamaConfig(num_hidden_layers=LAYERS, vocab_size=64, pad_token_id=3, **sizes)
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>")).save(str(folder / "tokenizer.json"))
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", **special}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    return str(folder)


def write_samples(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text((json.dumps(columns) + "\n") * 64)
    return str(path)


def write_case(folder, words, files):
    """Writes a program's files, and the words that follow torchrun's own."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in (files | {"command.json": json.dumps(words)}).items():
        (folder / name).write_text(text)
    return folder


def write_export(folder, config, target, **variables):
    """Writes an export as its launch line and its notes have it."""
    export = export_for(config, target)
    assert export.argv[:3] == ["torchrun", "--nproc-per-node", str(config["gpus"])]
    filled = {f"${name}": value for name, value in variables.items()}
    filled["train.py"] = str(PROGRAMS / "train.py")
    loading = dict(re.findall(r'(\w+)="(\w+)"', " ".join(export.notes)))
    loading |= {"pretrained_model_name_or_path": config["model"], "seq_len": config["seq_len"]}
    words = [filled.get(word, word) for word in export.argv[3:]]
    return write_case(folder, words, export.files | {"loading.json": json.dumps(loading)})


def rewritten(folder, example, edits, **search):
    """Edits a tool's example as a user would, searches from it, and returns the config and YAML.

    An edit of None removes its key.
    """
    values = yaml.safe_load(example.read_text()) | edits
    own = folder / "mine.yaml"
    folder.mkdir(parents=True)
    own.write_text(yaml.safe_dump({k: v for k, v in values.items() if edits.get(k, 0) is not None}))
    hardware = {"gpu": JOB["gpu"], "gpus": JOB["gpus"], "storage": folder / "study.log"}
    config = autotune.search(baseline=str(own), **hardware | search)
    return config, autotune.export(config, "baseline")[own.name]


def train_all(tool, folders, ranks=2):
    words = ["torchrun", "--nproc-per-node", ranks, PROGRAMS / "watch_trainer.py", *folders]
    cache = {"HF_HOME": str(folders[0].parent / "cache")}
    run_on_loopback(shlex.join(map(str, words)), **tool.env | cache)


def held_in(folder):
    held = json.loads((folder / "held.json").read_text())
    assert "error" not in held, held["error"]
    return held


def assert_holds_the_plan(folder, config):
    """The types that it compares are those of the blocks' matrices."""
    held = held_in(folder)
    del held["all_weights"]
    job, layout = read_config(config)
    narrow = "float32" if job.precision == "fp32" else "bfloat16"
    trained = "bfloat16" if job.optimizer == "adamw-bf16" else "float32"
    linears = [each for block in job.architecture.blocks for each in block.linears]
    adapted = (each for each in linears if each.name in job.lora_targets)
    adapters = sum(job.lora_rank * (each.inputs + each.outputs) for each in adapted)
    recomputed = (layout.recompute_layers or LAYERS) if layout.recompute == "full" else 0
    assert held == {
        "dp": layout.dp,
        "micro_batch": layout.micro_batch * (2 if job.task == "dpo" else 1),
        "accumulation": layout.accumulation,
        "longest": job.seq_len,
        "zero": layout.zero,
        "recomputed_layers": recomputed,
        "arithmetic": [narrow],
        "frozen": ["float32" if job.weight_bits == 32 else narrow] if job.lora_rank else [],
        "trained": [trained],
        "moments": [trained],
        "trained_parameters": adapters or job.architecture.parameters,
        "attention": "eager" if job.attention == "eager" else "sdpa",
    }
