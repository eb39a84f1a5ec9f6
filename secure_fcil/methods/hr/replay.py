"""Examples that stand in for records: decoded from stored codes, or from draws around a centroid."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from secure_fcil.methods.settings.hr import HrSettings
from secure_fcil.models.autoencoders import Autoencoder

_DRAWS_PER_CLASS = 32
_BATCH = 256


@dataclass(frozen=True)
class Examples:
    """`rows` are their classes, in order of arrival."""

    values: Tensor
    rows: Tensor

    def __add__(self, other: Examples) -> Examples:
        return Examples(torch.cat([self.values, other.values]), torch.cat([self.rows, other.rows]))


@dataclass(frozen=True)
class Past:
    """What replay starts from: the model that the last task ended with, and each class's mean example."""

    teacher: Autoencoder
    means: Tensor
    settings: HrSettings

    def from_memory(self, codes: Tensor, rows: Tensor) -> Examples:
        if not len(rows):
            return Examples(self.means[:0], rows)
        return Examples(codes, rows) if self.settings.exemplars == "raw" else self._decoded(codes, rows)

    def from_centroids(self, centroids: Tensor, rows: Tensor) -> Examples:
        rows = rows.repeat_interleave(_DRAWS_PER_CLASS)
        std = self.settings.centroid_spread / centroids.shape[1] ** 0.5
        return self._decoded(centroids[rows] + std * torch.randn_like(centroids[rows]), rows)

    def _decoded(self, codes: Tensor, rows: Tensor) -> Examples:
        values = _in_batches(self.teacher.decode, codes)
        if not self.settings.recentre:
            return Examples(values, rows)
        members = (rows == torch.arange(len(self.means), device=rows.device)[:, None]).float()
        own = members @ values.flatten(1) / members.sum(dim=1, keepdim=True).clamp(min=1)
        return Examples(values + (self.means - own.view_as(self.means))[rows], rows)

    def batches(self, examples: Examples) -> Callable[[], Examples]:
        """Each call draws a batch of `examples` in which every class is equally likely."""
        chances = 1 / examples.rows.bincount()[examples.rows]
        # A decoder leaves out what it cannot model. Without noise in its place, smooth would mean old.
        std = self.settings.replay_noise * self.teacher.spread / self.teacher.centre.numel() ** 0.5

        def draw() -> Examples:
            chosen = torch.multinomial(chances, self.settings.replay_batch_size, replacement=True)
            values = examples.values[chosen]
            return Examples(values.add_(torch.randn_like(values), alpha=std), examples.rows[chosen])

        return draw


def recoded(model: Autoencoder, examples: Tensor) -> Tensor:
    """Codes for decoded examples. What a pass through `model` would lose is added first, or each task's
    pass would shrink a class further towards its mean."""
    return _in_batches(lambda x: model(2 * x - model.decode(model(x))), examples)


@torch.no_grad()
def _in_batches(function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    return torch.cat([function(part) for part in values.split(_BATCH)])
