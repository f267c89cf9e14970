"""Fails by name when a release of torch moves something private that the tracer relies on."""

import inspect
from pkgutil import resolve_name

import pytest
import torch

PRIVATE_NAMES = [
    "torch._C._current_autograd_node",
    "torch._C._current_graph_task_id",
    "torch._C._distributed_c10d._create_work_from_future",
    "torch._C._get_dispatch_mode",
    "torch._C._TorchDispatchModeKey.FAKE",
    "torch.Tensor._make_subclass",
    "torch.autograd._get_sequence_nr",
    "torch.distributed.ProcessGroup.unbox",
    "torch.distributed.fsdp._fully_shard._fully_shard:_get_device_from_mesh",
    "torch.distributed.tensor:DTensor._local_tensor",
    "torch.testing._internal.distributed.fake_pg:FakeStore",
    "torch.utils._python_dispatch:TorchDispatchMode._should_skip_dynamo",
    "torch:ops.aten._grouped_mm.default._schema",
    "torch:ops.aten._local_scalar_dense",
    "torch:ops.aten._reshape_alias",
    "torch:ops.aten._scaled_dot_product_efficient_attention",
    "torch:ops.aten._scaled_dot_product_efficient_attention_backward",
    "torch:ops.aten._scaled_dot_product_flash_attention",
    "torch:ops.aten._scaled_dot_product_flash_attention_backward",
    "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu",
    "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward",
    "torch:ops.aten._to_copy",
    "torch:ops.aten._unsafe_view",
    "torch:ops.c10d.allreduce_",
]


@pytest.mark.parametrize("name", PRIVATE_NAMES)
def test_torch_still_has_the_private_name(name):
    try:
        resolve_name(name)
    except (ImportError, AttributeError):
        pytest.fail(
            f"torch {torch.__version__} has moved {name}. "
            "Follow it in autotune/workloads/tracing/internals.py."
        )


def test_fully_shard_still_takes_its_device_from_the_function_that_the_tracer_replaces():
    module = resolve_name("torch.distributed.fsdp._fully_shard._fully_shard")

    assert "_get_device_from_mesh(" in inspect.getsource(module)
