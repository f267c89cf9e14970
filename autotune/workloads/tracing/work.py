"""What an operator does, in the terms that `costs` prices."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from autotune.jobs.training.tracing.record import Work
from autotune.workloads.tracing import internals
from autotune.workloads.tracing.internals import aten

_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16"}
# Where the left matrix is among each one's arguments.
_MATMULS = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.addmm_: 1, aten.baddbmm: 1}
_MOVE_NOTHING = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
_WRITE_ONLY = (aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones)
_LOOK_UP = (aten.embedding, aten.index, aten.index_select, aten.gather)
_OVERWRITE = (aten.copy_, aten.zero_, aten.fill_)


def work_of(
    operator: Any, args: Sequence[Any], inputs: Sequence[Tensor], written: Sequence[Tensor]
) -> list[Work]:
    family = operator.overloadpacket
    if family in _MATMULS:
        left, right = args[_MATMULS[family] :][:2]
        *copies, m, k = left.shape
        return [_matmul(m, right.shape[-1], k, prod(copies), left)]
    if operator.name() == "bitsandbytes::gemm_4bit":  # which unpacks its weights first
        (*tokens, k), n = args[0].shape, written[0].shape[-1]
        return [("element-wise", 2.5 * n * k), _matmul(prod(tokens), n, k, 1, args[0])]
    if operator is internals.GROUPED_MATMUL:
        return [_grouped_matmul(*args[:3])]
    if family is aten.convolution:
        return [_convolution(args[0], args[1], written[0], args[6], args[8])]
    if family is aten.convolution_backward:
        _, m, n, k, *rest = _convolution(args[1], args[2], args[0], args[7], args[9])
        passes = [("matmul", m, k, n, *rest), ("matmul", k, n, m, *rest)]
        return [each for each, wanted in zip(passes, args[10], strict=False) if wanted]
    if operator in internals.ATTENTION:
        first, phase = internals.ATTENTION[operator]
        batch, heads, queries, width = args[first].shape
        keys = args[first + 1].shape[2]
        names = [each.name for each in internals.schema_of(operator).arguments]
        if dict(zip(names, args, strict=False)).get("is_causal"):
            keys -= min(queries, keys) / 2
        return [("attention", batch * queries, keys, heads, width, phase)]
    if family in _MOVE_NOTHING:
        return []
    if family in _WRITE_ONLY or family in _LOOK_UP:
        inputs = written if family in _LOOK_UP else []
    elif family in _OVERWRITE:
        inputs = inputs[1:]
    return [("element-wise", sum(map(_distinct_bytes, (*inputs, *written))))]


def workspace_of(operator: Any, args: Sequence[Any]) -> list[int]:
    """Returns the bytes that a GPU kernel takes from torch's allocator only while it runs.

    Source: Dao-AILab/flash-attention, csrc/flash_attn/flash_api.cpp, `mha_bwd`, sums the queries'
    gradient in fp32, and makes the keys' and values' for every query head.
    """
    if operator.name() == "bitsandbytes::gemm_4bit":
        return [prod(args[2]) * args[0].element_size()]
    if internals.ATTENTION.get(operator) != (1, "backward") or "for_cpu" in operator.name():
        return []
    queries, keys = args[1:3]
    group = queries.shape[1] // keys.shape[1]
    return [4 * queries.numel(), *[group * keys.nbytes] * (2 if group > 1 else 0)]


def _matmul(m: float, n: float, k: float, copies: int, like: Tensor) -> Work:
    return ("matmul", m, n, k, copies, _PRECISIONS.get(like.dtype, "fp32"))


def _grouped_matmul(left: Tensor, right: Tensor, offsets: Tensor | None = None) -> Work:
    """The tokens are taken to spread evenly over the experts."""
    groups = len(left if offsets is None else offsets)
    (m, k), n = left.shape[-2:], right.shape[-1]
    if left.dim() == right.dim() == 2:
        return _matmul(m, n, k / groups, groups, left)
    m, n = m / (groups if left.dim() == 2 else 1), n / (groups if right.dim() == 2 else 1)
    return _matmul(m, n, k, groups, left)


def _convolution(x: Tensor, weight: Tensor, y: Tensor, transposed: bool, groups: int) -> Work:
    """cuDNN computes it as a matmul of each position's patch by the filters."""
    positions = (x if transposed else y).numel() // len(weight)
    return _matmul(positions, len(weight) // groups, prod(weight.shape[1:]), groups, x)


def _distinct_bytes(tensor: Tensor) -> int:
    """A broadcast dimension is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return prod(sizes) * tensor.element_size()
