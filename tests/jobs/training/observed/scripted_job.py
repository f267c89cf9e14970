"""Reports as the observer would of a Trainer's job, with times that follow a formula.

It lets the search be tested in milliseconds. `job.json` in the working folder changes the job.
"""

import json
import os
import sys
import time
import zlib
from pathlib import Path

folder = Path(os.environ["AUTOTUNE_OBSERVER"])
orders = json.loads((folder / "orders.json").read_text())
own = json.loads(Path("job.json").read_text()) if Path("job.json").exists() else {}
job = {
    "driver": "trainer",
    "argv": [len(sys.argv) - 1, zlib.crc32("\0".join(sys.argv[1:]).encode())],
    "ranks": 1,
    "cores": 1,
    "threads": 1,
    "places": {"arguments": "train.py:7"},
    "classes": ["transformers.trainer.Trainer"],
    "arguments_class": "TrainingArguments",
    "checkpointing_argument": "activation_checkpointing",
    "global_batch": 8,
    "micro_batch": 8,
    "accumulation": 1,
    "recompute": "full",
    "can_recompute": True,
    "averages_over_step": True,
    "zero": 0,
    "offload": "none",
    "dataloader_workers": 0,
} | own.get("job", {})
job |= {key: value for key, value in orders["settings"].items() if key not in own.get("fixed", ())}
job["arguments"] = {"optim": "adamw_torch", "group_by_length": False} | orders["arguments"]
with open("runs.jsonl", "a") as runs:
    runs.write(json.dumps({"argv": sys.argv[1:], **orders}) + "\n")
number = len(Path("runs.jsonl").read_text().splitlines())


def report(**event):
    with open(folder / "reports" / "rank-0.jsonl", "a") as file:
        file.write(json.dumps({"rank": 0, **event}) + "\n")


def value(name, usual):
    """Each may be an expression of the job's settings and of this run's number."""
    return eval(own.get(name, usual), job | {"number": number, "environ": os.environ})


report(job=job)
if value("oom", "False"):
    sys.exit("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB")
lengths = [10, 80, 20, 10, 40, 10, 20, 10]
size = 1 if job["arguments"]["group_by_length"] else job["micro_batch"]
padded = sum(max(lengths[at : at + size]) * size for at in range(0, 8, size))
padded = 8 * own["width"] if "width" in own else padded
usual = f"({padded} / 1000 + 0.04 * accumulation) * (1.3 if recompute == 'full' else 1)"
window = orders["window"] or [2, 8]
for step in range(window[1]):
    report(
        step=step,
        seconds=value("seconds", usual),
        wait_seconds=0,
        samples=0,
        lengths=lengths,
        padded_tokens=padded,
        widest_tokens=own.get("width", 90) * job["micro_batch"],
        checksum=value("checksum", "1 + arguments['group_by_length']") + step,
        content=1,
        loss=value("loss", "5.0") - step / 10,
        **value("memory", "{'peak_memory_gib': 1}"),
    )
report(window=window)
time.sleep(60)
