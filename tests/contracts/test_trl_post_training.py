"""DPO's and GRPO's memory, and the padding of real lengths, against TRL's own trainers.

Each run takes its arguments from our export.
"""

import json
import random
from pathlib import Path

import pytest

import autotune

PROGRAM = Path(__file__).with_name("programs") / "trl_runs.py"
LLAMA = {"model_type": "llama", "num_hidden_layers": 6, "hidden_size": 256, "vocab_size": 1000}
LLAMA |= {"num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 704}
LLAMA |= {"tie_word_embeddings": False, "pad_token_id": 0, "eos_token_id": 1}
RANK = {"device": "cpu", "gpus": 1, "framework": "torch", "zero": 0, "precision": "fp32"}

DPO = {"task": "dpo", "seq_len": 128, "micro_batch": 2, "global_batch": 4}
GRPO = {"task": "grpo", "seq_len": 128, "max_completion_length": 8, "num_generations": 4}
GRPO |= {"micro_batch": 4, "global_batch": 8, "pad_to_multiple_of": 8}  # so that prompts are padded
LORA, RECOMPUTED = {"lora_rank": 8}, {"recompute": "full"}
MEMORY = {
    "DPO": DPO,
    "DPO recomputed": DPO | RECOMPUTED,
    "DPO with a precomputed reference": DPO | {"reference": "precomputed"},
    "DPO in bf16": DPO | {"precision": "bf16"},
    "DPO with LoRA": DPO | LORA,
    "DPO with LoRA, recomputed": DPO | LORA | RECOMPUTED,
    "GRPO": GRPO,
    "GRPO with a reference, recomputed": GRPO | RECOMPUTED | {"reference": "online"},
    "GRPO with LoRA and a reference": GRPO | LORA | {"reference": "online"},
    "GRPO that peaks while it generates": GRPO
    | LORA
    | {"micro_batch": 1, "global_batch": 2, "generation_batch": 32},
}
SFT = {"seq_len": 512, "micro_batch": 8, "global_batch": 8}
PADDING = {
    "pairs": SFT | {"micro_batch": 2},
    "eights": SFT,
    "cut short": SFT | {"seq_len": 96},
    "grouped by length": SFT | {"group_by_length": True},
    "rounded up": SFT | {"pad_to_multiple_of": 64},
    "DPO": SFT | {"task": "dpo", "micro_batch": 4},
}


def uneven_samples():
    draw = random.Random(1)
    return [[2 + int(draw.lognormvariate(3.3, 0.7)) for _ in range(2)] for _ in range(4000)]


@pytest.fixture(scope="module")
def results(tool, tmp_path_factory):
    """Returns our estimate and TRL's figure for each case. One process runs them all."""
    folder = tmp_path_factory.mktemp("trl")
    (folder / "config.json").write_text(json.dumps(LLAMA))
    samples, workload = uneven_samples(), folder / "lengths.csv"
    workload.write_text("input_tokens,output_tokens\n" + "".join(f"{a},{b}\n" for a, b in samples))
    estimates, runs = {}, []
    for measure, cases in (("peak_bytes", MEMORY), ("padding_share", PADDING)):
        for name, case in cases.items():
            uneven = cases is PADDING
            estimate = autotune.estimate(
                folder, workload=workload if uneven else None, **RANK | case
            )
            estimates[measure, name] = estimate
            runs.append(
                {
                    "measure": measure,
                    "model": str(folder),
                    "task": estimate["task"],
                    "arguments": arguments(estimate),
                    "lora": estimate["lora_rank"] and {"r": 8, "target_modules": "all-linear"},
                    "samples": samples if uneven else [(119, 9), (119, 4)] * 8,
                }
            )
    (folder / "runs.json").write_text(json.dumps(runs))
    trl = tool("trl")
    printed = trl.run(trl.python, PROGRAM, "runs.json", cwd=folder).splitlines()[-1]
    return dict(
        zip(estimates, zip(estimates.values(), json.loads(printed), strict=True), strict=True)
    )


def arguments(estimate):
    """The script's own flags give what the export's content leaves to them."""
    found = autotune.export(estimate, "trl")
    if estimate["task"] == "lm":
        return found | {
            "max_length": estimate["seq_len"],
            "pad_to_multiple_of": estimate["pad_to_multiple_of"],
        }
    return found | ({"beta": 0.04} if estimate["reference"] == "online" else {})


@pytest.mark.parametrize("name", MEMORY)
def test_tensor_memory_is_within_5_percent_of_a_real_run(results, name):
    estimate, real_bytes = results["peak_bytes", name]

    assert estimate["tensor_memory_gib"] == pytest.approx(real_bytes / 2**30, rel=0.05)


@pytest.mark.parametrize("name", PADDING)
def test_padded_tokens_are_within_3_percent_of_the_collators(results, name):
    estimate, real_share = results["padding_share", name]

    assert 1 / (1 - estimate["padding_share"]) == pytest.approx(1 / (1 - real_share), rel=0.03)
