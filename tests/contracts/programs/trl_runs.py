"""Runs TRL's own trainers on a CPU, and prints what each run held and fed to its model.

It takes a JSON list of runs, and is started in TRL's environment, where autotune is not installed.
"""

import gc
import json
import sys
import weakref

import torch
import transformers
import trl
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

TRAINERS = {"lm": "SFT", "dpo": "DPO", "grpo": "GRPO"}


class LiveBytes(TorchDispatchMode):
    """Counts each storage from the operator that makes it until it is freed."""

    def __init__(self):
        super().__init__()
        self.sizes, self.live, self.peak = {}, 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            self.add(tensor)
        return result

    def add(self, tensor):
        if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
            storage = tensor.untyped_storage()
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.live += storage.nbytes()
                self.peak = max(self.peak, self.live)
                weakref.finalize(storage, self.remove, id(storage))

    def remove(self, key):
        self.live -= self.sizes.pop(key)


def tokenizer():
    """Each word is one token."""
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<eos>": 1, "a": 2, "b": 3}, "a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def row(task, prompt, completion):
    """SFT and DPO end a completion with a token of their own."""
    text, answer = "a " * prompt, " b" * (completion - 1)
    if task == "dpo":
        return {"prompt": text, "chosen": answer, "rejected": answer.replace("b", "a")}
    return {"prompt": text} if task == "grpo" else {"prompt": text, "completion": answer}


def trainer_of(run):
    name, more = TRAINERS[run["task"]], {}
    arguments = getattr(trl, f"{name}Config")(
        **run["arguments"], report_to="none", save_strategy="no", disable_tqdm=True
    )
    if run["task"] == "grpo":
        more["reward_funcs"] = lambda completions, **_: [n % 2.0 for n in range(len(completions))]
        arguments.generation_kwargs = {"min_new_tokens": arguments.max_completion_length}
    return getattr(trl, f"{name}Trainer")(
        model=run["model"],
        args=arguments,
        train_dataset=Dataset.from_list([row(run["task"], *each) for each in run["samples"]]),
        processing_class=tokenizer(),
        peft_config=LoraConfig(**run["lora"]) if run.get("lora") else None,
        **more,
    )


def peak_bytes(trainer):
    """Of two steps, since the first has no optimizer state at its peak."""
    trainer.args.max_steps = 2
    gc.collect()
    with LiveBytes() as counter:
        for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
            for tensor in model.parameters():
                counter.add(tensor)
        trainer.train()
    return counter.peak


def padding_share(trainer):
    masks = [batch["attention_mask"] for batch in trainer.get_train_dataloader()]
    return 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)


if __name__ == "__main__":
    disable_progress_bars()
    with open(sys.argv[1]) as file:
        runs = json.load(file)
    for folder in {run["model"] for run in runs}:
        config = transformers.AutoConfig.from_pretrained(folder)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    print(json.dumps([globals()[run["measure"]](trainer_of(run)) for run in runs]))
