"""The one reader: a method's only way to its client's records."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from secure_fcil.data.records import Records
from secure_fcil.errors import FederationError, PrivacyError
from secure_fcil.models.backbones import made_up_inputs
from secure_fcil.models.precision import full_precision
from secure_fcil.models.seeding import seeded
from secure_fcil.privacy.releases import (
    Count,
    Encoded,
    Encodings,
    Factors,
    Loss,
    Release,
    Sgd,
    Statistic,
    Training,
)

Encode = Callable[[Tensor], Tensor]
Batch = tuple[Tensor, Tensor]

_PROBE_RECORDS = 6
_GRAM_BLOCK = 512


@dataclass(frozen=True)
class TaskData:
    """A client's records of one task. `fresh` marks those that were in no earlier task.

    `ids` are the ledger's names for them, under DP or dFIL.
    The `shape` of an input and the task's `classes` are public. Once `stopped` is set, reading fails.
    """

    records: Records
    fresh: np.ndarray
    ids: list[bytes]
    shape: tuple[int, ...]
    classes: tuple[int, ...]
    client: int = 0
    stopped: Event | None = None


@dataclass(frozen=True)
class Witnessed:
    """A call of `rows`, with the `positions` of its records among the task's."""

    encoder: Encode
    encoded: Encoded
    positions: np.ndarray


@torch.no_grad()
def _step(release: Training, parameters: list[nn.Parameter], velocities: dict[Tensor, Tensor]) -> None:
    """One fused step of SGD. `torch.optim.SGD` imports the compiler, which takes seconds in each process."""
    moved: list[Tensor] = [parameter for parameter in parameters if parameter.grad is not None]
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if release.momentum:
        velocities.update({each: torch.zeros_like(each) for each in moved if each not in velocities})
    sgd(
        moved,
        gradients,
        [velocities.get(parameter) for parameter in moved],
        # The fused kernel pairs values by their place in memory.
        fused=all(each.is_floating_point() and each.is_contiguous() for each in (*moved, *gradients)),
        lr=release.learning_rate,
        momentum=release.momentum,
        weight_decay=release.weight_decay,
        dampening=0,
        nesterov=False,
        maximize=False,
    )
    for parameter in moved:
        parameter.grad = None


class Handle(ABC):
    """What the handles with and without DP share. See `PrivateData` for the verbs."""

    def __init__(self, data: TaskData, reads: Iterable[Release], device: torch.device) -> None:
        self._data = data
        self._unused = list(reads)
        self._device = device
        self.client = data.client
        self.dfil: float | None = None
        self.witnessed: Witnessed | None = None

    def rows(self, release: Encodings, encoder: Encode) -> Encoded:
        with self._releasing(release):
            return self._rows(release, encoder)

    def retain(self, kept: Tensor, values: Tensor | None = None) -> None:
        if seen := self.witnessed:
            exact, labels, noise_std = seen.encoded
            values = exact[kept] if values is None else values.cpu()
            # An attacker does best to treat the rounding as more noise.
            rounding = float((values - exact[kept]).square().mean()) if len(kept) else 0.0
            encoded = Encoded(values, labels[kept], (noise_std**2 + rounding) ** 0.5)
            self.witnessed = Witnessed(seen.encoder, encoded, seen.positions[kept.numpy()])

    def count(self, release: Count) -> float:
        with self._releasing(release):
            return self._count(release)

    def sum(self, release: Statistic, factors: Factors) -> Tensor:
        with self._releasing(release), torch.no_grad():
            chosen = self._data.fresh if release.once else np.ones_like(self._data.fresh)
            return self._sum(release, factors, np.flatnonzero(chosen))

    def noise_std(self, release: Statistic) -> float:
        return 0.0

    def fit(
        self,
        release: Training,
        model: nn.Module,
        loss: Loss,
        *,
        count: float,
        penalty: Callable[[], Tensor] | None = None,
        encode: Encode | None = None,
        after_step: Callable[[], None] | None = None,
    ) -> None:
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        velocities: dict[Tensor, Tensor] = {}
        # Plain SGD carries no guarantee, so its convolutions may use a GPU's tensor cores.
        with self._releasing(release), full_precision(except_cudnn=isinstance(release, Sgd)):
            for _ in self._gradients(release, model, loss, count, encode):
                if penalty is not None:
                    penalty().backward(inputs=parameters)
                if isinstance(release, Sgd) and release.max_gradient_norm:
                    nn.utils.clip_grad_norm_(parameters, release.max_gradient_norm, foreach=True)
                _step(release, parameters, velocities)
                if after_step is not None:
                    with torch.no_grad():
                        after_step()

    @abstractmethod
    def _rows(self, release: Encodings, encoder: Encode) -> Encoded: ...

    @abstractmethod
    def _count(self, release: Count) -> float: ...

    @abstractmethod
    def _sum(self, release: Statistic, factors: Factors, positions: np.ndarray) -> Tensor: ...

    @abstractmethod
    def _gradients(
        self, release: Training, model: nn.Module, loss: Loss, count: float, encode: Encode | None
    ) -> Iterator[None]:
        """Set the model's gradients for one step, yield, and so on for each step."""

    @contextmanager
    def _releasing(self, release: Release) -> Iterator[None]:
        if release not in self._unused:
            raise PrivacyError(
                f"The method asks for {release.name!r}, which this exchange did not declare or has already "
                "used. List each call in the exchange's `reads`."
            )
        self._unused.remove(release)
        # How far a verb advances the generator depends on the records, so the method must not see it.
        with seeded(int(torch.randint(2**62, ())), self._device):
            yield

    def _batches(self, records: Records, size: int = 1024) -> Iterator[Batch]:
        return (self._read(part) for part in records.split(size))

    def _read(self, records: Records) -> Batch:
        if self._data.stopped and self._data.stopped.is_set():
            raise FederationError("The run was stopped.")
        x, y = records.read()
        return x.to(self._device), y.to(self._device)

    def _probe(self) -> Batch:
        """Made-up records, for shapes and checks that must not depend on the real ones."""
        x = made_up_inputs(self._data.shape, _PROBE_RECORDS)
        y = torch.tensor(self._data.classes)[torch.arange(_PROBE_RECORDS) % len(self._data.classes)]
        return x.to(self._device), y.to(self._device)

    def _outer_sum(self, factors: Factors, pairs: Iterable[Batch]) -> Tensor:
        """The sum of left.T @ right. Of a Gram matrix only the upper blocks are computed."""
        left, right = factors(*self._probe())
        total = torch.zeros(left.shape[1], right.shape[1], dtype=torch.float64, device=self._device)
        upper = None
        for left, right in pairs:
            if left is not right:
                total += left.T.double() @ right.double()
                continue
            upper = torch.zeros_like(total) if upper is None else upper
            for start in range(0, len(total), _GRAM_BLOCK):
                rows = slice(start, start + _GRAM_BLOCK)
                upper[rows, start:] += left[:, rows].T @ left[:, start:]
        if upper is not None:
            total += upper.triu_()
            total += upper.triu_(1).T
        return total.cpu()

    def _encoded(self, records: Records, encode: Encode | None) -> Records:
        if encode is None:
            return records
        with torch.no_grad():
            found = [(x.float().cpu(), y.cpu()) for x, y in self._encodings(encode, self._batches(records))]
        if not found:
            return records.subset(slice(0))
        return Records.of(*(torch.cat(parts).numpy() for parts in zip(*found, strict=True)))

    def _encodings(self, encode: Encode, batches: Iterable[Batch]) -> Iterable[Batch]:
        return ((encode(x), y) for x, y in batches)
