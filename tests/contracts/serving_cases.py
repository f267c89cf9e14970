"""Serving jobs whose exports go to the real engines, and the way to hand them over."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import autotune
from autotune.jobs.serving.export import export_for

H100 = {"gpu": "h100", "gpus": 8}
# Each job's model is a config in the published set, given as a checkpoint's folder.
JOBS = {
    "a small card cuts the length": {"model": "llama-3.1-8b", "gpu": "rtx-4090", "gpus": 1},
    "replicas": {"model": "qwen2.5-7b", **H100, "tp": 2, "pp": 1, "concurrency": 256},
    "a pipeline": {"model": "qwen2.5-7b", **H100, "gpus": 4, "tp": 2, "pp": 2, "concurrency": 64},
    "fp8 on loading": {"model": "llama-3.1-8b", "gpu": "h100", "gpus": 1, "precision": "fp8"},
    "int8": {"model": "llama-3.1-8b", "gpu": "a100-80gb", "gpus": 1, "precision": "int8"},
    "every setting": {
        "model": "llama-3.1-8b",
        "gpu": "b200",
        "gpus": 1,
        "precision": "fp16",
        "kv_precision": "fp8",
        "gpu_memory_utilization": 0.8,
        "max_model_len": 9000,
        "max_batched_tokens": 4096,
        "async_scheduling": False,
    },
    "an fp8 checkpoint": {"model": "recent/llama-3.1-70b-fp8", "gpu": "h200", "gpus": 1},
    "a wide cache": {"model": "recent/llama-3.1-70b-fp8", **H100, "kv_precision": "bf16"},
    "whole experts": {"model": "qwen3-30b-a3b", **H100, "tp": 4, "pp": 1, "ep": 4},
    "copies of attention": {"model": "deepseek-v3", "gpu": "h200", "gpus": 8, "attention_dp": 8},
    "two nodes": {"model": "deepseek-v3", **H100, "gpus": 16, "tp": 16, "attention_dp": 16},
}


@dataclass(frozen=True)
class Resolved:
    config: dict
    theirs: dict  # what the engine made of our line
    from_file: dict  # and of our file
    defaults: dict  # and of a line that leaves the memory and the size of a pass to it


def resolve_all(tool, engine, shared, folder, left_out):
    """Plans each job, and has one process of the engine resolve all the exports."""
    configs, lines = {}, []
    for name, job in JOBS.items():
        model = _checkpoint(shared / "hf-configs" / job["model"], folder)
        storage = folder / "studies.journal"
        config = autotune.inference(**job | {"model": model}, engine=engine, storage=storage)
        export = export_for(config)
        (text,) = export.files.values()
        file = folder / f"{len(lines)}.yaml"
        file.write_text(text)
        rendezvous = {"$NODE_RANK": "0", "$MASTER_ADDR": "127.0.0.1"}
        argv = list(export.argv[2:])
        for variable, value in rendezvous.items():
            argv = [word.replace(variable, value) for word in argv]
        bare = _without(argv, export.content)
        variants = (argv, [*bare, "--config", str(file)], _without(argv, left_out))
        gpu = {"name": config["gpu"], "gib": config["evidence"]["memory_limit_gib"]}
        lines += [{"argv": each, "gpu": gpu} for each in variants]
        configs[name] = config
    (folder / "lines.json").write_text(json.dumps(lines))
    script = Path(__file__).with_name(f"resolve_{engine}.py")
    tool.run(tool.python, script, folder / "lines.json", folder / "resolved.json", cwd=folder)
    found = iter(json.loads((folder / "resolved.json").read_text()))
    return {
        name: Resolved(config, next(found), next(found), next(found))
        for name, config in configs.items()
    }


def _checkpoint(source, folder):
    target = folder / source.name
    if source.is_dir():
        return str(shutil.copytree(source, target, dirs_exist_ok=True))
    target.mkdir(exist_ok=True)
    shutil.copyfile(f"{source}.json", target / "config.json")
    return str(target)


def _without(argv, names):
    kept, dropping = [], False
    for word in argv:
        dropping = word[2:] in names if word.startswith("--") else dropping
        kept += [] if dropping else [word]
    return kept
