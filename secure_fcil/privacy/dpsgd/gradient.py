"""The gradient of a DP-SGD step: clip each record's gradient, add them up, add noise."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from secure_fcil.errors import PrivacyError
from secure_fcil.models.precision import full_precision
from secure_fcil.privacy.dpsgd.layers import layer_gradients, working_dtype
from secure_fcil.privacy.dpsgd.per_record import Dense, PerRecord, merge
from secure_fcil.privacy.dpsgd.tape import Loss, Tape, evaluate
from secure_fcil.privacy.noise import NoiseSource

__all__ = ["Loss", "clipped_gradient_sum", "set_private_gradient"]

LOSS_ERRORS = (RuntimeError, ValueError, TypeError, LookupError, ArithmeticError, AssertionError)

_CPU_BYTES = 24 << 20  # A micro-batch that stays in the last-level cache beats a larger one.
_MEMORY_BYTES = 1 << 30
_NOISE_BLOCK = 1 << 18


def set_private_gradient(
    model: nn.Module,
    loss: Loss,
    batches: Iterable[tuple[Tensor, Tensor]],
    *,
    clip_norm: float,
    noise_multiplier: float,
    divisor: float,
    noise: NoiseSource,
) -> None:
    """Set each trainable parameter's grad to (clipped sum + noise_multiplier * clip_norm * N) / divisor.

    N is standard normal. This is one Gaussian mechanism of sensitivity `clip_norm`, provided that `divisor`
    is public and that the model and the loss have passed `preflight.check_training`. Unused parameters and
    empty samples get the same noise, since its absence would show what the sample held.
    """
    _require_positive("divisor", divisor)
    if noise_multiplier != 0:
        _require_positive("noise_multiplier", noise_multiplier)
    totals = clipped_gradient_sum(model, loss, batches, clip_norm=clip_norm)
    if not totals:
        return
    values = torch.cat([total.flatten().cpu() for total in totals])
    for block in values.split(_NOISE_BLOCK):
        # NumPy mixes precisions without a temporary. The sum is in float64, and only the last step rounds.
        noised = noise.normal(block.shape).numpy()
        noised *= noise_multiplier * clip_norm
        noised += block.numpy()
        np.multiply(noised, 1 / divisor, out=block.numpy())
    parts = values.split([total.numel() for total in totals])
    for parameter, part in zip(trainable(model), parts, strict=True):
        parameter.grad = part.view(parameter.shape).to(parameter)


@full_precision()
def clipped_gradient_sum(
    model: nn.Module, loss: Loss, batches: Iterable[tuple[Tensor, Tensor]], *, clip_norm: float
) -> list[Tensor]:
    """The sum of the records' gradients, each scaled down to a norm of at most `clip_norm`. It has no noise.

    There is one tensor for each trainable parameter, in the model's order and in float32 or wider. A record
    adds zero if its loss or gradient is not finite, or if the loss raises an error on that record only.
    """
    total = ClippedSum(model, clip_norm=clip_norm)
    size = 0
    for x, y in batches:
        size = size or _first_size(x, total.nbytes)
        start = 0
        while start < len(x):
            part_x, part_y = x[start : start + size], y[start : start + size]
            start += size
            if used_bytes := total.add_batch(loss, part_x, part_y):
                size = max(1, _budget(total) * len(part_x) // used_bytes)
            else:
                total.add_one_by_one(loss, part_x, part_y)
    return list(total.sums.values())


@torch.no_grad()
def record_gradients(
    model: nn.Module, loss: Loss, x: Tensor, y: Tensor
) -> tuple[Tensor, dict[Tensor, PerRecord], int]:
    """Each record's loss and gradient from one backward pass, and roughly the bytes that the pass held."""
    tape = Tape(model, loss, x, y)
    uses = defaultdict(list)
    nbytes = x.nbytes
    for call in tape.backward():
        nbytes += sum(tensor.nbytes for tensor in (*call.inputs, *call.backprops.values()))
        for parameter, gradient in layer_gradients(call):
            uses[parameter].append(gradient)
    gradients = {parameter: merge(found, parameter.shape) for parameter, found in uses.items()}
    return tape.losses.detach(), gradients, nbytes + sum(gradient.nbytes for gradient in gradients.values())


