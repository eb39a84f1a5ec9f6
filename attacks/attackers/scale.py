"""Normalisation hides an input's scale from a network's output. This estimates it from the input's shape."""

import torch
from sklearn.ensemble import HistGradientBoostingRegressor
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

_RECORDS = 6000
_QUANTILES = (0.01, 0.1, 0.5, 0.75, 0.9, 0.97, 0.99, 0.997, 1.0)
_HIGH = _QUANTILES.index(0.99)
# The error in a good reconstruction, at most, as a share of the values' deviation.
_ERROR = 0.08


class ScaleEstimator:
    """It goes by least absolute error: many images reach white, and their scale can be had exactly."""

    def __init__(self, records: Tensor) -> None:
        x = records[:_RECORDS].cpu()
        level = _ERROR * x.std() * torch.rand(len(x), *[1] * (x.ndim - 1))
        shapes, high = _shapes(x + level * torch.randn_like(x))
        with threadpool_limits(1):
            self._model = HistGradientBoostingRegressor(loss="absolute_error", random_state=0).fit(
                shapes.numpy(), (x.flatten(1).norm(dim=1) * high + 1e-12).log().numpy()
            )

    def __call__(self, guesses: Tensor) -> Tensor:
        shapes, high = _shapes(guesses.cpu())
        with threadpool_limits(1):
            lengths = torch.from_numpy(self._model.predict(shapes.numpy())).exp() / high
        return (normalize(guesses.flatten(1), dim=1) * lengths.to(guesses)[:, None]).view_as(guesses)


def _shapes(x: Tensor) -> tuple[Tensor, Tensor]:
    """Features that a change of scale leaves alone, and a high quantile of each input at length 1."""
    unit = normalize(x.flatten(1), dim=1).view_as(x)
    versions = [unit, avg_pool2d(unit, 2, ceil_mode=True)] if x.ndim == 4 else [unit]
    quantiles = []
    for version in versions:
        sizes = version.flatten(1).abs().sort(dim=1).values
        quantiles.append(sizes[:, [round(share * (sizes.shape[1] - 1)) for share in _QUANTILES]])
    high = quantiles[0][:, _HIGH].clamp(min=1e-6)
    return torch.cat([*(each / high[:, None] for each in quantiles), high[:, None]], dim=1), high
