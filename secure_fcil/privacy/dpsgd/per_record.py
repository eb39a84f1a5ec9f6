"""One parameter's gradient for each record of a batch, in two forms: written out, or as factors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

_CANCELLED = 1 / 16  # A ghost norm below this share of its upper bound has lost too many digits.
_NEGLIGIBLE = 1e-12  # An upper bound this small serves as the norm.


@dataclass
class Dense:
    """The gradients themselves: [records, *parameter.shape]."""

    values: Tensor

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def dense(self) -> Tensor:
        return self.values

    def norms(self) -> Tensor:
        # Two stages, because one long float32 sum of squares drops its small terms.
        rows = self.values.reshape(len(self.values), self.values.shape[1] if self.values.ndim > 2 else 1, -1)
        return _norms(_norms(rows))

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        """Add the weighted sum over records. A record of weight zero adds zero, even if it holds NaN."""
        values = _without_dropped(self.values, weights)
        total.view(1, -1).addmm_(weights[None], values.reshape(len(values), -1))


@dataclass
class Factored:
    """Record i's gradient is backprops[i].T @ inputs[i], which is never built for the whole batch.

    `inputs` is [records, positions, fan in] and `backprops` is [records, positions, fan out]. Call `norms`
    before `add_to`.
    """

    inputs: Tensor
    backprops: Tensor
    _cancelled: list[int] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return self.inputs.nbytes + self.backprops.nbytes

    def dense(self) -> Tensor:
        return self.backprops.mT @ self.inputs

    def norms(self) -> Tensor:
        """Ghost norms: the squared norm is the inner product of the two factors' Gram matrices."""
        bound = (_norms(self.inputs) * _norms(self.backprops)).sum(1)
        if self.inputs.shape[1] == 1:
            return bound
        grams = (self.inputs @ self.inputs.mT).mul_(self.backprops @ self.backprops.mT)
        ghost = grams.sum((1, 2)).sqrt()
        reliable = ghost >= _CANCELLED * bound
        norms = torch.where(reliable, ghost, bound)
        # Where positions cancel, rounding could hide a large gradient from the norm, or leave one behind in
        # the sum. Such a record's gradient is written out, so that what is measured is what is added.
        self._cancelled = (~reliable & (bound > _NEGLIGIBLE)).nonzero().flatten().tolist()
        for record in self._cancelled:
            norms[record] = self._written_out(record).norms()[0]
        return norms

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        """Add the weighted sum over records. A record of weight zero adds zero, even if it holds NaN."""
        weights = weights.clone()
        for record in self._cancelled:
            self._written_out(record).add_to(total, weights[record, None])
            weights[record] = 0
        backprops = _without_dropped(self.backprops, weights) * weights[:, None, None]
        inputs = _without_dropped(self.inputs, weights)
        total.view(len(total), -1).addmm_(backprops.flatten(0, 1).T, inputs.flatten(0, 1))

    def _written_out(self, record: int) -> Dense:
        return Dense((self.backprops[record].T @ self.inputs[record])[None])


PerRecord = Dense | Factored


def worth_factoring(positions: int, fan_in: int, fan_out: int) -> bool:
    """Whether two Gram matrices cost less than writing a record's gradient out and reading it twice."""
    return positions == 1 or positions**2 * (fan_in + fan_out) < 32 * fan_in * fan_out


def merge(uses: Sequence[PerRecord], shape: torch.Size) -> PerRecord:
    """The gradients of a parameter from all its uses: a reused layer or a tied weight has several."""
    if len(uses) == 1 and isinstance(uses[0], Dense):
        return uses[0]
    factored = [use for use in uses if isinstance(use, Factored)]
    positions = sum(use.inputs.shape[1] for use in factored)
    if len(factored) == len(uses) and worth_factoring(positions, math.prod(shape[1:]), shape[0]):
        if len(uses) == 1:
            return uses[0]
        inputs = torch.cat([use.inputs for use in factored], 1)
        return Factored(inputs, torch.cat([use.backprops for use in factored], 1))
    first, *others = (use.dense().reshape(-1, *shape) for use in uses)
    return Dense(sum(others, first))


def _norms(values: Tensor) -> Tensor:
    """Norms over the last dimension, plus the most that squares which underflow can hide."""
    hidden = math.sqrt(values.shape[-1] * torch.finfo(values.dtype).tiny)
    return torch.linalg.vector_norm(values, dim=-1) + hidden


def _without_dropped(values: Tensor, weights: Tensor) -> Tensor:
    if weights.all():
        return values
    return values.masked_fill((weights == 0).view(-1, *[1] * (values.ndim - 1)), 0)
