"""Gives configs to Axolotl's validation, as on eight H100s.

Reads a JSON list of YAML texts from the first argument, and writes what it made of each.
"""

import json
import sys
from pathlib import Path

import yaml
from axolotl.utils.config import validate_config
from axolotl.utils.dict import DictDefault

GPUS = {"bf16": True, "fp8": True, "tf32": True, "n_gpu": 8, "compute_capability": "sm_90"}


def resolved(text):
    try:
        config = validate_config(DictDefault(yaml.safe_load(text)), GPUS, {"torch_version": "2.13"})
    except Exception as error:
        return {"error": str(error)}
    fsdp = config.fsdp_config or DictDefault()
    recomputes = config.gradient_checkpointing or fsdp.activation_checkpointing
    return {
        "micro_batch": config.micro_batch_size,
        "accumulation": config.gradient_accumulation_steps,
        "recompute": "full" if recomputes else "none",
        "shards": bool(fsdp),
    }


texts = json.loads(Path(sys.argv[1]).read_text())
Path(sys.argv[2]).write_text(json.dumps([resolved(text) for text in texts]))
