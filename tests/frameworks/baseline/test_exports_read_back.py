"""Every export reads back as the config that made it, and can be changed into any other."""

import random
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest

import autotune
from autotune.api.export import export_for
from autotune.errors import InvalidInput
from autotune.frameworks.baseline.export import changed_files, writability
from autotune.frameworks.baseline.merge import with_baseline
from autotune.frameworks.export import launch_line
from autotune.frameworks.profile import frameworks
from autotune.frameworks.software import software_of
from autotune.jobs.training.job import resolve_job
from autotune.jobs.training.request import baseline_layout, read_request
from autotune.jobs.training.space import layouts, load_space
from autotune.specs.inputs.settings import plain

HUB_MODEL = str(Path(__file__).parents[2] / "jobs" / "training" / "llama_config.json")
JOBS = {
    "dense": {"model": "llama-3-8b", "gpus": 16, "global_batch": 32, "seq_len": 4096},
    "gpt": {"model": "gpt-4b", "gpus": 8, "global_batch": 16, "precision": "fp16"},
    "experts": {"model": "mixtral-8x7b", "gpus": 16, "global_batch": 16, "seq_len": 2048},
    "hub": {"model": HUB_MODEL, "gpus": 16, "global_batch": 64, "seq_len": 1024},
    "qlora": {"model": HUB_MODEL, "gpus": 2, "global_batch": 8, "lora_rank": 8, "weight_bits": 4},
}
CASES = [
    ("megatron", "megatron", "dense"),
    ("megatron", "megatron", "experts"),
    ("megatron", "slurm", "gpt"),
    ("megatron-deepspeed", "megatron-deepspeed", "gpt"),
    ("deepspeed", "deepspeed", "gpt"),
    ("deepspeed", "transformers", "hub"),
    ("deepspeed", "accelerate", "hub"),
    ("torch", "transformers", "hub"),
    ("torch", "transformers", "qlora"),
    ("torch", "trl", "hub"),
    ("torch", "accelerate", "hub"),
    ("torch", "torchtitan", "dense"),
    ("torch", "torch", "dense"),
    ("colossalai", "colossalai", "gpt"),
    ("patrickstar", "patrickstar", "gpt"),
]
# What a format has no key for. Its export says in a note how to set these.
BEYOND = {
    "deepspeed": {"recompute_layers", "stage_layers"},
    "accelerate": {"micro_batch", "accumulation", "recompute", "recompute_layers", "dp_overlap"},
    "patrickstar": {"micro_batch", "recompute"},
}
SAMPLES = 8


@cache
def every_layout(framework, job_name, *pins):
    job = resolve_job(JOBS[job_name], detect=False)
    return job, layouts(job, load_space(), {"framework": framework, **dict(pins)})[0]


def config_of(job, layout):
    return job.config | layout.settings() | {"evidence": job.model.evidence()}


def exports(framework, target, job_name):
    """Writes one export after another into a folder, and yields its layout and its files."""
    pins = [("fused_loss", "chunked")] if target == "trl" else []
    job, found = every_layout(framework, job_name, *pins)
    written = 0
    for layout in random.Random(0).sample(found, min(len(found), 20 * SAMPLES)):
        try:
            export = export_for(config_of(job, layout), target)
        except InvalidInput:
            continue
        script = {} if target == "slurm" else {"launch.sh": launch_line(export, windows=False)}
        yield job, layout, write(export.files | script, str(written := written + 1))
        if written == SAMPLES:
            return
    assert written


def write(texts, folder):
    Path(folder).mkdir()
    for name, text in texts.items():
        Path(folder, name).write_text(text)
    # A file that the launch line names is found through it.
    scripts = [name for name in texts if name.endswith((".sh", ".sbatch"))]
    others = [name for name in texts if name.startswith(("lora_", "quantization_"))]
    return [f"{folder}/{name}" for name in (*scripts, *others)]


