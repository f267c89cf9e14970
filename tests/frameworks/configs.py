import json
import re
from pathlib import Path

from autotune.frameworks import targets
from autotune.jobs.training.config import read_config
from autotune.jobs.training.job import resolve_job
from autotune.jobs.training.layout import layout_from


def config_of(**values):
    """The flat config of one layout, as a search returns it."""
    job = resolve_job(values, detect=False)
    return job.config | layout_from(values, job).settings()


def refusal_of(config, target):
    return targets.refusal_of(*read_config(config), target)


def hub_model(model_type="llama", **sizes):
    """Writes a config.json in the working folder, and returns its name."""
    config = {"model_type": model_type, "num_hidden_layers": 4, "hidden_size": 64}
    config |= {"num_attention_heads": 8, "intermediate_size": 128, "vocab_size": 256}
    Path("config.json").write_text(json.dumps(config | {"max_position_embeddings": 128} | sizes))
    return "config.json"


def write_files(export):
    for name, text in export.files.items():
        Path(name).write_text(text)


def options_of(words):
    """Flags by their argparse names, with numbers as numbers."""
    options = {}
    for word, following in zip(words, [*words[1:], "--"], strict=True):
        if word.startswith("--"):
            value = json.loads(following) if re.fullmatch(r"\d[\d.e-]*", following) else following
            options[word[2:].replace("-", "_")] = following.startswith("--") or value
    return options
