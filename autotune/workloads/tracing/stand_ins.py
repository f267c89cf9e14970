"""Stand-ins for the GPU-only packages that transformers calls: the right shapes, and no values."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autotune.settings.training import Software
from autotune.workloads.tracing.recorder import Recorder

_FLASH = "fused_without_mask"  # transformers takes any name with "flash" in it for the package


def for_transformers(recorder: Recorder, software: Software) -> None:
    from transformers import AttentionInterface

    from autotune.workloads.training import hugging_face

    if software.attention_kernel not in (None, "sdpa"):
        AttentionInterface.register(_FLASH, _flash_attn)
        hugging_face.attention_implementation = lambda *_: _FLASH  # type: ignore[assignment]


def _flash_attn(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
    """The package takes a window as two numbers, so transformers builds no mask for it."""
    if not torch.is_autocast_enabled("cpu"):
        q, k = q.to(v.dtype), k.to(v.dtype)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return mixed.transpose(1, 2).contiguous(), None
