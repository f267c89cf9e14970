"""What the tests of observed jobs share: a tiny Llama and samples, so nothing is downloaded."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import autotune
from autotune.api.best import read_study
from autotune.tuning.pruner import CannotWinPruner

WORDS = [f"w{number}" for number in range(253)]
SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}


def write_model(folder, hidden=32, layers=2):
    (folder := Path(folder)).mkdir()
    vocab = {word: index for index, word in enumerate([*SPECIAL.values(), *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = SPECIAL | {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": len(vocab),
        "hidden_size": hidden,
        "intermediate_size": 2 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
        "eos_token_id": 1,
    }
    (folder / "config.json").write_text(json.dumps(config))

    draw = np.random.default_rng(0)
    shapes = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
    shapes |= {f"mlp.{name}_proj": (2 * hidden, hidden) for name in ("gate", "up")}
    shapes["mlp.down_proj"] = (hidden, 2 * hidden)
    weights = {"embed_tokens": draw.normal(0, 0.1, (len(vocab), hidden)), "norm": np.ones(hidden)}
    for layer in range(layers):
        weights |= {f"layers.{layer}.{k}": draw.normal(0, 0.05, v) for k, v in shapes.items()}
        for norm in ("input_layernorm", "post_attention_layernorm"):
            weights[f"layers.{layer}.{norm}"] = np.ones(hidden)
    named = {f"model.{name}.weight": each.astype("float32") for name, each in weights.items()}
    save_file(named, folder / "model.safetensors", {"format": "pt"})


def write_samples(path, keys, count=400, mean_words=12):
    draw = random.Random(0)

    def text():
        return " ".join(draw.choices(WORDS, k=2 + int(draw.expovariate(1 / mean_words)))) + " "

    rows = ({key: text() for key in keys} for _ in range(count))
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def observe(tool, monkeypatch, command, **settings):
    """Searches a command in a tool's environment. Returns the config and its trials' outcomes."""
    for name, value in (tool.env | {"HF_HOME": str(Path("cache").absolute())}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(CannotWinPruner, "prune", lambda *_: False)  # no timing may decide a test
    held = {"threads": 1, "dataloader_workers": 0, "steps": 4, "trials": 2}
    config = autotune.search(command=command, **held | settings)
    assert not Path("out").exists(), "a trial wrote to the job's output folder"
    return config, [run.outcome for run in read_study(config["evidence"]["study"]).runs]


def assert_same_training(before, after):
    assert after.status == "ok", after.reason
    ours, theirs = before.figures["training"], after.figures["training"]
    assert all(ours["checksums"]) and ours["checksums"] == theirs["checksums"]
    assert theirs["losses"] == pytest.approx(ours["losses"], rel=1e-4)


def with_other_settings(config):
    """Returns the config as if its second trial had won, which no timing in a test may decide."""
    evidence = config["evidence"]
    tried = [each["settings"] for each in evidence["alternatives"]]
    return config | next(each for each in tried if each != evidence["baseline"]["settings"])
