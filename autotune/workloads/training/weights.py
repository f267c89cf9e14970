"""Random weights and synthetic tokens, which are the same whatever the layout."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor, nn

from autotune.workloads import single_rank
from autotune.workloads.training.grid import Axis, Grid, Split

STANDARD_DEVIATION = 0.02


def random_values(name: str, size: Sequence[int], device: torch.device, seed: int) -> Tensor:
    values = torch.empty(size, dtype=torch.float32, device=device)
    if device.type == "meta":
        return values
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return values.normal_(0, STANDARD_DEVIATION, generator=generator)


@dataclass(frozen=True)
class Placement:
    shards: int  # the different parts of it among the tensor ranks
    copies: tuple[Axis, ...]  # along which it meets other work, so that its gradients add up


class Sharded(nn.Module):
    """A module that holds only this rank's part of each parameter.

    One whole tensor exists for a moment while it is cut, and never more than one.
    """

    def __init__(self, grid: Grid, name: str) -> None:
        super().__init__()
        self.grid, self.name = grid, name
        self.placements: dict[str, Placement] = {}

    def random(self, key: str, *size: int) -> Tensor:
        return random_values(f"{self.name}.{key}", size, self.grid.device, self.grid.seed)

    def keep(
        self, key: str, whole: Tensor, splits: Sequence[Split], copies: Sequence[Axis] = ()
    ) -> None:
        """Keeps a matrix or a vector. Leading dimensions beyond those are flattened."""
        for split in splits:
            whole = split.part(whole)
        # DeepSpeed keeps the fp32 copy itself. On native torch the parameters are that copy.
        narrow = (
            self.grid.layout.framework == "deepspeed" or self.grid.job.optimizer == "adamw-bf16"
        )
        dtype = self.grid.dtype if narrow else torch.float32
        part = whole.to(dtype, copy=True, memory_format=torch.contiguous_format)
        parameter = nn.Parameter(part.flatten(0, -2) if key == "weight" else part.flatten())
        shards = prod(split.axis.size for split in splits if split.axis is not self.grid.ep)
        parameter.model_parallel = shards > 1  # for DeepSpeed's gradient norm
        self.register_parameter(key, parameter)
        self.placements[key] = Placement(shards, tuple(copies))

    def use(self, key: str) -> Tensor:
        parameter = getattr(self, key)
        for axis in self.placements[key].copies:
            parameter = Split(axis).gather(parameter)
        return parameter


def replica_batch(grid: Grid) -> tuple[Tensor, Tensor]:
    """This replica's inputs and targets for one step, each (sequences, this rank's context)."""
    job, layout = grid.job, grid.layout
    sequences = layout.micro_batch * layout.accumulation
    first = grid.seed * job.global_batch + grid.dp_index * sequences
    # A single rank would embed the tokens of the other tensor ranks as zeros.
    vocab = job.shape.vocab // (layout.tp if single_rank.is_active() else 1)
    rows = [
        torch.randint(vocab, (job.seq_len + 1,), generator=torch.Generator().manual_seed(i))
        for i in range(first, first + sequences)
    ]
    tokens = torch.stack(rows).to(grid.device)
    return tokens[:, grid.positions], tokens[:, grid.positions + 1]


def micro_batches(grid: Grid) -> list[tuple[Tensor, Tensor]]:
    inputs, targets = (tokens.split(grid.layout.micro_batch) for tokens in replica_batch(grid))
    return list(zip(inputs, targets, strict=True))