class ClippedSum:
    """A running sum of clipped gradients."""

    def __init__(self, model: nn.Module, *, clip_norm: float) -> None:
        _require_positive("clip_norm", clip_norm)
        self.model, self.clip_norm = model, clip_norm
        self.sums: dict[Tensor, Tensor] = {
            p: p.new_zeros(p.shape, dtype=working_dtype(p)) for p in trainable(model)
        }
        self.nbytes = sum(total.nbytes for total in self.sums.values())

    def add_batch(self, loss: Loss, x: Tensor, y: Tensor) -> int | None:
        """Add records in one pass and return the bytes that it held, or add nothing if that fails."""
        try:
            losses, gradients, nbytes = record_gradients(self.model, loss, x, y)
        except (*LOSS_ERRORS, PrivacyError):
            return None  # Whether the pass fails can depend on a record, so the failure must not show.
        self._add(losses, gradients)
        return nbytes

    def add_one_by_one(self, loss: Loss, x: Tensor, y: Tensor) -> None:
        """Plain autograd on each record alone. This is slow, and right for any model."""
        for record in zip(x.split(1), y.split(1), strict=True):
            try:
                found = self._autograd(loss, *record)
            except LOSS_ERRORS:
                found = None
            if found:
                self._add(*found)
            else:
                self._raise_if_broken(loss, *record)

    def _raise_if_broken(self, loss: Loss, x: Tensor, y: Tensor) -> None:
        """Tell a fault in the model or the loss, which fails on a blank record too, from a bad record."""
        with suppress(*LOSS_ERRORS):  # A loss for some of the classes may not take a blank label.
            self._autograd(loss, torch.zeros_like(x), y)
            return
        # Raised outside any handler, so that no traceback quotes private values.
        self._autograd(loss, torch.zeros_like(x), torch.zeros_like(y))

    @torch.no_grad()
    def _add(self, losses: Tensor, gradients: dict[Tensor, PerRecord]) -> None:
        if not gradients:
            return
        norms = torch.stack([gradient.norms().to(losses.device) for gradient in gradients.values()])
        norms = norms.square().sum(0).sqrt()
        weights = (self.clip_norm / norms).clamp(max=1).where(norms.isfinite() & losses.isfinite(), 0)
        for parameter, gradient in gradients.items():
            gradient.add_to(self.sums[parameter], weights.to(self.sums[parameter]))

    def _autograd(self, loss: Loss, x: Tensor, y: Tensor) -> tuple[Tensor, dict[Tensor, PerRecord]]:
        losses = evaluate(loss, x, y)
        if not losses.requires_grad or not self.sums:
            return losses, {}
        found = torch.autograd.grad(losses, list(self.sums), torch.ones_like(losses), allow_unused=True)
        return losses, {
            parameter: Dense(gradient.to_dense().to(working_dtype(parameter))[None])
            for parameter, gradient in zip(self.sums, found, strict=True)
            if gradient is not None
        }


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _first_size(x: Tensor, model_bytes: int) -> int:
    """A cautious micro-batch, to see what a record takes. Images and tokens swell more than vectors."""
    records = 512 if x.ndim == 2 and x.is_floating_point() else 16
    return max(1, min(records, _MEMORY_BYTES // max(1, model_bytes)))


def _budget(total: ClippedSum) -> int:
    """Bytes for a micro-batch. Each reads all weights, which a large model must spread over more records."""
    on_cpu = all(parameter.is_cpu for parameter in total.sums)
    return max(_CPU_BYTES if on_cpu else _MEMORY_BYTES, 8 * total.nbytes)


def _require_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise PrivacyError(f"{name} is {value}, which DP-SGD cannot use. Give a positive, finite number.")
