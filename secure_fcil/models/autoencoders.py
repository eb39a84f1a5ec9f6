"""A variational autoencoder that plain SGD trains in a few dozen steps.

Both halves have a linear shortcut, and the decoder's starts as the transpose of the encoder's. The layers
built here are smooth and treat each record alone, as dFIL and DP-SGD require.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

# Inputs and codes have a length near 1. This gain sets how fast a hidden layer learns beside a shortcut.
_HIDDEN_GAIN = 8.0
_INITIAL_STD = 0.03
_LOG_VARIANCE_RANGE = 4.0
_CHANNELS = 16


class Autoencoder(nn.Module):
    """Codes of `latent` values for examples of `shape`, which lie about `spread` from `centre`.

    The encoder's trunk is a `backbone`, given with its number of features, or else one layer of `hidden`
    units. The decoder has one such layer too, unless it is `convolutional`.
    """

    centre: Tensor

    def __init__(
        self,
        shape: tuple[int, ...],
        *,
        latent: int,
        hidden: int,
        spread: float,
        backbone: tuple[nn.Module, int] | None = None,
        convolutional: bool = False,
    ) -> None:
        super().__init__()
        self.shape, self.spread, width = shape, spread, math.prod(shape)
        self.register_buffer("centre", torch.zeros(shape))
        self._has_backbone = backbone is not None
        self.trunk, features = backbone or (_hidden_layer(width, hidden), hidden)
        self.mean = nn.Linear(width + features, latent, bias=False)
        self.log_variance = _silent(nn.Linear(features, latent))
        self.shortcut = nn.Linear(latent, width, bias=False)
        self.generator = (
            _convolutional_generator(latent, shape)
            if convolutional
            else nn.Sequential(
                _hidden_layer(latent, hidden), _UnitLength(), _silent(nn.Linear(hidden, width, False))
            )
        )
        with torch.no_grad():
            self.shortcut.weight.normal_(std=max(width, latent) ** -0.5)
            self.mean.weight.zero_()[:, :width] = self.shortcut.weight.T

    def features(self, x: Tensor) -> Tensor:
        """What `mean` is linear in: the centred example, then the trunk's output at length 1."""
        centred = (x - self.centre).flatten(1) / self.spread
        return torch.cat([centred, normalize(self.trunk(x if self._has_backbone else centred), dim=1)], dim=1)

    def posterior(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log-variance of each example's code."""
        features = self.features(x)
        learned = self.log_variance(features[:, self.centre.numel() :])
        bounded = _LOG_VARIANCE_RANGE * (learned / _LOG_VARIANCE_RANGE).tanh()
        return self.mean(features), bounded + 2 * math.log(_INITIAL_STD)

    def forward(self, x: Tensor) -> Tensor:
        """Each example's code: the mean of its posterior."""
        return self.mean(self.features(x))

    def decode(self, codes: Tensor) -> Tensor:
        """The example that each code stands for."""
        centred = self.shortcut(codes) + self.generator(codes)
        return torch.add(self.centre, centred.unflatten(1, self.shape), alpha=self.spread)


class Decoder(nn.Module):
    def __init__(self, autoencoder: Autoencoder) -> None:
        super().__init__()
        self.autoencoder = autoencoder

    def forward(self, codes: Tensor) -> Tensor:
        return self.autoencoder.decode(codes)


class _Gain(nn.Module):
    def __init__(self, gain: float) -> None:
        super().__init__()
        self.gain = gain

    def forward(self, x: Tensor) -> Tensor:
        return self.gain * x


class _UnitLength(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return normalize(x, dim=1)


def _hidden_layer(inputs: int, outputs: int) -> nn.Module:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=1 / _HIDDEN_GAIN)
    return nn.Sequential(layer, _Gain(_HIDDEN_GAIN), nn.GELU())


def _silent(layer: nn.Linear | nn.Conv2d) -> nn.Linear | nn.Conv2d:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _convolutional_generator(latent: int, shape: tuple[int, ...]) -> nn.Module:
    """A map of a quarter of the image's sides, then two stages that enlarge and convolve."""
    channels, height, width = shape
    quarter, half = ((math.ceil(height / factor), math.ceil(width / factor)) for factor in (4, 2))
    return nn.Sequential(
        _hidden_layer(latent, _CHANNELS * math.prod(quarter)),
        nn.Unflatten(1, (_CHANNELS, *quarter)),
        nn.GroupNorm(1, _CHANNELS, affine=False),
        nn.Upsample(half),
        nn.Conv2d(_CHANNELS, _CHANNELS, 3, padding=1),
        nn.GELU(),
        nn.Upsample((height, width)),
        _silent(nn.Conv2d(_CHANNELS, channels, 3, padding=1, bias=False)),
        nn.Flatten(),
        _Gain(0.25 / math.sqrt(math.prod(shape))),
    )
