"""Modules as users write them, each with a function that builds it."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 128


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


class Mlp(nn.Module):
    def __init__(self, width=WIDTH, depth=3):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.loss(x)

    def loss(self, x):
        return x.square().mean()


def mlp(micro_batch):
    return Mlp(), {"x": torch.randn(micro_batch, WIDTH)}


def three_billion(micro_batch):
    return Mlp(8192, 6), {"x": torch.randn(micro_batch, 512, 8192, device="cuda")}


def misspelt(micro_batch):
    return Mlp(width=WIDTH, dept=3), {}


def module_alone(micro_batch):
    return Mlp()


class Branching(Mlp):
    def loss(self, x):
        return x.mean() if x.sum() > 0 else -x.mean()


class Selecting(Mlp):
    def loss(self, x):
        return x[x > 0].mean()


class Listing(Mlp):
    def loss(self, x):
        return x.mean() * max(x[0].tolist())


class Lossless(Mlp):
    def loss(self, x):
        return x


def _tiny(kind):
    return lambda micro_batch: (kind(4), {"x": torch.randn(micro_batch, 4)})


branching, selecting, listing, lossless = map(_tiny, (Branching, Selecting, Listing, Lossless))


class Spare(nn.Module):
    """With batch normalisation, a plain stack, a parameter that it never uses, and a dict."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(4, 4)
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))

    def forward(self, x):
        return {"loss": self.layers(x).square().mean()}


def spare(micro_batch):
    return Spare(), {"x": torch.randn(micro_batch, 8)}
