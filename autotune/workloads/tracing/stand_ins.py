"""Stand-ins for the GPU-only packages that transformers calls.

Each has the shapes, the saved tensors and the operations of its kernel, and none of its values.
Sources: Dao-AILab/flash-attention, and linkedin/Liger-Kernel, src/liger_kernel/ops.
"""

import sys
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autotune.specs.settings.training import Software
from autotune.workloads.tracing.recorder import Recorder

_FLASH = "fused_without_mask"  # transformers takes any name with "flash" in it for the package


def for_transformers(recorder: Recorder, software: Software) -> None:
    from transformers import AttentionInterface

    from autotune.workloads.training import hugging_face

    if software.attention_kernel not in (None, "sdpa"):
        AttentionInterface.register(_FLASH, _flash_attn)
        hugging_face.attention_implementation = lambda *_, **__: _FLASH
    if software.fused_loss != "none":
        recorder.stand_ins.add("the fused loss")
        plain = hugging_face.plain_model
        hugging_face.plain_model = lambda *args: _with_liger(plain(*args), software.fused_loss)


def _flash_attn(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
    """The package takes a window as two numbers, so transformers builds no mask for it."""
    if not torch.is_autocast_enabled("cpu"):
        q, k = q.to(v.dtype), k.to(v.dtype)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return mixed.transpose(1, 2).contiguous(), None


def _with_liger(model: Any, fused_loss: str | None) -> nn.Module:
    """Every library that fuses the loss fuses the norms and rotations too.

    Only some fuse the MLP's gate, so it stays as it is, which errs towards more memory.
    """
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm") and hasattr(module, "weight"):
            module.forward = partial(_norm, module)
    code = sys.modules[type(model).__module__]
    if hasattr(code, "apply_rotary_pos_emb"):
        vars(code)["apply_rotary_pos_emb"] = lambda q, k, *_, **__: tuple(
            map(_InPlace.apply, (q, k))
        )
    if fused_loss == "linear_cross_entropy":
        head = model.get_output_embeddings()
        head.forward = lambda hidden: _LinearCrossEntropy.apply(hidden, head.weight)
    model.loss_function = lambda logits, *_, **__: _CrossEntropy.apply(logits)
    return model


def _norm(module: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], module.weight)


class _InPlace(torch.autograd.Function):
    """Passes over its tensor once each way, and allocates nothing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.data.neg_()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.data.neg_()


class _CrossEntropy(torch.autograd.Function):
    """Writes the gradient over the logits, in the forward pass."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        ctx.save_for_backward(logits.data.neg_())
        return logits.amax(-1).float().mean()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.saved_tensors[0].data


class _LinearCrossEntropy(torch.autograd.Function):
    """Makes both gradients in the forward pass, from one chunk of the logits at a time."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        rows, (vocab, width) = hidden.flatten(0, -2), weight.shape
        chunk = 1 << (-(-len(rows) // -(-vocab // width)) - 1).bit_length()
        grad_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(grad_hidden := torch.zeros_like(hidden), grad_weight)
        for part, grad_part in zip(
            rows.split(chunk), grad_hidden.view_as(rows).split(chunk), strict=True
        ):
            grad_logits = (part @ weight.T).neg_()
            grad_part.copy_(grad_logits @ weight)
            if grad_weight is not None:
                grad_weight += grad_logits.T @ part
        return hidden.new_zeros(*hidden.shape[:-1], 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(ctx.saved_tensors)
