"""The networks that train from scratch.

They are smooth (GELU, average pooling), as dFIL requires. They treat each record alone (GroupNorm) and
change no tensor in place, as per-example gradients require.
"""

import math

from torch import Tensor, nn

CNN_GRID = 4
SMALL_IMAGE = 64


def mlp(shape: tuple[int, ...], width: int = 256) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(math.prod(shape), width), nn.GELU(), nn.Linear(width, width), nn.GELU()
    )


def cnn(shape: tuple[int, ...], width: int = 32) -> nn.Module:
    """Three convolutions whose pooling ends on a 4x4 grid, so that the features know where things are."""
    channels, *sides = shape
    layers: list[nn.Module] = []
    for stages_left, out_channels in ((3, width), (2, 2 * width)):
        rows, columns = (_pooling_factor(side, stages_left) for side in sides)
        layers += [*_convolution(channels, out_channels), nn.GELU()]
        layers.append(nn.AvgPool2d((rows, columns), ceil_mode=True))
        channels, sides = out_channels, [math.ceil(sides[0] / rows), math.ceil(sides[1] / columns)]
    rows, columns = (min(side, CNN_GRID) for side in sides)
    return nn.Sequential(
        *layers,
        *_convolution(channels, 4 * width),
        nn.GELU(),
        nn.AdaptiveAvgPool2d((rows, columns)),
        nn.Flatten(),
        nn.Linear(4 * width * rows * columns, 4 * width),
        nn.GELU(),
    )


def resnet18(shape: tuple[int, ...], width: int = 64) -> nn.Module:
    """He et al., "Deep Residual Learning for Image Recognition" (2016), without its classifier."""
    channels, *sides = shape
    if min(sides) <= SMALL_IMAGE:
        # The ImageNet stem would shrink a 32-pixel image to 8 pixels before the first block.
        layers = [*_convolution(channels, width), nn.GELU()]
    else:
        layers = [*_convolution(channels, width, size=7, stride=2), nn.GELU(), nn.AvgPool2d(3, 2, padding=1)]
    channels = width
    for stage in range(4):
        out_channels = width * 2**stage
        layers.append(ResidualBlock(channels, out_channels, stride=2 if stage else 1))
        layers.append(ResidualBlock(out_channels, out_channels, stride=1))
        channels = out_channels
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class ResidualBlock(nn.Module):
    def __init__(self, channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            *_convolution(channels, out_channels, stride=stride),
            nn.GELU(),
            *_convolution(out_channels, out_channels),
        )
        self.shortcut: nn.Module = nn.Identity()
        if stride != 1 or channels != out_channels:
            self.shortcut = nn.Sequential(*_convolution(channels, out_channels, size=1, stride=stride))
        self.activation = nn.GELU()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.residual(x) + self.shortcut(x))


def _convolution(channels: int, out_channels: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
    # At least two channels to a group: on a 1x1 map, a group of one would normalise to zero.
    groups = next((count for count in (8, 4, 2) if out_channels % (2 * count) == 0), 1)
    return [
        nn.Conv2d(channels, out_channels, size, stride, padding=size // 2, bias=False),
        nn.GroupNorm(groups, out_channels),
    ]


def _pooling_factor(side: int, stages_left: int) -> int:
    """An even share of the shrinking that is left between `side` and the final grid."""
    return 1 if side <= CNN_GRID else max(2, round((side / CNN_GRID) ** (1 / stages_left)))
