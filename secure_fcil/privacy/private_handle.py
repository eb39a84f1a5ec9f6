"""The handle under DP: each verb charges the ledger, clips each record's part and adds Gaussian noise.

Sensitivity is for adding or removing one record of this client. It is 1 for a count, and the release's
`clip_norm` for a sum and for each step of training.
"""

import logging
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from secure_fcil.data.records import Records
from secure_fcil.errors import PrivacyError
from secure_fcil.models.seeding import reseed
from secure_fcil.privacy.dpsgd.gradient import set_private_gradient
from secure_fcil.privacy.dpsgd.preflight import check_per_example, check_training
from secure_fcil.privacy.handle import Batch, Encode, Handle, TaskData
from secure_fcil.privacy.ledger import Ledger
from secure_fcil.privacy.noise import NoiseSource
from secure_fcil.privacy.releases import (
    Count,
    Encoded,
    Encodings,
    Factors,
    Loss,
    PrivateSgd,
    Release,
    Statistic,
    Training,
)

log = logging.getLogger(__name__)


def clip_factors(left: Tensor, right: Tensor, *, clip_norm: float) -> Batch:
    """Scale rows so that no outer product exceeds `clip_norm`. A row that is not finite becomes zero."""
    gram = left is right
    left, right = left.double(), right.double()
    norms = left.norm(dim=1, keepdim=True) * right.norm(dim=1, keepdim=True)
    finite = norms.isfinite()
    scale = (clip_norm / norms).clamp(max=1).sqrt()
    left = torch.where(finite, left * scale, 0)
    return left, left if gram else torch.where(finite, right * scale, 0)


def _survivors[T](
    function: Callable[[Tensor, Tensor], T], batches: Iterable[Batch]
) -> Iterator[tuple[T, Tensor]]:
    """`function` of each batch, with its labels. A record on which it fails is left out.

    A run that ended instead would show everyone that such a record exists.
    """
    failures: set[str] = set()

    def attempt(x: Tensor, y: Tensor) -> list[tuple[T, Tensor]]:
        try:
            return [(function(x.clone(), y.clone()), y)]
        except Exception as error:
            if len(x) == 1:
                failures.add(type(error).__name__)
                return []
        return [found for record in zip(x.split(1), y.split(1), strict=True) for found in attempt(*record)]

    for batch in batches:
        yield from attempt(*batch)
    if failures:
        log.warning("Some records were left out, because the model raised %s on them.", ", ".join(failures))


class PrivateHandle(Handle):
    def __init__(
        self,
        data: TaskData,
        reads: Iterable[Release],
        device: torch.device,
        ledger: Ledger,
        noise: NoiseSource,
    ) -> None:
        super().__init__(data, reads, device)
        self._ledger = ledger
        self._noise = noise
        self._multipliers = ledger.budget.noise_multipliers

    def noise_std(self, release: Statistic) -> float:
        return self._ledger.budget.noise_std(release)

    def _charged(self, release: Release, positions: np.ndarray | None = None) -> Records:
        """The records that can still afford the release, now charged for it."""
        if positions is None:
            positions = np.arange(len(self._data.records))
        ids = [self._data.ids[position] for position in positions]
        admitted = self._ledger.charge(ids, release.name, self._ledger.budget.cost(release))
        if not admitted.all():
            log.warning("Records at the epsilon cap are left out of %r; the others go on.", release.name)
        return self._data.records.subset(positions[admitted])

    def _reseed(self) -> None:
        # A record's dropout mask depends on its place in the batch, which other records shift. That is
        # harmless only while the masks are secret.
        reseed(self._noise.seed(), self._device)

    def _encodings(self, encode: Encode, batches: Iterable[Batch]) -> Iterable[Batch]:
        return _survivors(lambda x, _: encode(x), batches)

    def _rows(self, release: Encodings, encoder: Encode) -> Encoded:
        raise PrivacyError(f"{release.name!r} holds a value for each record, which DP cannot cover.")

    def _count(self, release: Count) -> float:
        if self._ledger.budget.public_counts:
            return float(len(self._data.records))
        noise = self._multipliers[release] * float(self._noise.normal((1,)))
        return max(0.0, len(self._charged(release)) + noise)

    def _sum(self, release: Statistic, factors: Factors, positions: np.ndarray) -> Tensor:
        check_per_example(factors, *self._probe(), what=f"the statistic {release.name!r}")
        records = self._charged(release, positions)
        sample = records.subset(self._noise.poisson_sample(len(records), release.sample_rate))
        batches = self._batches(sample, release.batch_size)
        self._reseed()
        pairs = (clip_factors(*pair, clip_norm=release.clip_norm) for pair, _ in _survivors(factors, batches))
        total = self._outer_sum(factors, pairs)
        return total.add_(self._noise.normal(total.shape), alpha=self.noise_std(release))

    def _gradients(
        self, release: Training, model: nn.Module, loss: Loss, count: float, encode: Encode | None
    ) -> Iterator[None]:
        if not isinstance(release, PrivateSgd):
            raise PrivacyError(f"{release.name!r} is training without noise, but DP is on.")
        x, y = self._probe()
        if encode is not None:
            with torch.no_grad():
                check_per_example(lambda x, _: encode(x), x, y, what=f"the encoder of {release.name!r}")
                x = encode(x).float()
        check_training(model, loss, x, y)
        self._reseed()
        records = self._encoded(self._charged(release), encode)
        multiplier = self._multipliers[release]
        shortest = release.learning_rate * multiplier * release.clip_norm / release.max_step_noise
        for _ in range(release.steps):
            self._reseed()
            sample = records.subset(self._noise.poisson_sample(len(records), release.sample_rate))
            set_private_gradient(
                model,
                loss,
                self._batches(sample),
                clip_norm=release.clip_norm,
                noise_multiplier=multiplier,
                divisor=max(release.sample_rate * count, shortest),
                noise=self._noise,
            )
            # The penalty must not see how far the batch advanced the generator.
            self._reseed()
            yield
