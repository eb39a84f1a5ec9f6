"""Ridge regression from summed statistics, with or without DP noise in them."""

import torch
from torch import Tensor

from secure_fcil.errors import UploadError
from secure_fcil.methods.class_sums import ClassSums

GRAM = "Gram matrix"

# The ridge that noise calls for, in units of the noise's spread among the eigenvalues.
_NOISE_RIDGE = 0.5
_SMOOTHING = 1.5
# Keeps a class that is all noise from being scaled up without limit.
_LEAST_SIGNAL = 1 / 6


def pack(gram: Tensor) -> Tensor:
    """The upper triangle, row by row."""
    return torch.cat([row[index:] for index, row in enumerate(gram)])


def _lower(packed: Tensor, width: int) -> Tensor:
    """A matrix whose lower triangle is the Gram matrix's. The solvers read no more of it."""
    upper = packed.new_zeros(width, width)
    for index, row in enumerate(packed.split(list(range(width, 0, -1)))):
        upper[index, index:] = row
    return upper.T


def unpack(packed: Tensor, width: int) -> Tensor:
    lower = _lower(packed, width)
    return lower + lower.tril(-1).T


def solve(packed: Tensor, class_sums: Tensor, ridge: float) -> Tensor:
    """The [classes, width] weights that minimise the squared error to one-hot labels, plus the ridge."""
    gram = _lower(packed, class_sums.shape[1])
    gram.diagonal().add_(ridge)
    factor, failed = torch.linalg.cholesky_ex(gram)
    if failed:
        raise UploadError(f"The summed Gram matrix is singular at method.ridge = {ridge:g}. Raise it.")
    return torch.cholesky_solve(class_sums.T, factor).T


def solve_noisy(packed: Tensor, noise_std: float, sums: ClassSums, ridge: float) -> Tensor:
    """The same where each value off the diagonal holds Gaussian noise of `noise_std`.

    Such noise pushes the eigenvalues apart. They are moved back by the rotation-invariant estimator for
    additive noise: e - 2 r^2 Re g(e), where g is their Stieltjes transform and r^2 = width * noise_std^2.
    Each class's weights are then scaled to the same explained signal, net of what noise explains.
    """
    width = sums.features.shape[1]
    values, vectors = torch.linalg.eigh(_lower(packed, width))
    spread = noise_std * width**0.5
    gaps = values[:, None] - values
    stieltjes = (gaps / (gaps.square() + (_SMOOTHING * noise_std) ** 2)).mean(1)
    cleaned = (values - 2 * spread**2 * stieltjes).clamp(min=0) + _NOISE_RIDGE * spread + ridge
    weights = (sums.features @ vectors / cleaned) @ vectors.T
    explained = (weights * sums.features).sum(1)
    signal = (explained - sums.noise_variance * cleaned.reciprocal().sum()).maximum(_LEAST_SIGNAL * explained)
    return weights / signal.clamp(min=1e-100).sqrt()[:, None]
