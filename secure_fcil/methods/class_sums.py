"""Each class's feature sum and record count, added over clients and tasks.

Under DP a client adds the same noise to a class of which it has no records as to one of which it has many.
So it weights each noised row by the inverse of its variance, judged from the noised count. That is
post-processing, and under label skew it removes most of the noise. Without DP every weight is 1.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from secure_fcil.methods.features import grown, one_hot
from secure_fcil.methods.interface import Context, State, Totals
from secure_fcil.privacy.fixed_point import Sum
from secure_fcil.privacy.releases import PrivateData, Statistic

NAME = "class sums"

# A record adds its unit feature and this constant, which counts it at little cost in sensitivity.
_COUNTER = 0.25


@dataclass(frozen=True)
class ClassSums:
    """Weighted totals, a row for each class. `noise_variance` is that of each value in its row."""

    features: Tensor
    counts: Tensor
    noise_variance: Tensor

    @classmethod
    def of(cls, state: State) -> ClassSums:
        table = state[NAME]
        return cls(table[:, :-2], table[:, -2], table[:, -1])

    def means(self) -> Tensor:
        """Zero for a class without records. Noise cannot take a mean past length 1."""
        divisors = self.counts.maximum(self.features.norm(dim=1))
        return (self.features / divisors.clamp(min=1e-12)[:, None]).float()


def class_sum_release(share: float) -> Statistic:
    return Statistic(name=NAME, share=share, clip_norm=(1 + _COUNTER**2) ** 0.5, once=True)


def class_sum_upload(context: Context, task: int, width: int) -> dict[str, Sum]:
    # Weighted rows can be very small, so they get more digits.
    places = 44 if context.private else 18
    return {NAME: context.record_sum(len(context.curriculum.tasks[task]), width + 2, places=places)}


def sum_by_class(
    data: PrivateData, release: Statistic, encode: Callable[[Tensor], Tensor], classes: tuple[int, ...]
) -> State:
    """The upload. `encode` gives features of length at most 1."""

    def factors(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return one_hot(y, classes), torch.nn.functional.pad(encode(x), (0, 1), value=_COUNTER)

    noised, noise_std = data.sum(release, factors), data.noise_std(release)
    features, counts = noised[:, :-1], noised[:, -1:] / _COUNTER
    weights = torch.ones_like(counts)
    if noise_std:
        # Counts that differ by no more than their noise are taken to be equal (James and Stein).
        count_std, mean = noise_std / _COUNTER, counts.mean()
        trust = (1 - count_std**2 / counts.var(correction=0)).clamp(min=0)
        counts = (mean + trust * (counts - mean)).clamp(min=0)
        likely = counts.clamp(min=count_std / 2)
        weights = likely / (likely + features.shape[1] * noise_std**2)
    return {NAME: torch.cat([weights * features, weights * counts, (weights * noise_std) ** 2], dim=1)}


def add_class_sums(context: Context, task: int, state: State, totals: Totals) -> State:
    """The running totals, with rows in order of the classes' arrival."""
    table = grown(state.get(NAME, totals[NAME][:0]), len(context.arrived(task)))
    table[context.rows(task)] += totals[NAME]
    return {NAME: table}
