"""An ordinary Trainer script: a small Llama learns bytes of text. It knows nothing of autotune."""

from dataclasses import dataclass
from pydoc_data.topics import topics

import accelerate.state
import deepspeed
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)


@dataclass
class ScriptArguments:
    model_name_or_path: str
    max_seq_length: int


def allow_deepspeed_on_cpu() -> None:
    """Only so that the example needs no GPU: accelerate starts DeepSpeed on accelerators alone."""
    accelerate.state.get_torch_accelerator_backend = lambda: ("cpu", None)
    accelerate.state.get_distributed_backend = lambda device_type: "gloo"
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it compiles for minutes


def main() -> None:
    if not torch.cuda.is_available():
        allow_deepspeed_on_cpu()
    parser = HfArgumentParser((ScriptArguments, TrainingArguments))
    script, training = parser.parse_args_into_dataclasses()

    tokens, length = list(topics["types"].encode()), script.max_seq_length
    sequences = [tokens[at : at + length] for at in range(0, len(tokens) - length, length)]
    dataset = [{"input_ids": sequence, "labels": sequence} for sequence in sequences]

    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(script.model_name_or_path))
    trainer = Trainer(model=model, args=training, train_dataset=dataset)
    trainer.train()

    if trainer.is_world_process_zero():
        engine = trainer.model_wrapped
        print(
            f"Trained with ZeRO-{engine.zero_optimization_stage()}, micro-batch "
            f"{engine.train_micro_batch_size_per_gpu()}, global batch {engine.train_batch_size()}."
        )


if __name__ == "__main__":
    main()
