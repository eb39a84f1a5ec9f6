"""Weight updates held as a few coefficients of a 2-D cosine spectrum (as in FourierFT, Gao et al., 2024).

The basis is real and orthonormal, so updates on disjoint sets of frequencies are orthogonal. The real part of
a Fourier transform lacks that: (u, v) and (-u, -v) give the same cosine.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor, nn


@lru_cache(maxsize=4)
def cosine_basis(width: int) -> Tensor:
    """The orthonormal DCT-II matrix, with a frequency in each row. It is shared: do not change it."""
    steps = torch.arange(width, dtype=torch.float64)
    basis = torch.cos(math.pi / width * steps[:, None] * (steps + 0.5)) * (2 / width) ** 0.5
    basis[0] /= 2**0.5
    return basis.float()


def inverse_transform(basis: Tensor, frequencies: Tensor, coefficients: Tensor) -> Tensor:
    """The square matrix with this spectrum. The frequency (u, v) has the number u * width + v."""
    spectrum = coefficients.new_zeros(basis.numel()).index_add(0, frequencies, coefficients)
    return basis.T @ spectrum.view_as(basis) @ basis


class SpectralAdapter(nn.Module):
    """A frozen square layer, plus `scale` times the matrix whose spectrum is `coefficients`."""

    basis: Tensor
    frequencies: Tensor

    def __init__(self, layer: nn.Linear, frequencies: Tensor, coefficients: Tensor, scale: float) -> None:
        super().__init__()
        self.layer, self.scale = layer, scale
        self.coefficients = nn.Parameter(coefficients.clone())
        self.register_buffer("basis", cosine_basis(layer.in_features), persistent=False)
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        width, values = len(self.basis), self.scale * self.coefficients
        if x.numel() > width**2:
            weight = self.layer.weight + inverse_transform(self.basis, self.frequencies, values)
            return nn.functional.linear(x, weight, self.layer.bias)
        # For few rows, as in DP-SGD's pass over each record, transforming them is cheaper than the matrix.
        spectra = self.basis @ x.reshape(-1, width).T
        terms = spectra.index_select(0, self.frequencies % width) * values[:, None]
        mixed = torch.zeros_like(spectra).index_add(0, self.frequencies // width, terms)
        return self.layer(x) + (mixed.T @ self.basis).view_as(x)


@torch.no_grad()
def merge_spectrum(layer: nn.Linear, frequencies: Tensor, coefficients: Tensor) -> None:
    """Add the matrix with this spectrum to a square layer's weight."""
    if coefficients.any():
        update = inverse_transform(cosine_basis(layer.in_features), frequencies, coefficients)
        layer.weight += update.to(layer.weight.device)


def identity_layer(width: int) -> nn.Linear:
    """A frozen layer that changes nothing, for features that have no layer of their own to adapt."""
    layer = nn.Linear(width, width, bias=False, device="meta")
    layer.weight = nn.Parameter(torch.eye(width), requires_grad=False)
    return layer
