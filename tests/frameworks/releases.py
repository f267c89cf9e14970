"""Gives random exports to the source of Megatron Core 0.21 or torchtitan 0.4.

Neither installs beside our test dependencies, so this is not among the tests. It imports them
from a folder, with stand-ins for the packages that need a GPU, and runs their own checks of a
config. docs/exports.md has the commands.

    python -m tests.frameworks.releases megatron FOLDER
"""

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import io
import logging
import os
import sys
import typing
import warnings
from collections import Counter
from unittest import mock

import torch
import torch._inductor.compile_fx  # before triton's stand-in, which it would try to use
import torch.distributed.pipelining
import typing_extensions

from autotune.jobs.training.config import read_config
from autotune.jobs.training.export import export_for
from tests.frameworks.configs import refusal_of
from tests.frameworks.sampling import valid_configs

MODELS = {
    "megatron": (
        *("gpt-4b", "llama-3.1-8b", "mistral-7b", "qwen3-30b-a3b", "deepseek-v3", "kimi-k2"),
        *("glm-5", "gpt-oss-20b", "qwen3.5-35b-a3b", "nemotron-3-nano"),
    ),
    "torchtitan": ("llama-3.1-8b", "llama-2-7b", "qwen3-30b-a3b", "deepseek-v3", "gpt-oss-20b"),
}
ABSENT = {
    "megatron": ("triton",),
    "torchtitan": (
        *("triton", "datasets", "grain", "wandb", "tensorboard", "renderers", "pyarrow", "PIL"),
        *("torchvision", "attn_gym", "torch_checkpointing", "torch.utils.tensorboard"),
    ),
}


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names):
        self.names = names

    def find_spec(self, name, path, target=None):
        if name in self.names or name.partition(".")[0] in self.names:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        options = mock.MagicMock(__dataclass_fields__={})
        return mock.MagicMock(__version__="3.5.0", __path__=[], __spec__=spec, CUDAOptions=options)

    def exec_module(self, module):
        pass


def check_megatron(config):
    from megatron.training import argument_utils, arguments

    export, (job, layout) = export_for(config), read_config(config)
    words = export.argv[next(i for i, w in enumerate(export.argv) if w.endswith(".py")) :]
    variables = export.env | {"WORLD_SIZE": str(job.cluster.gpus)}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys, "argv", words))
        stack.enter_context(mock.patch.dict(os.environ, variables))
        stack.enter_context(mock.patch.object(arguments, "get_device_arch_version", lambda: 9))
        stack.enter_context(mock.patch("torch.cuda.get_device_capability", lambda: (9, 0)))
        for name, module in list(sys.modules.items()):
            if name.startswith("megatron") and hasattr(module, "is_te_min_version"):
                stack.enter_context(mock.patch.object(module, "is_te_min_version"))
            if name.endswith("moe_utils"):
                for kernel in [key for key in vars(module) if key.startswith("fused_")]:
                    stack.enter_context(mock.patch.object(module, kernel))
        parsed = arguments.validate_args(arguments.parse_args())
        parsed.apply_rope_fusion = False  # the config would look for its kernel
        core = argument_utils.core_transformer_config_from_args(parsed)
    assert parsed.data_parallel_size == layout.dp
    assert (core.virtual_pipeline_model_parallel_size or 1) == layout.virtual_stages


def check_torchtitan(config):
    if reason := refusal_of(config, "torchtitan"):
        return f"not exported: {reason}"
    from torchtitan.config.transform import quantization

    names = {}
    exec(export_for(config, "torchtitan").files["torchtitan_recipe.py"], names)
    with mock.patch.object(quantization, "has_cuda_capability"):
        names["tuned"]().__post_init__()
    return None


def main(target, folder, count=40):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sys.path.insert(0, folder)
    sys.meta_path.insert(0, StandIns(ABSENT[target]))
    typing.override = typing_extensions.override  # Megatron needs Python 3.12
    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):  # from a later torch
        vars(torch.distributed.pipelining).setdefault(name, type(name, (), {}))
    check = {"megatron": check_megatron, "torchtitan": check_torchtitan}[target]
    on = ("megatron", {}) if target == "megatron" else ("torch", {"implementation": "native"})
    outcomes = Counter()
    for model in MODELS[target]:
        for config in valid_configs(model, on[0], int(count), **on[1]):
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    outcomes[check(config) or "accepted"] += 1
            except (Exception, SystemExit) as error:
                outcomes[f"{model}: {error!r:.200}"] += 1
    for outcome, times in outcomes.most_common():
        print(times, outcome)


if __name__ == "__main__":
    main(*sys.argv[1:])
