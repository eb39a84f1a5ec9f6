"""The loss of each record and of each replayed example, and the prediction by the nearest centroid."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from secure_fcil.methods.hr.replay import Examples
from secure_fcil.methods.settings.hr import HrSettings
from secure_fcil.models.autoencoders import Autoencoder

# How far a code that lies on its centroid leads a neighbour's logit.
_MARGIN = 8.0
# Replay's part of the reconstruction loss. With more, the decoder would mostly learn from its own output.
_REPLAY_RECONSTRUCTION = 0.25


class Nearness(nn.Module):
    """Codes to a logit for each centroid. The nearest centroid has the largest."""

    centroids: Tensor

    def __init__(self, centroids: Tensor, spacing: float) -> None:
        super().__init__()
        self.register_buffer("centroids", centroids)
        self._scale = _MARGIN / spacing**2

    def forward(self, codes: Tensor) -> Tensor:
        return self._scale * (2 * codes @ self.centroids.T - self.centroids.square().sum(dim=1))


@dataclass(frozen=True, kw_only=True)
class Objective:
    """One client's loss in a round: the mean of `of_records`, plus `of_replay`.

    The `teacher` has learned the first `known` classes. `replay_share` is the share of the classes that are
    replayed, and `log_frequencies` says how much more or less often than the others each class is met.
    """

    model: Autoencoder
    nearness: Nearness
    teacher: Autoencoder
    known: int
    replay_share: float
    log_frequencies: Tensor
    settings: HrSettings

    def of_records(self, x: Tensor, rows: Tensor) -> Tensor:
        reconstruction = 1 - _REPLAY_RECONSTRUCTION if self.replay_share else 1
        return self._losses(x, rows, 1 - self.replay_share, reconstruction)[0]

    def of_replay(self, batch: Examples) -> Tensor:
        x, rows, weight = batch.values, batch.rows, self.replay_share * self.settings.distillation_weight
        losses, mean, rebuilt = self._losses(x, rows, self.replay_share, _REPLAY_RECONSTRUCTION)
        if not (self.known and weight):
            return losses.mean()
        with torch.no_grad():
            old_mean = self.teacher(x)
            old_rebuilt = self.teacher.decode(old_mean)
        drift = _error(mean, old_mean, 1.0) + _error(rebuilt, old_rebuilt, self.model.spread)
        return (losses + weight * drift * (rows < self.known)).mean()

    def _losses(
        self, x: Tensor, rows: Tensor, share: float, reconstruction_share: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each example's loss, its code's mean and its reconstruction."""
        settings = self.settings
        mean, log_variance = self.model.posterior(x)
        std = (log_variance / 2).exp()
        codes = mean + std * torch.randn_like(mean)
        rebuilt = self.model.decode(codes)
        logits = self.nearness(mean) + self.log_frequencies
        latent = (
            settings.kl_weight / 2 * (mean.square() + std.square() - log_variance - 1).sum(dim=1)
            + settings.clustering_weight * _error(codes, self.nearness.centroids[rows], 1.0)
            + settings.contrast_weight * cross_entropy(logits, rows, reduction="none")
        )
        reconstruction = settings.reconstruction_weight * _error(rebuilt, x, self.model.spread)
        return share * latent + reconstruction_share * reconstruction, mean, rebuilt


def _error(values: Tensor, targets: Tensor, unit: float) -> Tensor:
    """The squared distance, which turns linear beyond one `unit` so that an outlier's pull is bounded."""
    squared = (values - targets).square().flatten(1).sum(dim=1) / unit**2
    return 2 * (1 + squared).sqrt() - 2
