"""A small residual CNN for images, which autotune has no description of."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, DEPTH, CLASSES, PIXELS = 64, 6, 10, 32


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(8, WIDTH)
        self.spatial = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.mix = nn.Conv2d(WIDTH, WIDTH, 1)

    def forward(self, x):
        return x + self.mix(F.gelu(self.spatial(self.norm(x))))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, WIDTH, 4, stride=4)
        self.blocks = nn.Sequential(*(Residual() for _ in range(DEPTH)))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, images, labels):
        features = self.blocks(self.stem(images)).mean((2, 3))
        return F.cross_entropy(self.head(features), labels)


def build(micro_batch):
    """Returns the module, and the keyword arguments of one call of it."""
    images = torch.randn(micro_batch, 3, PIXELS, PIXELS)
    return Classifier(), {"images": images, "labels": torch.randint(CLASSES, (micro_batch,))}
