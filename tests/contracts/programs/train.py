"""A user's Trainer script, which does what the notes of the `transformers` export say."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
loading = json.loads(Path("loading.json").read_text())
tokens = torch.randint(64, (64, loading.pop("seq_len")))
model = AutoModelForCausalLM.from_pretrained(**loading)
if Path("lora_config.json").exists():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(**json.loads(Path("lora_config.json").read_text())))
Trainer(model, arguments, train_dataset=[{"input_ids": t, "labels": t} for t in tokens]).train()
