"""Networks from a vector to an input, and fractal images to pre-train on."""

import math

import torch
from torch import Tensor, nn

_CHANNELS, _HIDDEN = 16, 256


def generator(latent: int, shape: tuple[int, ...]) -> nn.Module:
    """Images come out in [0, 1], and vectors at any scale."""
    if len(shape) != 3:
        return nn.Sequential(nn.Linear(latent, _HIDDEN), nn.GELU(), nn.Linear(_HIDDEN, math.prod(shape)))
    grid = (_CHANNELS, *(math.ceil(side / 2) for side in shape[1:]))
    return nn.Sequential(
        nn.Linear(latent, math.prod(grid)),
        nn.Unflatten(1, grid),
        nn.GroupNorm(4, _CHANNELS),
        nn.GELU(),
        nn.Conv2d(_CHANNELS, 4 * shape[0], 3, padding=1),
        nn.PixelShuffle(2),
        nn.ZeroPad2d((0, -(shape[2] % 2), 0, -(shape[1] % 2))),
        nn.Sigmoid(),
    )


def fractals(classes: int, each: int, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Images of random iterated function systems, one system for each class, and their labels."""
    channels, height, width = shape
    labels, points = torch.arange(classes).repeat_interleave(each), height * width // 2 + 1
    maps = torch.empty(classes, 3, 2, 3).uniform_(-1, 1)[labels]
    maps += 0.05 * torch.randn_like(maps)
    maps[..., :2] *= 0.8 / torch.linalg.matrix_norm(maps[..., :2], 2).clamp(min=0.8)[..., None, None]
    places, images = torch.zeros(len(labels), points, 2, 1), torch.arange(len(labels))[:, None]
    for _ in range(12):
        drawn = maps[images, torch.randint(3, (len(labels), points))]
        places = (drawn[..., :2] * places.mT).sum(-1, keepdim=True) + drawn[..., 2:]
    low, high = places.amin(1, keepdim=True), places.amax(1, keepdim=True)
    cells = (
        (((places - low) / (high - low + 1e-6))[..., 0] * torch.tensor([height - 1, width - 1]))
        .round()
        .long()
    )
    canvas = torch.zeros(len(labels), height * width).scatter_(1, cells[..., 0] * width + cells[..., 1], 1.0)
    colours = torch.empty(len(labels), channels, 1, 1).uniform_(0.3, 1)
    return canvas.view(-1, 1, height, width) * colours, labels
