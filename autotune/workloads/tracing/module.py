"""Traces a user's own module in the trainer that its trials use."""

import traceback
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autotune.errors import InvalidInput
from autotune.jobs.training.sources.module_job import read_config
from autotune.jobs.training.tracing.record import Trace
from autotune.workloads import module_loading
from autotune.workloads.module_training import ModuleTrainer
from autotune.workloads.single_rank import tensors_in
from autotune.workloads.tracing import run
from autotune.workloads.tracing.hollow import Hollow, Untraceable
from autotune.workloads.tracing.recorder import Recorder, allocation_of

_BY_VALUES = (
    "The module depends on its data's values, which a trace does not have. Use torch.where or a "
    "mask of fixed shape in place of this:"
)
_SKIPPED_FRAMES = (str(Path(__file__).parent), str(Path(torch.__file__).parent / "_"))


def preload(spec: dict[str, Any]) -> None:
    import_module("torch._dynamo")
    if spec["config"]["framework"] == "deepspeed":
        run.preload_deepspeed()


def trace(spec: dict[str, Any]) -> Trace:
    """An error that passes through the user's code is theirs to see, with their line."""
    try:
        return _trace(spec)
    except InvalidInput:
        raise
    except Untraceable as error:
        line = module_loading.users_line(traceback.extract_tb(error.__traceback__))
        raise InvalidInput(f"{str(error).rstrip('.:')}:{line}" if line else str(error)) from None
    except (Exception, SystemExit) as error:
        raise InvalidInput(module_loading.with_users_line(error)) from None


def _trace(spec: dict[str, Any]) -> Trace:
    job, layout = read_config(spec["config"])
    build, facts = module_loading.load(spec["builder"]), {}
    hollow = Hollow(recorder := Recorder())
    device = run.join(job.cluster, recorder, layout.framework == "deepspeed")
    reached: set[int] = set()

    def build_trainer() -> ModuleTrainer:
        module, inputs = module_loading.built(build, layout.micro_batch)
        for tensor in tensors_in([*module.parameters(), *inputs.values()]):
            if tensor.is_floating_point() and (allocation := allocation_of(tensor)):
                allocation.known = False  # however small it is
        facts.update(_facts(module))
        if job.cluster.gpus == 1:
            for number, each in enumerate(p for p in module.parameters() if p.requires_grad):
                each.register_post_accumulate_grad_hook(lambda _, n=number: reached.add(n))
        trainer = ModuleTrainer(
            run.for_cpu_ranks(job), layout, device, module, inputs, recorder.start_micro_batch
        )
        _refuse_reading_values(hollow)
        return trainer

    recorded = run.record(hollow, build_trainer)
    facts["has_unused_parameters"] = len(reached) < facts.pop("trained_tensors")
    facts["imported"] = module_loading.users_files()
    return replace(recorded, facts=facts)


def _facts(module: nn.Module) -> dict[str, Any]:
    blocks = {name: module.get_submodule(name) for name in module_loading.repeated_blocks(module)}
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return {
        "parameters": _count(module),
        "trained_parameters": sum(parameter.numel() for parameter in trained),
        "trained_tensors": len(trained),
        "blocks": {name: _count(block) for name, block in blocks.items()},
        "block_classes": sorted({type(block).__name__ for block in blocks.values()}),
        "has_batch_norm": any(hasattr(each, "running_mean") for each in module.modules()),
    }


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _refuse_reading_values(hollow: Hollow) -> None:
    """A library's checks of a value may go on with 0. The user's own branches would be wrong."""

    def check() -> None:
        stack = traceback.StackSummary.extract(
            traceback.walk_stack(None), limit=12, lookup_lines=False
        )
        reader = next((f for f in stack if not f.filename.startswith(_SKIPPED_FRAMES)), None)
        if reader and module_loading.is_the_users(reader.filename):
            raise Untraceable(_BY_VALUES)

    def checked(name: str) -> Any:
        read = getattr(Tensor, name)

        def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if (allocation := allocation_of(tensor)) and not allocation.known:
                check()
            return read(tensor, *args, **kwargs)

        return method

    hollow.on_unknown_value = check
    Tensor.tolist, Tensor.numpy = checked("tolist"), checked("numpy")  # these run no operator
