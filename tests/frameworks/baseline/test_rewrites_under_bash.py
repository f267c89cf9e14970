"""Random scripts, run by bash before and after an export, differ only in one launch's layout."""

import json
import random
import shutil
import subprocess
from pathlib import Path

import pytest

import autotune

# Each stand-in prints its name, the devices that it sees, its arguments and its DeepSpeed file.
STAND_IN = """#!/bin/bash
printf '@%s\\037%s' "$(basename "$0")" "$CUDA_VISIBLE_DEVICES"
for each in "$@"; do
    if [[ $each == *.json ]]; then each=$(tr -d ' \\n' < "$each"); fi
    printf '\\037%s' "$each"
done
echo
"""
DEEPSPEED = {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 3}}
ASSIGNMENTS = [
    "{name}={value}",
    'export {name}="{value}"',
    "{name}=${{{name}:-{value}}}",
    "{name}=$(({value} * 6 / 6))",
    "{name}=9\n{name}={value}  # was 9",
    "{name}={value}\n( {name}=7; true )",
    "{name}={value}\nset_{name}() {{ local {name}=5; }}\nset_{name}",
    'SIZE=small\nif [ "$SIZE" = small ]; then {name}={value}; else {name}=3; fi',
    "case small in big) {name}=3 ;; *) {name}={value} ;; esac",
    "source ./{name}.env",
]
BYSTANDERS = [
    "python eval.py --batch $MICRO",
    "python eval.py --gpus $GPUS --steps $((STEPS * 2))",
    "LR=$(python -c $MICRO)\npython notify.py $LR",
    "if [ -d . ]; then python save.py --name run-$STEPS; fi",
    'for seed in 1 2; do python sample.py "$seed" "$MICRO"; done',
    'after() { python report.py "$GPUS"; }\ntrap after EXIT',
    "torchrun --nproc_per_node $GPUS other.py --batch $MICRO --deepspeed ds.json",
    "python convert.py ${MICRO%0} ds.json",
    'echo "micro-batch $MICRO"',
]
LAUNCHES = [
    "{launch} {flags}",
    "{launch} \\\n    {lines}",
    'FLAGS="{flags}"\n{launch} $FLAGS',
    'FLAGS=(\n  {array}\n)\n{launch} "${{FLAGS[@]}}"',
    'COMMAND="{launch} {flags}"\necho $COMMAND\neval $COMMAND',
    'bash -c "{launch} {flags}"',
    "train() {{\n  {launch} {flags}\n}}\ntrain",
    "[ -d . ] && {launch} {flags} 2>&1 | cat",
]


def script_of(rng):
    sizes = {"GPUS": rng.choice([2, 4]), "MICRO": rng.choice([1, 2]), "STEPS": rng.choice([4, 8])}
    lines = [rng.choice(ASSIGNMENTS).format(name=k, value=v) for k, v in sizes.items()]
    for name, value in sizes.items():
        Path(f"{name}.env").write_text(f"{name}={value}\n")
    if rng.random() < 0.4:
        lines.append(f"export CUDA_VISIBLE_DEVICES={','.join(map(str, range(sizes['GPUS'])))}")
    flags = [
        "--model_name_or_path llama-3.2-1b",
        "--max_length 256",
        "--bf16",
        "--deepspeed ds.json",
    ]
    flags += ["--per_device_train_batch_size $MICRO", "--gradient_accumulation_steps=$STEPS"]
    flags += rng.sample(["--gradient_checkpointing", "--output_dir out-$MICRO", "--seed $STEPS"], 2)
    rng.shuffle(flags)
    launch = rng.choice(LAUNCHES).format(
        launch="torchrun --nproc_per_node $GPUS train.py",
        flags=" ".join(flags),
        lines=" \\\n    ".join(flags),
        array="\n  ".join(flags),
    )
    rest = [launch, *rng.sample(BYSTANDERS, 3)]
    rng.shuffle(rest)
    return "\n".join([*lines, *rest]) + "\n"


def run_in(folder):
    """Returns the tuned launch's devices and flags, and all the other calls."""
    environment = {"PATH": f"{Path('bin').resolve()}:/usr/bin:/bin"}
    printed = subprocess.check_output(["bash", "run.sh"], cwd=folder, env=environment, text=True)
    calls = [line.split("\x1f") for line in printed.splitlines() if line.startswith("@")]
    (tuned,) = (call for call in calls if "train.py" in call)
    words = [part for word in tuned[2:] if word != "train.py" for part in word.split("=", 1)]
    flags = {
        name: "true" if value.startswith("--") else value
        for name, value in zip(words, [*words[1:], "--"], strict=True)
        if name.startswith("--")
    }
    return tuned[1], flags, [call for call in calls if call is not tuned]


def layout_in(flags):
    """Takes the layout out of the flags."""
    names = ("nproc_per_node", "per_device_train_batch_size", "gradient_accumulation_steps")
    gpus, micro_batch, accumulation = (int(flags.pop(f"--{name}")) for name in names)
    return {
        "gpus": gpus,
        "micro_batch": micro_batch,
        "global_batch": gpus * micro_batch * accumulation,
        "recompute": "full" if flags.pop("--gradient_checkpointing", "") == "true" else "none",
        "zero": json.loads(flags.pop("--deepspeed"))["zero_optimization"]["stage"],
    }


@pytest.mark.parametrize("seed", range(20))
def test_only_the_tuned_launchs_layout_changes(require, save, seed):
    require(shutil.which("bash"), "bash is not installed")
    for name in ("torchrun", "python"):
        Path(save(f"bin/{name}", STAND_IN)).chmod(0o755)
    rng = random.Random(seed)
    save("ds.json", json.dumps(DEEPSPEED))
    save("run.sh", script_of(rng))
    _, old_flags, old_others = run_in(".")
    old = layout_in(old_flags)
    pins = {"gpus": old["gpus"] * rng.choice([1, 2]), "micro_batch": rng.choice([1, 2])}
    pins |= {"zero": rng.choice([1, 2, 3]), "recompute": rng.choice(["none", "full"])}

    config = autotune.search(baseline="run.sh", gpu="h100", offload="none", **pins)
    texts = autotune.export(config, "baseline")

    shutil.copytree(".", "new", ignore=shutil.ignore_patterns("new", "studies", ".*"))
    for name, text in texts.items():
        Path("new", name).write_text(text)
    devices, flags, others = run_in("new")
    assert layout_in(flags) == pins | {"global_batch": old["global_batch"]}
    assert not devices or len(devices.split(",")) == pins["gpus"]
    assert (flags, others) == (old_flags, old_others)