def read_back(job_name, target, files):
    known = {key: JOBS[job_name][key] for key in ("model",)}
    if target not in ("megatron", "slurm", "megatron-deepspeed", "torchtitan"):
        known["seq_len"] = JOBS[job_name].get("seq_len")
    if "micro_batch" in BEYOND.get(target, ()):
        known["global_batch"] = JOBS[job_name]["global_batch"]
        files = [*files, f"micro_batch={known['global_batch'] // JOBS[job_name]['gpus']}"]
    values = with_baseline(known | {"baseline": files}, "search", detect=False)
    request = read_request(values, detect=False)
    return request, baseline_layout(request), values


def settings(job, layout, target):
    found = layout.settings() | plain(software_of(job, layout))
    if layout.recompute != "selective":  # a pin of these stays in layouts that do not use it
        found["recompute_modules"] = None
    if layout.shards == 1:  # there is nothing to shard, and nothing to overlap
        found |= {"dp_overlap": None, "zero": None if target == "torchtitan" else layout.zero}
    return {key: value for key, value in found.items() if key not in BEYOND.get(target, ())}


@pytest.mark.parametrize(("framework", "target", "job_name"), CASES)
def test_export_reads_back_as_its_config(framework, target, job_name):
    for job, layout, files in exports(framework, target, job_name):
        request, found, _ = read_back(job_name, target, files)

        assert request.job.config == job.config
        assert settings(request.job, found, target) == settings(job, layout, target)


@pytest.mark.parametrize(("framework", "target", "job_name"), CASES)
def test_files_given_back_read_as_any_layout_that_the_search_allows(framework, target, job_name):
    for number, (_, _, files) in zip(range(3), exports(framework, target, job_name), strict=False):
        request, _, values = read_back(job_name, target, files)
        allowed = layouts(request.job, request.space, request.pins)[0]
        random.Random(number).shuffle(allowed)
        configs = (
            request.job.config | x.settings() | plain(software_of(request.job, x)) for x in allowed
        )
        can_hold = writability(values["baseline_files"])
        wanted, config = next(
            pair for pair in zip(allowed, configs, strict=True) if can_hold(pair[1])
        )

        changed = changed_files(config | {"evidence": {"baseline_files": values["baseline_files"]}})

        after, found, _ = read_back(job_name, target, write(changed.texts, f"changed-{number}"))
        assert after.job.config == request.job.config
        if wanted.offload == "none":  # where the user's own number of threads stays
            found = replace(found, threads=wanted.threads)
        ours, theirs = (settings(request.job, each, target) for each in (wanted, found))
        assert theirs == ours


def test_every_framework_with_an_export_is_covered():
    exported = {target for profile in frameworks().values() for target in profile.targets}

    assert exported <= {target for _, target, _ in CASES}


@pytest.mark.parametrize("model", ["llama-3-8b", "gpt-4b", "mixtral-8x7b"])
def test_megatron_flags_give_the_model_back(model):
    job = resolve_job({"model": model, "gpus": 8}, detect=False)
    layout = layouts(job, load_space(), {"framework": "megatron", "tp": 2, "pp": 1, "cp": 1})[0][0]
    line = launch_line(export_for(config_of(job, layout), "megatron"), windows=False)

    values = with_baseline({"baseline": line}, "search", detect=False)

    assert resolve_job(values, detect=False).shape == job.shape


SERVED = {"input_tokens": 512, "output_tokens": 128, "gpu": "h100"}
SPLITS = [
    {"model": "llama-3-8b", "gpus": 4, "tp": 2, "pp": 2},
    {"model": "llama-3-8b", "gpus": 4, "tp": 2, "pp": 1, "kv_precision": "fp8"},
    {"model": "llama-3-8b", "gpus": 4, "tp": 4, "pp": 1},
    {"model": "mixtral-8x7b", "gpus": 4, "tp": 4, "pp": 1, "ep": 4, "attention_dp": 4},
    {"model": "mixtral-8x7b", "gpus": 4, "tp": 4, "pp": 1, "ep": 1, "attention_dp": 1},
]
SERVING_KEYS = ("tp", "pp", "ep", "attention_dp", "replicas", "max_batch")


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm", "llamacpp"])
def test_serving_export_reads_back_and_changes_into_the_next_layout(engine):
    def served(baseline, **job):
        config = autotune.inference(**SERVED, **job, baseline=baseline)
        settings = config["evidence"]["baseline"]["settings"]
        return config, {key: settings[key] for key in SERVING_KEYS}

    splits = SPLITS[:3] if engine == "llamacpp" else SPLITS
    splits = [
        each
        for each in splits
        if engine != "llamacpp" or each["tp"] * each["pp"] != 4 or each["pp"] == 1
    ]
    for number, (split, other) in enumerate(pairwise([*splits, splits[-2]])):
        made = autotune.inference(**SERVED, **split, engine=engine, max_batch=32)
        export = export_for(made)
        files = write(export.files | {"serve.sh": launch_line(export, windows=False)}, str(number))
        grid = other if other["model"] == split["model"] else split

        config, found = served(files, **grid, max_batch=64)
        changed = write(autotune.export(config, "baseline"), f"changed-{number}")

        assert found == {key: made[key] for key in SERVING_KEYS}
        assert config["engine"] == engine
        assert config["kv_precision"] == grid.get("kv_precision", made["kv_precision"])
        assert served(changed, **grid, max_batch=64)[1] == {
            key: config[key] for key in SERVING_KEYS
        }


