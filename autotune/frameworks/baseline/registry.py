"""Every tool whose files are read, and how a file or a command is known to be one's."""

import re

from autotune.frameworks import launchers
from autotune.frameworks.accelerate import reader as accelerate
from autotune.frameworks.axolotl import reader as axolotl
from autotune.frameworks.colossalai import reader as colossalai
from autotune.frameworks.deepspeed import reader as deepspeed
from autotune.frameworks.llama_factory import reader as llama_factory
from autotune.frameworks.llamacpp import reader as llamacpp
from autotune.frameworks.megatron import reader as megatron
from autotune.frameworks.sglang import reader as sglang
from autotune.frameworks.swift import reader as swift
from autotune.frameworks.torch import reader as torch
from autotune.frameworks.torchtitan import reader as torchtitan
from autotune.frameworks.transformers import peft
from autotune.frameworks.transformers import reader as trainer
from autotune.frameworks.trl import reader as trl
from autotune.frameworks.trtllm import reader as trtllm
from autotune.frameworks.user_files.keys import Raws, Tool, word
from autotune.frameworks.vllm import reader as vllm

USERS_SCRIPTS = (trainer.OWN_PROGRAM, trainer.TOOL, trl.OWN_SCRIPT)
# Those that are built on the Trainer, or may be. We know more of each than of those before it.
TRAINERS = (
    *USERS_SCRIPTS,
    *trl.COMMANDS.values(),
    llama_factory.TOOL,
    axolotl.TOOL,
    swift.TOOL,
)
# Where two give the same setting, the later counts.
TOOLS = (
    launchers.WRAPPER,
    launchers.SLURM,
    launchers.CONTAINER,
    launchers.ENVIRONMENT,
    launchers.TORCHRUN_VARIABLES,
    swift.VARIABLES,
    launchers.MPI,
    launchers.DEEPSPEED_LAUNCHER,
    launchers.TORCHRUN,
    accelerate.TOOL,
    *TRAINERS,
    peft.LORA,
    peft.QUANTIZATION,
    deepspeed.TOOL,
    megatron.TOOL,
    megatron.WITH_DEEPSPEED,
    swift.MEGATRON,
    torchtitan.TOOL,
    torch.TOOL,
    torch.WORKLOAD,
    colossalai.TOOL,
    colossalai.PATRICKSTAR,
    vllm.TOOL,
    sglang.TOOL,
    trtllm.TOOL,
    llamacpp.TOOL,
)
# By the words that start them, without any folder.
LAUNCHERS = {
    "srun": launchers.SLURM,
    "torchrun": launchers.TORCHRUN,
    "torch.distributed.run": launchers.TORCHRUN,
    "torch.distributed.launch": launchers.TORCHRUN,
    "ft_launcher": launchers.TORCHRUN,
    "colossalai run": launchers.TORCHRUN,
    "deepspeed": launchers.DEEPSPEED_LAUNCHER,
    "accelerate launch": accelerate.TOOL,
    "accelerate.commands.launch": accelerate.TOOL,
    "mpirun": launchers.MPI,
    "mpiexec": launchers.MPI,
}
PROGRAMS = {
    "llamafactory-cli train": llama_factory.TOOL,
    "lmf train": llama_factory.TOOL,
    "llamafactory.cli train": llama_factory.TOOL,
    "axolotl train": axolotl.TOOL,
    "axolotl.cli.train": axolotl.TOOL,
    **{f"trl {name}": tool for name, tool in trl.COMMANDS.items()},
    **{f"trl.scripts.{name}": tool for name, tool in trl.COMMANDS.items()},
    **dict.fromkeys(("swift sft", "swift pt", "swift.cli.sft", "swift.cli.pt"), swift.TOOL),
    **dict.fromkeys(("megatron sft", "megatron pt"), swift.MEGATRON),
    "vllm serve": vllm.TOOL,
    "vllm.entrypoints.openai.api_server": vllm.TOOL,
    "vllm-openai": vllm.TOOL,
    "trtllm-serve serve": trtllm.TOOL,
    "trtllm-serve": trtllm.TOOL,
    "llama-server": llamacpp.TOOL,
    "sglang serve": sglang.TOOL,
    "sglang.launch_server": sglang.TOOL,
}
# Tools that are known only well enough to be refused, by their commands and then their keys.
UNPLANNED = {
    Tool(title=title, keys=(), marks=marks): commands
    for title, commands, marks in (
        ("torchtune", "tune run", r"(\w+\.)?_component_"),
        ("OpenRLHF", r"openrlhf\.\S+", r"pretrain|(ds|train)\.(zero_stage|micro_batch_size)"),
        ("verl", r"verl\.\S+", r"actor_rollout_ref\..*|data\.micro_batch_size_per_gpu"),
        (
            "NeMo",
            "automodel finetune|nemo llm",
            r"trainer\.devices|exp_manager\..*|policy\.\w+_batch_size",
        ),
        ("GPT-NeoX", r"deepy\.py", "pipe_parallel_size"),
        ("ms-swift's RLHF", r"(swift|megatron) rlhf|swift\.cli\.rlhf", "rlhf_type"),
        (
            "TRL's KTO, RLOO, reward or distillation trainer",
            r"trl( |\.scripts\.)(kto|rloo|reward|distillation)(\.py)?",
            "(?!)",
        ),
    )
}
# A tool is known by having a key for each of its patterns. One that extends another comes first.
_LLAMA_FACTORY = "stage|template|dataset_dir|lora_target"
_SIGNS = (
    *((tool, [tool.marks]) for tool in UNPLANNED),
    (torch.TOOL, [torch.TOOL.marks]),
    (accelerate.TOOL, ["compute_environment|distributed_type"]),
    (llama_factory.TOOL, ["finetuning_type|model_class|dist_config\\..*"]),
    (llama_factory.TOOL, ["cutoff_len", "model_name_or_path", _LLAMA_FACTORY]),
    (axolotl.TOOL, ["base_model", "sequence_len|datasets|adapter|micro_batch_size"]),
    (swift.TOOL, ["tuner_type|train_type", "model", "per_device_train_batch_size"]),
    (trl.OWN_SCRIPT, [trainer.TOOL.marks, trl.OWN_SCRIPT.marks]),
    (trainer.TOOL, [trainer.TOOL.marks]),
    (megatron.WITH_DEEPSPEED, [megatron.TOOL.marks, "(micro|global)_batch_size", "deepspeed"]),
    (megatron.TOOL, [megatron.TOOL.marks, "(micro|global)_batch_size"]),
)
# A script with one of these only borrows the Trainer's names, and would refuse its other flags.
_OF_AN_OWN_LOOP = {"zero_stage", "with_tracking", "checkpointing_steps", "max_train_steps"}
_ONLY_IN_FILES = (accelerate.TOOL, axolotl.TOOL, deepspeed.TOOL, peft.LORA, peft.QUANTIZATION)


def program_named(name: str) -> Tool | None:
    refused = (tool for tool, commands in UNPLANNED.items() if re.fullmatch(commands, name))
    return PROGRAMS.get(name) or next(refused, None)


def marks_of(tool: Tool, raws: Raws) -> int:
    return sum(bool(re.fullmatch(tool.marks, key)) for key in raws)


def tool_of(raws: Raws, *, flags: bool) -> Tool | None:
    """Returns None for the keys of a program that we do not know."""
    excluded = _ONLY_IN_FILES if flags else ()
    for tool, patterns in _SIGNS:
        if tool not in excluded and all(any(map(re.compile(p).fullmatch, raws)) for p in patterns):
            return None if tool in TRAINERS and raws.keys() & _OF_AN_OWN_LOOP else tool
    if "shard" in word(raws.get("fsdp", "")):
        return trainer.TOOL
    others = [tool for tool in TOOLS if tool not in (*excluded, *TRAINERS) and not tool.varies]
    tool = max(others, key=lambda tool: marks_of(tool, raws))
    return tool if marks_of(tool, raws) else None
