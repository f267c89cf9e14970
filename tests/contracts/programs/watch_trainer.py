"""Runs training programs that are built on transformers' Trainer, and reports what they hold.

    torchrun --nproc-per-node 2 watch_trainer.py FOLDER...

Each folder has a `command.json`, the words that would follow torchrun's own, and gets a
`held.json`. All run in this one process, since the imports take longer than the training.
"""

import json
import os
import runpy
import sys
import traceback
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
import transformers.utils
from accelerate import ParallelismConfig, PartialState
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DistributedType
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, Trainer, TrainingArguments

STEPS = 2


class Finished(BaseException):
    """Ends a program before it saves its model."""


def use_cpu_ranks_as_gpus():
    """A job for GPUs runs as it is written. Left alone, accelerate ignores FSDP on a CPU."""
    os.environ["ACCELERATE_USE_CPU"] = "true"
    PartialState(cpu=True)
    post_init, init = TrainingArguments.__post_init__, AcceleratorState.__init__

    def on_cpu(self):
        self.use_cpu, self.max_steps, self.dataloader_num_workers = True, STEPS, 0
        self.dataloader_prefetch_factor = None
        post_init(self)

    def with_fsdp(self, *args, fsdp_plugin=None, **more):
        init(self, *args, fsdp_plugin=fsdp_plugin, **more)
        if fsdp_plugin and self.distributed_type == DistributedType.MULTI_CPU:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)

    load, build_mesh = PreTrainedModel.from_pretrained.__func__, ParallelismConfig.build_device_mesh
    PreTrainedModel.from_pretrained = classmethod(
        lambda *args, device_map=None, **more: load(*args, **more)
    )
    ParallelismConfig.build_device_mesh = lambda self, device_type: build_mesh(self, "cpu")
    transformers.utils.is_torch_bf16_gpu_available = lambda: True
    TrainingArguments.__post_init__, AcceleratorState.__init__ = on_cpu, with_fsdp


def dtypes(tensors):
    return sorted({str(tensor.dtype).removeprefix("torch.") for tensor in tensors})


def watched_train(train, held):
    def run(trainer, *args, **more):
        step, calls, batches, arithmetic = trainer.training_step, Counter(), [], []

        def training_step(model, inputs, *rest):
            batches.append(inputs["input_ids"].shape)
            return step(model, inputs, *rest)

        for name, module in trainer.model.named_modules():
            if name.endswith("self_attn"):
                module.register_forward_pre_hook(lambda module, _: calls.update([module]))
            if name.endswith("mlp.up_proj"):
                module.register_forward_hook(lambda _, __, output: arithmetic.append(output))
        trainer.training_step = training_step
        trainer._save_checkpoint = lambda *args, **more: None
        train(trainer, *args, **more)
        held.update(states(trainer))
        held.update(
            dp=trainer.accelerator.num_processes,
            micro_batch=max(rows for rows, _ in batches),
            longest=max(tokens for _, tokens in batches),
            accumulation=len(batches) / trainer.state.global_step,
            recomputed_layers=sum(times > len(batches) for times in calls.values()),
            arithmetic=dtypes(arithmetic),
        )
        raise Finished

    return run


def states(trainer):
    parameters = dict(trainer.model.named_parameters())
    matrices = [each for name, each in parameters.items() if "_proj" in name]
    moments = [trainer.optimizer.state[p]["exp_avg"] for p in matrices if p.requires_grad]
    layer = next(m for m in trainer.model.modules() if type(m).__name__.endswith("DecoderLayer"))
    zero = 0
    if any(isinstance(each, DTensor) for each in matrices):
        units = [m for m in layer.modules() if hasattr(m, "_get_fsdp_state")]
        units = units or [m for m in trainer.model.modules() if layer in m.children()]
        group = getattr(units[0], "_get_fsdp_state", lambda: None)()
        reshards = group and group._fsdp_param_group._reshard_after_forward
        zero = "FSDP around the whole model only" if group is None else 3 if reshards else 2
    return {
        "zero": zero,
        "frozen": dtypes(each for each in matrices if not each.requires_grad),
        "trained": dtypes(each for each in matrices if each.requires_grad),
        "all_weights": dtypes(parameters.values()),
        "moments": dtypes(moments),
        "trained_parameters": sum(p.numel() for p in parameters.values() if p.requires_grad),
        "attention": trainer.model.config._attn_implementation,
    }


def run_in(folder):
    os.chdir(folder)
    words, held = json.loads(Path("command.json").read_text()), {}
    is_module = words[0] == "-m"
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(sys, "argv", words[is_module:]),
        mock.patch.object(Trainer, "train", watched_train(Trainer.train, held)),
        mock.patch.object(torch.distributed, "destroy_process_group"),
    ):
        try:
            (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
        except Finished:
            pass
        except (Exception, SystemExit):
            held["error"] = traceback.format_exc()
    AcceleratorState._reset_state()
    GradientState._reset_state()
    if os.environ.get("RANK", "0") == "0":
        Path("held.json").write_text(json.dumps(held))


if __name__ == "__main__":
    use_cpu_ranks_as_gpus()
    for each in [Path(folder).resolve() for folder in sys.argv[1:]]:
        run_in(each)
