"""Synthetic tokens: the same global batch whatever the layout, and at every step."""

import torch
from torch import Tensor

from autotune.workloads import single_rank
from autotune.workloads.training.grid import Grid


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
