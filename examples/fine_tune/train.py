"""An ordinary Trainer script: LoRA on a Hub model. It knows nothing of autotune."""

from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)


@dataclass
class ScriptArguments:
    model: str = "distilbert/distilgpt2"
    text_file: str | None = None  # by default, a page of Python's own manual
    seq_len: int = 32
    lora_rank: int = 8


def main() -> None:
    parser = HfArgumentParser((ScriptArguments, TrainingArguments))
    parser.set_defaults(
        max_steps=16,
        learning_rate=2e-3,
        logging_steps=1,
        save_strategy="no",
        dataloader_drop_last=True,
    )
    script, training = parser.parse_args_into_dataclasses()

    text = Path(script.text_file).read_text("utf-8") if script.text_file else topics["booleans"]
    tokens = AutoTokenizer.from_pretrained(script.model)(" ".join(text.split()))["input_ids"]
    starts = range(0, len(tokens) - script.seq_len + 1, script.seq_len)
    sequences = [tokens[start : start + script.seq_len] for start in starts]
    dataset = [{"input_ids": sequence, "labels": sequence} for sequence in sequences]

    adapters = LoraConfig(
        task_type="CAUSAL_LM",
        r=script.lora_rank,
        lora_alpha=2 * script.lora_rank,
        target_modules="all-linear",
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(script.model), adapters)
    Trainer(model=model, args=training, train_dataset=dataset).train()


if __name__ == "__main__":
    main()
