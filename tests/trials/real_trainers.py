"""Users' programs on the real DeepSpeed and the real Trainer. Data takes 0.15 s for each step."""

import os
import sys
import time

import torch


class Model(torch.nn.Linear):
    def forward(self, inputs):
        return {"loss": super().forward(inputs).square().mean()}


def with_deepspeed(config):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes minutes to compile
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    model = Model(4, 4)
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    for _ in range(8):
        time.sleep(0.15)
        for _ in range(engine.gradient_accumulation_steps()):
            engine.backward(engine(torch.ones(2, 4))["loss"])
            engine.step()


def with_transformers(micro_batch):
    from transformers import Trainer, TrainingArguments

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 32

        def __getitem__(self, index):
            time.sleep(0.15 / 4)
            return {"inputs": torch.ones(4)}

    arguments = TrainingArguments(
        output_dir="out",
        per_device_train_batch_size=int(micro_batch),
        gradient_accumulation_steps=4 // int(micro_batch),
        max_steps=7,
        save_strategy="no",
        use_cpu=True,
    )
    Trainer(Model(4, 4), arguments, train_dataset=Data()).train()


if __name__ == "__main__":
    globals()[f"with_{sys.argv[1]}"](sys.argv[2])
