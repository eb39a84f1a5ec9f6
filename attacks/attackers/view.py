"""What an attacker on encodings is given."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attacks.attackers.priors import Prior
from secure_fcil.models.seeding import seeded

Function = Callable[[Tensor], Tensor]

_BATCH_VALUES = 2**19


@dataclass(frozen=True)
class Release:
    """`values` has a row for each victim: `encoder(x)` plus noise where `present`, and zeros elsewhere."""

    encoder: Function
    values: Tensor
    noise_std: float
    present: Tensor

    def subset(self, rows: slice) -> Release:
        return replace(self, values=self.values[rows], present=self.present[rows])


@dataclass(frozen=True)
class View:
    """All releases of some victims, their labels (zeros if unknown), and the model's own decoder, if any."""

    releases: list[Release]
    labels: Tensor
    prior: Prior
    decoder: Function | None = None
    effort: float = 1.0

    @property
    def present(self) -> Tensor:
        """[victims, releases]"""
        return torch.stack([release.present for release in self.releases], dim=1)

    def subset(self, rows: slice) -> View:
        return replace(self, releases=[each.subset(rows) for each in self.releases], labels=self.labels[rows])

    def of_records(self, x: Tensor, labels: Tensor, *, noise: bool) -> View:
        """The view that the same encoders would give of other records, each released as some victim was."""
        releases = []
        for release in self.releases:
            clean, noise_std = in_batches(release.encoder, x), release.noise_std * noise
            present = release.present[torch.arange(len(x)) % len(self.labels)]
            values = clean.add(torch.randn_like(clean), alpha=noise_std)
            values[~present] = 0
            releases.append(Release(release.encoder, values, noise_std, present))
        return replace(self, releases=releases, labels=labels)


@contextmanager
def same_draws(x: Tensor) -> Iterator[None]:
    """A loss that draws random numbers must draw the same ones each time, or its values do not compare."""
    with seeded(0, x.device):
        yield


def batch_size(x: Tensor) -> int:
    return max(1, _BATCH_VALUES // x.shape[1:].numel())


@torch.no_grad()
def in_batches(function: Function, x: Tensor) -> Tensor:
    return torch.cat([function(part) for part in x.split(batch_size(x))])
