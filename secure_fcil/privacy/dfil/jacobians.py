"""Products of each record's Jacobian with vectors, from one forward pass and many backward passes."""

from collections.abc import Callable

import torch
from torch import Tensor

from secure_fcil.models.precision import full_precision
from secure_fcil.privacy.dfil.encoders import Encoder, check_finite, differentiating, encode
from secure_fcil.privacy.noise import NoiseSource

BLOCK = 16  # The most vectors in one product.
_CPU_VALUES = 1 << 16  # Input or output values in one pass. On a CPU, more would spill out of the cache.
_GPU_VALUES = 1 << 22


class Jacobians:
    """The Jacobians of a batch of at least one record, each of `outputs` rows and `inputs` columns."""

    def __init__(self, encoder: Encoder, x: Tensor) -> None:
        self._encoder, self._x = encoder, x.detach()
        with torch.no_grad():
            self.inputs, self.outputs = x[0].numel(), encode(encoder, x[:1]).numel()
        fitting = (_CPU_VALUES if x.is_cpu else _GPU_VALUES) // max(self.inputs, self.outputs)
        # The hidden layers' sizes are unknown, so the caller's batch is the guide to what fits in memory.
        self._rows = max(1, min(fitting, max(len(x), BLOCK)))

    def __len__(self) -> int:
        return len(self._x)

    def measure(self, statistic: Callable[[Linearised], Tensor], records: Tensor | None = None) -> Tensor:
        """The rows of `statistic`, on the CPU, for the records at these positions or for all."""
        x = self._x if records is None else self._x[records]
        with differentiating(), full_precision():
            values = torch.cat([statistic(self._linearise(part)).cpu() for part in x.split(self._rows)])
        check_finite(values, "Jacobian")
        return values

    def _linearise(self, x: Tensor) -> Linearised:
        room = min(self._rows // len(x), self.inputs, self.outputs, BLOCK)
        return Linearised(self._encoder, x, copies=1 << (room.bit_length() - 1))


class Linearised:
    """The graph of one forward pass. A few records fill it with copies, each for a different vector."""

    def __init__(self, encoder: Encoder, x: Tensor, copies: int) -> None:
        self._records, self._copies = len(x), copies
        self._x = x.repeat_interleave(copies, dim=0).requires_grad_()
        self._output = encode(encoder, self._x)
        self.inputs, self.outputs = self._x[0].numel(), self._output[0].numel()

    def pull(self, vectors: Tensor) -> Tensor:
        """J^T v for each record and each row v: float64, of shape [records, vectors, inputs]."""
        return self._products(self._output, self._x, vectors)

    def pusher(self) -> Callable[[Tensor], Tensor] | None:
        """The same for J v, as the derivative of J^T u in u. None if a layer's backward pass has none."""
        start = NoiseSource().normal(self._output.shape).to(self._output)
        try:
            (pulled,) = torch.autograd.grad(self._output, self._x, start.requires_grad_(), create_graph=True)
            (pushed,) = torch.autograd.grad(pulled, start, pulled.detach(), retain_graph=True)
        except RuntimeError:
            return None
        # u . J J^T u = |J^T u|^2, unless a branch has dropped out of the second derivative without an error.
        if not torch.isclose((start.double() * pushed).sum(), pulled.double().square().sum(), 1e-4, 0):
            return None
        return lambda vectors: self._products(pulled, start, vectors)

    def _products(self, output: Tensor, leaf: Tensor, vectors: Tensor) -> Tensor:
        count = len(vectors)
        vectors = torch.nn.functional.pad(vectors.to(output), (0, 0, 0, -count % self._copies))
        products = leaf.new_zeros(self._records, len(vectors), leaf[0].numel(), dtype=torch.float64)
        if output.requires_grad:
            for group, place in zip(
                vectors.split(self._copies), products.split(self._copies, 1), strict=True
            ):
                weights = group.repeat(self._records, 1).view(output.shape)
                (found,) = torch.autograd.grad(
                    output, leaf, weights, retain_graph=True, materialize_grads=True
                )
                place.copy_(found.detach().reshape(place.shape))
        return products[:, :count]
