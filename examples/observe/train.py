"""An ordinary Trainer script, with its settings in code. It knows nothing of autotune.

The model is small and the data is made up, so that it runs anywhere and downloads nothing.
"""

import random

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

VOCAB = 2048


def make_sample():
    length = min(256, 8 + int(random.expovariate(1 / 40)))
    return {"input_ids": [random.randrange(1, VOCAB) for _ in range(length)]}


def collate(samples):
    ids = pad_sequence([torch.tensor(each["input_ids"]) for each in samples], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


if __name__ == "__main__":
    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=256,
    )
    arguments = TrainingArguments(
        output_dir="checkpoints",
        per_device_train_batch_size=16,
        activation_checkpointing=True,
        num_train_epochs=3,
        save_steps=100,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(
        model=LlamaForCausalLM(config),
        args=arguments,
        train_dataset=[make_sample() for _ in range(1000)],
        data_collator=collate,
    )
    trainer.train()
    trainer.save_model()
