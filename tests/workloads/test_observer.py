"""The observer in real jobs. tests/contracts has more, on two ranks and in other tools."""

import ast
import sys
from pathlib import Path

import pytest

import autotune
from autotune.api.best import read_study
from autotune.jobs.training.observation import OBSERVER
from autotune.tuning.pruner import CannotWinPruner

SECRET = "hf_" + "a1" * 10
LOOP = """
import argparse, time, torch

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 40
    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.full((4,), index / 40) + torch.rand(4) / 100

parser = argparse.ArgumentParser()
parser.add_argument("--output-dir")
folder = parser.parse_known_args()[0].output_dir
open(f"{folder}/log.txt", "w").close()
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(Slow(), batch_size=4, shuffle=True):
    optimizer.zero_grad()
    (model(batch) - 9).square().mean().backward()
    optimizer.step()
open("last-line", "w").close()
"""
TRAINER = """
import torch
from transformers import EarlyStoppingCallback, LlamaConfig, LlamaForCausalLM
from transformers import Trainer, TrainingArguments

config = LlamaConfig(
    vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
)
model = LlamaForCausalLM(config)
forwards = []
model.model.layers[0].mlp.register_forward_pre_hook(
    lambda *_: print(len(forwards), file=open("forwards.txt", "w")) or forwards.append(1)
)
data = [{"input_ids": torch.randint(1, 64, (4 + index % 4 * 4,))} for index in range(64)]

def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.masked_fill(ids == 0, -100)}

arguments = TrainingArguments(
    "out", per_device_train_batch_size=4, activation_checkpointing=True, use_cpu=True,
    save_steps=1, save_total_limit=1, eval_strategy="steps", eval_steps=1, eval_on_start=True,
    load_best_model_at_end=True, push_to_hub=True, report_to="wandb",
)
config.save_pretrained("out")
trainer = Trainer(
    model, arguments, collate, data, ["never read"], callbacks=[EarlyStoppingCallback()]
)
print(trainer.evaluate()["eval_loss"])
trainer.train(resume_from_checkpoint=True)
open("last-line", "w").close()
"""
MEGATRON = """
import argparse, sys, torch
from megatron.training import training

parser = argparse.ArgumentParser()
for flag in "tensor-model-parallel-size pipeline-model-parallel-size num-workers".split():
    parser.add_argument(f"--{flag}", type=int, default=1)
for flag in "micro-batch-size global-batch-size num-layers hidden-size num-attention-heads".split():
    parser.add_argument(f"--{flag}", type=int)
for flag in ("--save", "--load", "--recompute-granularity"):
    parser.add_argument(flag)
parser.add_argument("--seq-length", type=int, default=128)
parser.add_argument("--sequence-parallel", action="store_true")
args = parser.parse_args()
with open("ran", "a") as file:
    print(args.micro_batch_size, args.recompute_granularity, args.save, args.load, file=file)
while True:
    training.train_step()
"""


@pytest.fixture(autouse=True)
def offline_and_never_stopped_early(monkeypatch):
    monkeypatch.setattr(CannotWinPruner, "prune", lambda *_: False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_observer_needs_only_python_3_9_and_its_standard_library():
    tree = ast.parse(OBSERVER.read_text(), feature_version=(3, 9))

    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    names = [getattr(node, "module", None) or node.names[0].name for node in imports]

    assert {name.partition(".")[0] for name in names} <= sys.stdlib_module_names


def test_plain_loop_behind_a_shell_script_gets_workers_and_leaves_no_trace():
    Path("train.py").write_text(LOOP)
    Path("out").mkdir()
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("open('own-site', 'w').close()")
    launch = f"{sys.executable} train.py --output-dir out --token {SECRET} > train.log 2>&1"
    Path("run.sh").write_text(f"export PYTHONPATH=site\n{launch}\ntouch after\n")

    autotune.search(command="bash run.sh", dataloader_workers=2, threads=1, trials=2, study="loop")

    before, after = read_study("loop").runs
    assert (before.settings["dataloader_workers"], after.outcome.status) == (0, "ok")
    assert before.outcome.figures["data_wait_share"] > 0.5
    assert before.outcome.figures["global_batch"] == 4
    assert before.outcome.figures["job"]["places"] == {"dataloader_workers": "train.py:17"}
    ours, theirs = (run.outcome.figures["training"]["checksums"] for run in (before, after))
    assert ours == theirs and len(set(ours)) == 10
    assert not any(SECRET.encode() in data for data in files_in("studies").values())
    assert Path("own-site").exists()
    assert not (files_in("out") or Path("last-line").exists() or Path("after").exists())


def test_trainer_takes_other_settings_trains_the_same_and_never_touches_its_output():
    Path("train.py").write_text(TRAINER)
    Path("out/checkpoint-5").mkdir(parents=True)
    Path("out/checkpoint-5/trainer_state.json").write_text("of a real run")
    kept = files_in("out")
    pins = {"micro_batch": 1, "recompute": "none", "threads": 1, "dataloader_workers": 0}

    config = autotune.search(command=[sys.executable, "train.py"], steps=3, trials=2, **pins)

    before, after = (run.outcome for run in read_study(config["evidence"]["study"]).runs)
    assert after.status == "ok"
    assert (config["model_type"], config["global_batch"], config["seq_len"]) == ("llama", 4, 16)
    assert before.figures["padding_share"] > 0.2 and after.figures["padding_share"] == 0
    assert before.figures["tokens_per_step"] == after.figures["tokens_per_step"]
    losses = before.figures["training"]["losses"]
    assert after.figures["training"]["losses"] == pytest.approx(losses, rel=1e-5)
    assert int(Path("forwards.txt").read_text()) + 1 == 5 * 4  # none of them recomputed
    assert files_in("out") == kept and not Path("last-line").exists()


def test_megatron_has_its_flags_changed_and_neither_loads_nor_saves():
    """The package is a stand-in, with the names of Megatron-LM's flags and of its step."""
    Path("megatron/training").mkdir(parents=True)
    Path("megatron/__init__.py").touch()
    Path("megatron/training/__init__.py").touch()
    Path("megatron/training/training.py").write_text("def train_step(): sum(range(10**5))")
    Path("pretrain.py").write_text(MEGATRON)
    shape = "--num-layers 2 --hidden-size 64 --num-attention-heads 4"
    flags = "--micro-batch-size 1 --global-batch-size 4 --recompute-granularity full"
    command = f"{sys.executable} pretrain.py {shape} {flags} --save a --load a"

    config = autotune.search(command=command, micro_batch=4, recompute="none", steps=3, trials=2)

    assert Path("ran").read_text().splitlines() == ["1 full None None", "4 None None None"]
    assert (config["framework"], config["layers"], config["global_batch"]) == ("megatron", 2, 4)
