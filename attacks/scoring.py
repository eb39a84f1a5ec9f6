"""The scorer: the only code that compares guesses with the victims."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from scipy import stats
from torch import Tensor
from torch.nn.functional import avg_pool2d

from secure_fcil.reporting.attack_result import Estimate, Score

_MAX_PSNR = 100.0
_SSIM_WINDOW = 7
_BATCH = 1024
# The errors by column of fewer victims would show their values.
_FEWEST_BY_COLUMN = 20
# A copy's squared error is under this share of the squared distance from its original to any other record.
_COPY = 0.05


@dataclass(frozen=True)
class Scorer:
    """The gallery is the victims and the `decoys`. `columns` names the values of a table's row.

    A guess re-identifies its victim if that is the gallery's nearest record. Any guess is nearest to someone,
    so `unordered` ones, which are paired with victims afterwards, must be twice as near as to the next.
    """

    victims: Tensor
    decoys: Tensor
    pixels: bool
    columns: Sequence[str] = ()
    unordered: bool = False

    def only(self, chosen: Tensor) -> Scorer:
        """With the same gallery."""
        return replace(
            self, victims=self.victims[chosen], decoys=torch.cat([self.victims[~chosen], self.decoys])
        )

    def of_decoys(self, places: Tensor) -> Scorer:
        """The same gallery, with these decoys as the victims of a control."""
        rest = self.decoys[~torch.isin(torch.arange(len(self.decoys)), places.cpu())]
        return replace(self, victims=self.decoys[places], decoys=torch.cat([self.victims, rest]))

    def score(self, name: str, guesses: Tensor) -> Score:
        """`guesses` has one for each victim."""
        victims, guesses = self.victims.double(), guesses.to(self.victims.device, torch.float64)
        errors = (guesses - victims).square().flatten(1)
        mse, gallery = errors.mean(1), torch.cat([victims, self.decoys.double()]).flatten(1)
        pairs = zip(victims.flatten(1).split(_BATCH), guesses.flatten(1).split(_BATCH), strict=True)
        apart, missed = torch.cat([_nearest_others(gallery, *pair) for pair in pairs], dim=1)
        found = mse * (4 if self.unordered else 1) < missed
        copied = found & (mse < _COPY * apart)
        by_column = dict(zip(self.columns, errors.mean(0).tolist(), strict=False))
        return Score(
            name=name,
            victims=len(victims),
            mse=mean_estimate(mse),
            psnr=mean_estimate((-10 * mse.log10()).clamp(max=_MAX_PSNR), signed=True)
            if self.pixels
            else None,
            ssim=mean_estimate(ssim(guesses, victims), signed=True) if self.pixels else None,
            reidentified=rate_estimate(found),
            copied=int(copied.sum()),
            worst_mse=float(mse.min()),
            column_mse=by_column if self.columns and len(victims) >= _FEWEST_BY_COLUMN else None,
        )


def _nearest_others(gallery: Tensor, victims: Tensor, guesses: Tensor) -> Tensor:
    """The least mean squared distance from each victim, and from its guess, to any other record."""
    distances = torch.cdist(torch.stack([victims, guesses]), gallery[None]).square() / gallery.shape[1]
    # An exact duplicate of a victim is that victim.
    return distances.masked_fill(distances[0] <= 1e-12 * gallery.square().mean(), torch.inf).amin(2)


def paired(victims: Tensor, guesses: Tensor) -> Tensor:
    """For guesses in no order: the one nearest to each victim."""
    return guesses[torch.cdist(victims.flatten(1).double(), guesses.flatten(1).double()).argmin(1)]


def mean_estimate(values: Tensor, *, signed: bool = False) -> Estimate:
    """Student's interval. One value has none, and stands for itself."""
    mean, count = float(values.mean()), len(values)
    margin = float(stats.t.ppf(0.975, count - 1) * float(values.std())) / count**0.5 if count > 1 else 0.0
    return Estimate(value=mean, low=mean - margin if signed else max(0.0, mean - margin), high=mean + margin)


def rate_estimate(hits: Tensor) -> Estimate:
    """Clopper and Pearson's interval."""
    interval = stats.binomtest(int(hits.sum()), len(hits)).proportion_ci(0.95)
    return Estimate(value=float(hits.double().mean()), low=interval.low, high=interval.high)


def ssim(first: Tensor, second: Tensor) -> Tensor:
    """Wang et al. (2004), for each pair of images in [0, 1], with a uniform window."""
    window = [min(_SSIM_WINDOW, side) for side in first.shape[2:]]
    moments = (first, second, first * first, second * second, first * second)
    a, b, aa, bb, ab = (avg_pool2d(moment, window, 1) for moment in moments)
    brightness = (2 * a * b + 0.01**2) / (a * a + b * b + 0.01**2)
    structure = (2 * (ab - a * b) + 0.03**2) / (aa - a * a + bb - b * b + 0.03**2)
    return (brightness * structure).flatten(1).mean(1)
