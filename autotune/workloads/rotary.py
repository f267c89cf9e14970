"""Rotary position embeddings (Su et al., 2021), pairing each half of a head with the other."""

import torch
from torch import Tensor

BASE = 10_000.0


def rotary_tables(positions: Tensor, head_dim: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The cosines and sines for `rotate`, each (positions, head_dim)."""
    exponents = torch.arange(0, head_dim, 2, device=positions.device) / head_dim
    angles = torch.outer(positions.float(), BASE**-exponents)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1).to(dtype), torch.cat([-sin, sin], -1).to(dtype)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`heads` is (..., positions, head_dim)."""
    return heads * cos + heads.roll(heads.shape[-1] // 2, -1) * sin