@pytest.mark.parametrize(
    ("framework", "target"),
    [
        ("deepspeed", "deepspeed"),
        ("deepspeed", "transformers"),
        ("torch", "transformers"),
        ("torch", "torch"),
        ("megatron", "megatron"),
        ("colossalai", "colossalai"),
    ],
)
def test_export_reads_back_without_its_launch_line_and_as_python_gives_it(framework, target):
    job_name = "hub" if target == "transformers" else "gpt"
    job, found = every_layout(framework, job_name)
    layout = next(
        each
        for each in found
        if each.zero
        and each.recompute == "full"
        and each.dp == job.cluster.gpus
        and each.micro_batch == 2
    )
    export = export_for(config_of(job, layout), target)
    write(export.files, "out")
    files = [f"out/{name}" for name in export.files]
    keys = ("framework", "zero", "offload", "recompute", "micro_batch", "accumulation")

    for baseline in filter(None, [export.content, files, files[:1]]):
        values = {key: JOBS[job_name][key] for key in ("model", "gpus")} | {"baseline": baseline}
        request = read_request(with_baseline(values, "search", detect=False), detect=False)

        assert request.job.global_batch == job.global_batch
        assert all(getattr(baseline_layout(request), key) == getattr(layout, key) for key in keys)


@pytest.mark.parametrize(
    ("framework", "target", "job_name", "software"),
    [
        (
            "megatron",
            "megatron",
            "dense",
            {"cp": 2, "cp_mode": "ulysses", "grad_precision": "bf16"},
        ),
        ("megatron", "megatron", "dense", {"tp": 2, "tp_overlap": True, "attention_kernel": "fa2"}),
        ("megatron", "megatron", "dense", {"cuda_graphs": "partial", "fused_loss": "none"}),
        ("megatron", "megatron", "dense", {"recompute": "full", "recompute_layers": 3, "pp": 2}),
        ("megatron", "megatron", "dense", {"zero": 1, "dp_shard": 4, "activation_offload": True}),
        ("megatron", "megatron", "experts", {"ep": 4, "ep_overlap": True, "routing": "balanced"}),
        ("megatron", "megatron", "experts", {"ep": 4, "tp": 2, "expert_tp": 1}),
        ("deepspeed", "deepspeed", "gpt", {"grad_precision": "fp32", "dp_overlap": False}),
        ("torch", "transformers", "hub", {"fused_loss": "cross_entropy", "compile": True}),
        ("torch", "transformers", "hub", {"fused_loss": "linear_cross_entropy"}),
        ("torch", "transformers", "hub", {"recompute": "full", "activation_offload": True}),
    ],
)
def test_software_settings_read_back(framework, target, job_name, software):
    job = resolve_job(JOBS[job_name], detect=False)
    pins = {"framework": framework, "tp": 1, "pp": 1, "cp": 1} | software
    layout = layouts(job, load_space(), pins)[0][0]
    export = export_for(config_of(job, layout), target)
    files = write(export.files | {"launch.sh": launch_line(export, windows=False)}, "out")

    request, found, _ = read_back(job_name, target, files)

    assert settings(request.job, found, target) == settings(job, layout, target)
