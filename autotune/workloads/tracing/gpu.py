"""Makes the CPU behave as a GPU does: memory apart from the host's, and a GPU's choice of kernels.

The changes last as long as the process, which makes one trace.
"""

import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autotune.specs.settings.training import Software
from autotune.workloads.tracing import internals
from autotune.workloads.tracing.hollow import HOST_DEVICE
from autotune.workloads.tracing.recorder import Recorder, allocation_of

DEVICE = torch.device("cpu", 0)  # stands for the GPU, and plain `cpu` is the host

_CPU = torch.device("cpu")
_FACTORIES = (
    "empty",
    "zeros",
    "ones",
    "full",
    "rand",
    "randn",
    "randint",
    "empty_like",
    "zeros_like",
)
# CUDA's autocast runs these in fp32, and the CPU's does not. Source: torch's "CUDA op-specific
# behavior", in the documentation of torch.amp.
_AUTOCAST_TO_FP32 = ("layer_norm", "group_norm", "softmax", "log_softmax", "softplus")
_WIDEST_FLASH_HEAD = 256

_FLASH = "fused_without_mask"  # transformers takes any name with "flash" in it for the package


def separate_host_memory() -> None:
    """A tensor is the GPU's, unless Python code asks for `cpu` or computes it from the host's."""
    real_device, real_to = Tensor.device.__get__, Tensor.to

    def device_of(tensor: Tensor) -> torch.device:
        if (device := real_device(tensor)) != _CPU:
            return device
        allocation = allocation_of(tensor)
        return _CPU if allocation and allocation.on_host else DEVICE

    def to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args and isinstance(args[0], Tensor):
            args = (args[0].device, args[0].dtype, *args[1:])
        elif args and isinstance(args[0], torch.dtype):
            args = (None, *args)
        kwargs |= dict(zip(("device", "dtype", "non_blocking", "copy"), args, strict=False))
        here = tensor.device
        target = _named(kwargs.pop("device", None) or here)
        if (
            target == here
            and kwargs.get("dtype") in (None, tensor.dtype)
            and not kwargs.get("copy")
        ):
            return real_to(tensor, **kwargs)
        return real_to(tensor, device=HOST_DEVICE if target == _CPU else target, **kwargs)

    def placing(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @wraps(factory)
        def placed(*args: Any, **kwargs: Any) -> Tensor:
            device = kwargs.get("device")
            if device is None:
                like = args and isinstance(args[0], Tensor) and "like" in factory.__name__
                device = args[0].device if like else torch.get_default_device()
            if _named(device) == _CPU:
                kwargs["device"] = HOST_DEVICE
            elif _named(device) == DEVICE:
                kwargs["device"] = DEVICE
            return factory(*args, **kwargs)

        return placed

    Tensor.device, Tensor.to = property(device_of), to
    Tensor.cpu = lambda tensor, *args, **kwargs: to(tensor, _CPU)
    Tensor.cuda = lambda tensor, *args, **kwargs: to(tensor, DEVICE)
    Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor
    with torch.device("meta"):  # on its first use, this notes which functions are the factories
        torch.empty(0)
    for name in _FACTORIES:
        setattr(torch, name, placing(getattr(torch, name)))
    internals.set_fsdp_device(DEVICE)


class _DeviceType(str):
    """The GPU's type, which compares equal to the host's."""


def _named(device: Any) -> torch.device:
    device = DEVICE if isinstance(device, _DeviceType) else torch.device(device)
    return DEVICE if device.type == "cuda" else device


def imitate_deepspeed_accelerator(recorder: Recorder, capacity_bytes: int) -> None:
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.zero import partition_parameters

    for name in ("empty", "zeros", "ones", "full"):  # which zero.Init puts back when it ends
        setattr(partition_parameters, f"_orig_torch_{name}", getattr(torch, name))
    accelerator = get_accelerator()
    accelerator.current_device_name = lambda: str(DEVICE)
    accelerator.device_name = lambda index=None: (
        _DeviceType("cpu") if index is None else str(DEVICE)
    )
    accelerator.on_accelerator = lambda tensor: tensor.device == DEVICE
    accelerator.available_memory = lambda index=None: capacity_bytes - recorder.device_bytes()
    accelerator.empty_cache = recorder.empty_cache
    accelerator.is_fp16_supported = lambda: True
    accelerator.supported_dtypes = lambda: [torch.float32, torch.bfloat16, torch.float16]
    accelerator.pin_memory = lambda tensor, *args, **kwargs: tensor


def use_gpu_kernels(recorder: Recorder, has_flash: bool) -> None:
    """Where a GPU has a fused kernel that saves less for the backward pass than the CPU's."""
    unfused_attention = F.scaled_dot_product_attention

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Chooses as aten/src/ATen/native/transformers/cuda/sdp_utils.cpp does."""
        if hasattr(attn_mask, "variant"):  # torch.nn.attention.bias, which is no real mask
            attn_mask, is_causal = None, True
        q, k, v = (_autocast(each) for each in (query, key, value))
        flash = has_flash and attn_mask is None and q.element_size() == 2
        if q.dim() == 4 and flash and q.shape[-1] == v.shape[-1] <= _WIDEST_FLASH_HEAD:
            recorder.stand_ins.add("flash attention")
            return internals.flash_attention(q, k, v, dropout_p, is_causal)[0]
        if q.dim() == 4 and q.shape[1] == k.shape[1]:
            recorder.stand_ins.add("memory-efficient attention")
            if attn_mask is not None:
                bias = attn_mask.to(q.dtype)  # a mask of booleans becomes one of 0 and -inf
                attn_mask = bias.expand(*q.shape[:3], k.shape[2])
            return internals.efficient_attention(q, k, v, attn_mask, True, dropout_p, is_causal)[0]
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return unfused_attention(
                q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )

    def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        return torch.native_dropout(input, p, True)[0] if training and p else input

    def rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
        recorder.stand_ins.add("fused RMSNorm")
        return _FusedRmsNorm.apply(input, weight)

    F.scaled_dot_product_attention, F.dropout, F.rms_norm = attention, dropout, rms_norm
    for name in _AUTOCAST_TO_FP32:
        setattr(F, name, _in_fp32_under_autocast(getattr(F, name)))
    torch.backends.mkldnn.enabled = False


def _autocast(tensor: Tensor) -> Tensor:
    return (
        tensor.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else tensor
    )


def _in_fp32_under_autocast(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(function)
    def cast(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not torch.is_autocast_enabled("cpu") or kwargs.get("dtype"):
            return function(input, *args, **kwargs)
        args = tuple(each.float() if isinstance(each, Tensor) else each for each in args)
        return function(input.float(), *args, **kwargs)

    return cast


class _FusedRmsNorm(torch.autograd.Function):
    """Keeps its input and one fp32 value a row, and passes over memory once each way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight, _ = ctx.saved_tensors
        return grad * x, torch.zeros_like(weight) if ctx.needs_input_grad[1] else None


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
