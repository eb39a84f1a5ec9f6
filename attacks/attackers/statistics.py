"""Inverts class sums, together with a Gram matrix where there is one."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from attacks.attackers.optimiser import most_probable, of_unknown_noise, squared
from attacks.attackers.priors import Prior
from attacks.attackers.view import Function

_STEPS = 200
_JOINT_STEPS = 600
_JITTER = 0.5
_PRECISION = 3e-3


@dataclass(frozen=True)
class Statistics:
    """The `means` of `features` for the classes `labels`, which have about `counts` records.

    `noise_stds` are those of each value in a class's mean.
    """

    features: Function
    labels: Tensor
    counts: Tensor
    means: Tensor
    noise_stds: Tensor
    gram: Tensor | None = None

    @property
    def records(self) -> Tensor:
        return self.counts.round().long().clamp(min=0)


def class_inputs(seen: Statistics, prior: Prior, effort: float) -> Tensor:
    """One input for each class, whose features are the class's mean."""
    with torch.no_grad():
        unit = bool(((seen.features(prior.x[:8]).norm(dim=1) - 1).abs() < 1e-3).all())
    # A mean of unit vectors is shorter than any input's features.
    targets = normalize(seen.means, dim=1) if unit else seen.means

    stds = (seen.noise_stds[:, None] ** 2 + _PRECISION**2 * targets.square().mean() + 1e-20).sqrt()
    return most_probable(
        lambda x: squared((seen.features(x) - targets) / stds) / 2,
        prior.centres(seen.labels),
        prior,
        steps=effort * _STEPS,
        blind=prior.hides_scale(seen.features),
        resolution=torch.inf if seen.noise_stds.any() else prior.spread.rest,
    )


def all_records(seen: Statistics, gram: Tensor, prior: Prior, effort: float) -> Tensor:
    """As many inputs as there were records, whose Gram matrix and class sums are the released ones.

    The matrix is whitened first. Its small eigenvalues tell the records apart, and would hardly count.
    """
    counts = seen.records
    members = torch.repeat_interleave(torch.eye(len(counts), device=counts.device), counts, dim=0)
    values, vectors = (part.float() for part in torch.linalg.eigh(gram.double()))
    # The most negative eigenvalue shows the size of the noise. No more than the records' number are signal.
    noise, values, vectors = (
        float(-values[0]),
        values[-len(members) :].clamp(min=0),
        vectors[:, -len(members) :],
    )
    floor = max(noise, float(values.median()), 1e-7 * float(values[-1]))
    weights = 1 / (values + floor)
    target, sums = values * weights, seen.means * seen.counts[:, None] @ vectors

    def misfit(x: Tensor) -> Tensor:
        features = seen.features(x)
        inside = features @ vectors
        outside = features - inside @ vectors.T
        # |R^T R - diag(target)|^2 for the whitened rows R, without a matrix as wide as they are.
        products = (inside * weights) @ inside.T + outside @ outside.T / floor
        matches = (inside.square() * weights * target).sum(dtype=torch.float64)
        by_class = (members.T @ inside - sums) * (weights / counts.clamp(min=1)[:, None]).sqrt()
        residual = squared(products) - 2 * matches + squared(target) + squared(by_class)
        return of_unknown_noise(residual / squared(target), features.numel())

    centres = prior.centres(seen.labels.repeat_interleave(counts))
    blind = prior.hides_scale(seen.features)
    return most_probable(misfit, centres, prior, steps=effort * _JOINT_STEPS, blind=blind, jitter=_JITTER)
