"""What an attacker learns from its auxiliary records."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from attacks.attackers.scale import ScaleEstimator
from secure_fcil.errors import DataError

_FEWEST = 16
_MAX_RANK = 1024
_MAX_SAMPLE_VALUES = 2**24


@dataclass(frozen=True)
class Spread:
    """A Gaussian with deviations `stds` along the rows of `directions`, and `rest` along all others."""

    directions: Tensor
    stds: Tensor
    rest: float

    @classmethod
    def of(cls, deviations: Tensor) -> Spread:
        rows = deviations.flatten(1)[: max(64, _MAX_SAMPLE_VALUES // deviations[0].numel())]
        count, width = rows.shape
        # Smaller eigenvalues than these are mostly the chance of the sample.
        rank = max(1, min(count // 4, width, _MAX_RANK))
        variances, vectors = torch.linalg.eigh((rows.T @ rows if width <= count else rows @ rows.T) / count)
        variances, vectors = variances.flip(0).clamp(min=0), vectors.flip(1)[:, :rank].T
        directions = vectors if width <= count else torch.nn.functional.normalize(vectors @ rows, dim=1)
        floor = 1e-4 * float(variances.sum()) / width + 1e-20
        rest = max(floor, float(variances[rank:].sum()) / max(1, width - rank))
        return cls(directions, variances[:rank].clamp(min=rest).sqrt(), rest**0.5)

    def whiten(self, deviations: Tensor) -> Tensor:
        """A draw from this Gaussian to standard normal values."""
        rows = deviations.flatten(1)
        return (
            rows / self.rest + (rows @ self.directions.T * (1 / self.stds - 1 / self.rest)) @ self.directions
        )


@dataclass(frozen=True)
class Prior:
    """Records in random order, none of them a victim. With `pixels`, every value is in [0, 1]."""

    x: Tensor
    labels: Tensor
    pixels: bool

    @classmethod
    def without(cls, x: Tensor, labels: Tensor, pixels: bool, victims: Tensor) -> Prior:
        """Exact copies of a victim are left out."""
        known = {row.tobytes() for row in victims.cpu().numpy()}
        kept = torch.tensor([row.tobytes() not in known for row in x.cpu().numpy()], dtype=torch.bool)
        if kept.sum() < _FEWEST:
            raise DataError(
                f"An attacker needs at least {_FEWEST} auxiliary records that are not victims, and there are "
                f"{int(kept.sum())}. Give more test data, or attack fewer victims."
            )
        return cls(x, labels, pixels) if kept.all() else cls(x[kept], labels[kept], pixels)

    @cached_property
    def mean(self) -> Tensor:
        return self.x.mean(0)

    @cached_property
    def _class_means(self) -> dict[int, Tensor]:
        return {label: self.x[self.labels == label].mean(0) for label in self.labels.unique().tolist()}

    def centres(self, labels: Tensor) -> Tensor:
        """The best guess from a label alone."""
        return torch.stack([self._class_means.get(label, self.mean) for label in labels.tolist()])

    def draws(self, labels: Tensor) -> Tensor:
        """A random record of each label's class, or of any class if there is none."""
        places = []
        for label in labels.tolist():
            own = (self.labels == label).nonzero()[:, 0]
            places.append(own[torch.randint(len(own), ())] if len(own) else own.new_zeros(()))
        return self.x[torch.stack(places)]

    @cached_property
    def spread(self) -> Spread:
        """Around the class means."""
        count = max(64, _MAX_SAMPLE_VALUES // self.mean.numel())
        return Spread.of(self.x[:count] - self.centres(self.labels[:count]))

    @torch.no_grad()
    def hides_scale(self, function: Callable[[Tensor], Tensor]) -> bool:
        output = function(sample := self.x[:8])
        return bool((function(0.8 * sample) - output).norm() < 0.01 * (output - output.mean(0)).norm())

    @cached_property
    def rescaled(self) -> ScaleEstimator:
        return ScaleEstimator(self.x)

    def clamped(self, guess: Tensor) -> Tensor:
        return guess.clamp(0, 1) if self.pixels else guess
