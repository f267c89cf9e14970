"""Every private name of torch that tracing uses, but for those of `single_rank`.

tests/jobs/training/tracing/test_internals.py says which of them a new release of torch has moved.
"""

from typing import Any

import torch
from torch.distributed.fsdp._fully_shard import _fully_shard
from torch.nn.attention.bias import CausalBias, CausalVariant
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

flash_attention = aten._scaled_dot_product_flash_attention.default
efficient_attention = aten._scaled_dot_product_efficient_attention.default
READS_A_VALUE = aten._local_scalar_dense.default
WRAPS_A_LIST = aten.lift_fresh.default  # in `torch.tensor([...])`
VIEWS_IN_DISGUISE = (aten._unsafe_view.default, aten._reshape_alias.default)
ALL_REDUCE = torch.ops.c10d.allreduce_.default
CAST = aten._to_copy.default
COPIES = (CAST, aten.copy_.default)
GROUPED_MATMUL = aten._grouped_mm.default
# For each fused attention kernel: where the queries are among its arguments, and its pass.
ATTENTION = {
    flash_attention: (0, "forward"),
    efficient_attention: (0, "forward"),
    aten._scaled_dot_product_flash_attention_for_cpu.default: (0, "forward"),
    aten._scaled_dot_product_flash_attention_backward.default: (1, "backward"),
    aten._scaled_dot_product_efficient_attention_backward.default: (1, "backward"),
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: (1, "backward"),
}


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and hiding from the compiler would slow every operator."""
        return False


def schema_of(operator: Any) -> Any:
    return operator._schema


def is_inferring_shapes() -> bool:
    """Whether DTensor is trying an operator on fake tensors of its own."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which the forward pass makes them."""
    return torch.autograd._get_sequence_nr()


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a DTensor's shard without running an operator, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def own_parameters(module: torch.nn.Module) -> list[torch.Tensor]:
    """As `parameters(recurse=False)` does, at a tenth of its cost."""
    return [each for each in module._parameters.values() if each is not None]


def set_fsdp_device(device: torch.device) -> None:
    """FSDP takes plain `cpu` for the device of a CPU mesh, and so could not offload from it."""
    if not hasattr(_fully_shard, "_get_device_from_mesh"):
        raise AttributeError("torch's fully_shard no longer calls _get_device_from_mesh")
    _fully_shard._get_device_from_mesh = lambda mesh: device


def empty_lower_right(queries: int, keys: int) -> CausalBias:
    """Is torch's `causal_lower_right`, whose constructor fails under any dispatch mode."""
    bias = torch.Tensor._make_subclass(CausalBias, torch.empty(0))
    CausalBias.__init__(bias, CausalVariant.LOWER_RIGHT, queries, keys)
    return bias
