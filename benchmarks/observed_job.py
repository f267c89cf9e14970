"""An ordinary training script for benchmarks/observing.py. Its first argument names the job.

trl        TRL's SFTTrainer on samples of uneven lengths, with TRL's defaults
lora       the Trainer with LoRA, a micro-batch of 1 and recomputation
deepspeed  the Trainer under ZeRO-3, for two ranks
cnn        a plain loop, whose samples each take 2 ms to read
idle       a plain loop that reads tokens and computes next to nothing
"""

import random
import sys
import time

import torch

VOCAB = 1024


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB, num_hidden_layers=2, **sizes))


def samples(length):
    rows = ([random.randrange(3, VOCAB) for _ in range(length())] for _ in range(800))
    return [{"input_ids": ids, "labels": ids} for ids in rows]


def trl():
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    words = Tokenizer(models.WordLevel({"<pad>": 0, "</s>": 1, "<unk>": 2}, unk_token="<unk>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
    data = samples(lambda: min(384, 8 + int(random.lognormvariate(3.3, 1))))
    arguments = SFTConfig("out", use_cpu=True, bf16=False)
    SFTTrainer(llama(), arguments, None, Dataset.from_list(data), None, tokenizer).train()


def lora():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(llama(), LoraConfig(r=8, target_modules="all-linear"))
    train(model, per_device_train_batch_size=1, gradient_accumulation_steps=8)


def deepspeed():
    config = {"zero_optimization": {"stage": 3}, "train_micro_batch_size_per_gpu": "auto"}
    config |= {"gradient_accumulation_steps": "auto"}
    batch = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    train(llama(), deepspeed=config, ddp_backend="gloo", **batch)


def train(model, **arguments):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments("out", use_cpu=True, activation_checkpointing=True, **arguments)
    Trainer(model, arguments, train_dataset=samples(lambda: 48)).train()


class SlowImages(torch.utils.data.Dataset):
    def __len__(self):
        return 4096

    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(index)), index % 10


def cnn():
    nn = torch.nn
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for images, labels in torch.utils.data.DataLoader(SlowImages(), batch_size=32, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()


def idle():
    ids = torch.randint(VOCAB, (4, 512))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer, ends = torch.optim.SGD([weight]), []
    for count, _ in enumerate(torch.utils.data.DataLoader([batch] * 2000, batch_size=None), 1):
        weight.sum().backward()
        if count % 4 == 0:
            optimizer.step()
            ends.append(time.perf_counter())
    print("step", (ends[-1] - ends[100]) / (len(ends) - 101))


if __name__ == "__main__":
    {job.__name__: job for job in (trl, lora, deepspeed, cnn, idle)}[sys.argv[1]]()
