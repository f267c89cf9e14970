"""Gives launch lines to Megatron's parser and checks, and builds their models without memory.

Reads a JSON list of {words, env, gpus, build} from the first argument, and writes what Megatron
made of each to the second.
"""

import argparse
import json
import os
import sys
import traceback
import typing
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
import typing_extensions
from stand_ins import stand_in_for
from torch.testing._internal.distributed.fake_pg import FakeStore

stand_in_for("triton")
typing.override = typing_extensions.override  # Megatron asks for Python 3.12

from megatron.core import parallel_state  # noqa: E402
from megatron.core.process_groups_config import ProcessGroupCollection  # noqa: E402
from megatron.training import argument_utils, arguments  # noqa: E402
from megatron.training.models.gpt import GPTModelBuilder  # noqa: E402


def as_on_hopper(stack):
    """Its checks ask for the GPU and for Transformer Engine's release."""
    stack.enter_context(mock.patch.object(arguments, "get_device_arch_version", lambda: 9))
    stack.enter_context(mock.patch("torch.cuda.get_device_capability", lambda *_: (9, 0)))
    stack.enter_context(mock.patch("torch.Tensor.cuda", lambda tensor: tensor))
    stack.enter_context(mock.patch("torch.cuda.Stream"))
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron") and hasattr(module, "is_te_min_version"):
            stack.enter_context(mock.patch.object(module, "is_te_min_version"))
        if name.endswith("moe_utils"):
            for kernel in [key for key in vars(module) if key.startswith("fused_")]:
                stack.enter_context(mock.patch.object(module, kernel))


def resolved(case):
    variables = case["env"] | {"WORLD_SIZE": str(case["gpus"])}
    with mock.patch.object(sys, "argv", case["words"]), mock.patch.dict(os.environ, variables):
        parsed = arguments.validate_args(arguments.parse_args())
        parsed.apply_rope_fusion = False  # the config would look for its kernel
        core = argument_utils.core_transformer_config_from_args(parsed)
    found = {
        "dp": parsed.data_parallel_size,
        "tp": core.tensor_model_parallel_size,
        "pp": core.pipeline_model_parallel_size,
        "cp": core.context_parallel_size,
        "ep": core.expert_model_parallel_size,
        "virtual_stages": core.virtual_pipeline_model_parallel_size or 1,
        "micro_batch": parsed.micro_batch_size,
        "global_batch": parsed.global_batch_size,
        "zero": int(parsed.use_distributed_optimizer),
        "recompute": core.recompute_granularity or "none",
    }
    return found | (built(parsed, core) if case["build"] else {})


def built(parsed, core):
    """Builds each stage of the pipeline in turn, from Megatron's layers that need no GPU."""
    parsed.transformer_impl, parsed.use_cpu_initialization = "local", True
    parsed.perform_initialization = parsed.gradient_accumulation_fusion = False
    parsed.no_persist_layer_norm, parsed.masked_softmax_fusion = True, False
    parsed.moe_grouped_gemm = parsed.moe_permute_fusion = False
    model_config = argument_utils.gpt_config_from_args(parsed, vocab_size_from_tokenizer=False)
    stages, chunks = core.pipeline_model_parallel_size, core.virtual_pipeline_model_parallel_size
    layers, parameters = [], 0
    for stage in range(stages):
        rank = stage * parsed.world_size // stages
        torch.distributed.init_process_group(
            "fake", rank=rank, world_size=parsed.world_size, store=FakeStore()
        )
        try:
            parallel_state.initialize_model_parallel(
                core.tensor_model_parallel_size,
                stages,
                chunks,
                expert_model_parallel_size=core.expert_model_parallel_size,
                create_gloo_process_groups=False,
            )
            builder = GPTModelBuilder(model_config)
            groups = ProcessGroupCollection.use_mpu_process_groups()
            with torch.device("meta"), mock.patch("torch.cuda.current_device", lambda: "meta"):
                stages_of_rank = range(chunks) if chunks else [None]
                models = [builder.build_model(groups, vp_stage=each) for each in stages_of_rank]
        finally:
            parallel_state.destroy_model_parallel()
            torch.distributed.destroy_process_group()
        layers.append(sum(len(model.decoder.layers) for model in models))
        parameters += sum(whole_size(p, core) for model in models for p in model.parameters())
    return {"layers": layers, "parameters": parameters}


def whole_size(parameter, core):
    """Returns how many parameters all of a stage's ranks hold in its place."""
    is_split = getattr(parameter, "tensor_model_parallel", False)
    is_expert = not getattr(parameter, "allreduce", True)
    ranks = core.tensor_model_parallel_size if is_split else 1
    return parameter.numel() * ranks * (core.expert_model_parallel_size if is_expert else 1)


def main(cases, results):
    found = []
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    arguments.add_megatron_arguments = lambda _: parser  # making it takes most of a second
    with ExitStack() as stack:
        as_on_hopper(stack)
        for case in json.loads(Path(cases).read_text()):
            try:
                found.append(resolved(case))
            except (Exception, SystemExit):
                found.append({"error": traceback.format_exc(limit=-3)})
    Path(results).write_text(json.dumps(found))


main(*sys.argv[1:])
