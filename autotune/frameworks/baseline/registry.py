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
from autotune.frameworks.torchtitan import reader as native
from autotune.frameworks.transformers import peft
from autotune.frameworks.transformers import reader as trainer
from autotune.frameworks.trtllm import reader as trtllm
from autotune.frameworks.user_files.keys import Link, Raws, Tool
from autotune.frameworks.vllm import reader as vllm

# A program of the user's own, of which only the DeepSpeed file that it is given can be read.
OWN_PROGRAM = Tool(
    title="your program",
    keys=(),
    links=(Link("deepspeed_config ds_config deepspeed", deepspeed.TOOL),),
)
# Where two give the same setting, the later counts.
TOOLS = (
    launchers.SLURM,
    launchers.ENVIRONMENT,
    launchers.DEEPSPEED_LAUNCHER,
    launchers.TORCHRUN,
    OWN_PROGRAM,
    trainer.TOOL,
    trainer.TRL,
    llama_factory.TOOL,
    axolotl.TOOL,
    peft.LORA,
    peft.QUANTIZATION,
    accelerate.TOOL,
    deepspeed.TOOL,
    megatron.TOOL,
    megatron.WITH_DEEPSPEED,
    native.TORCHTITAN,
    native.TORCH,
    native.WORKLOAD,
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
    "deepspeed": launchers.DEEPSPEED_LAUNCHER,
    "accelerate launch": accelerate.TOOL,
    "accelerate.commands.launch": accelerate.TOOL,
}
PROGRAMS = {
    "llamafactory-cli train": llama_factory.TOOL,
    "lmf train": llama_factory.TOOL,
    "llamafactory.cli train": llama_factory.TOOL,
    "axolotl train": axolotl.TOOL,
    "axolotl.cli.train": axolotl.TOOL,
    "trl sft": trainer.TRL,
    "vllm serve": vllm.TOOL,
    "vllm.entrypoints.openai.api_server": vllm.TOOL,
    "vllm-openai": vllm.TOOL,
    "trtllm-serve serve": trtllm.TOOL,
    "trtllm-serve": trtllm.TOOL,
    "llama-server": llamacpp.TOOL,
    "sglang serve": sglang.TOOL,
    "sglang.launch_server": sglang.TOOL,
}
# Any of these keys settles it, since the tools that extend another also have that one's keys.
_DECISIVE = (
    (native.TORCH, native.TORCH.marks),
    (accelerate.TOOL, "compute_environment|distributed_type"),
    (llama_factory.TOOL, "finetuning_type|cutoff_len"),
    (axolotl.TOOL, "base_model"),
    (trainer.TOOL, "per_device_train_batch_size"),
)


def marks_of(tool: Tool, raws: Raws) -> int:
    return sum(bool(re.fullmatch(tool.marks, key)) for key in raws)


def tool_of(raws: Raws, *, flags: bool) -> Tool | None:
    decided = (tool for tool, marks in _DECISIVE if any(re.fullmatch(marks, key) for key in raws))
    possible = [tool for tool in TOOLS if not (flags and tool is deepspeed.TOOL)]
    tool = next(decided, None) or max(possible, key=lambda tool: marks_of(tool, raws))
    if tool is megatron.TOOL and "deepspeed" in raws:
        return megatron.WITH_DEEPSPEED
    return tool if marks_of(tool, raws) else None
