"""The handle without DP: exact sums, plain SGD, and encodings with dFIL noise if that is on."""

import logging
import math
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from secure_fcil.errors import PrivacyError
from secure_fcil.privacy import dfil
from secure_fcil.privacy.fisher_ledger import FisherLedger
from secure_fcil.privacy.handle import Encode, Handle, TaskData, Witnessed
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

log = logging.getLogger(__name__)


class ExactHandle(Handle):
    def __init__(
        self,
        data: TaskData,
        reads: Iterable[Release],
        device: torch.device,
        fisher: FisherLedger | None = None,
    ) -> None:
        super().__init__(data, reads, device)
        self._fisher = fisher
        self.dfil = fisher.budget.per_release if fisher else None

    def _rows(self, release: Encodings, encoder: Encode) -> Encoded:
        positions = self._chosen(release)
        records, noised, noise_std = self._data.records.subset(positions), encoder, 0.0
        with torch.no_grad():
            nothing = encoder(self._probe()[0])[:0].float().cpu()
        if self._fisher:
            budget = self._fisher.budget
            found = dfil.calibrate(
                encoder,
                lambda: (x for x, _ in self._batches(records)),
                dfil=budget.per_release,
                statistic=budget.statistic,
            )
            self._fisher.charge([self._data.ids[position] for position in positions], found.record_dfil)
            noised = partial(dfil.release, encoder, noise_std=(noise_std := found.noise_std))
        with torch.no_grad():
            values = torch.cat([nothing, *(noised(x).float().cpu() for x, _ in self._batches(records))])
        encoded = Encoded(values, torch.from_numpy(records.labels), noise_std)
        self.witnessed = self.witnessed or Witnessed(encoder, encoded, positions)
        return encoded

    def _chosen(self, release: Encodings) -> np.ndarray:
        """Positions in random order, so that the order of the client's files does not show."""
        labels = self._data.records.labels
        allowed = self._data.fresh if release.once else np.ones_like(self._data.fresh)
        if self._fisher:
            affordable = self._fisher.affordable(self._data.ids)
            if (allowed & ~affordable).any():
                log.warning("Records at the dFIL cap are left out of %r; the others go on.", release.name)
            allowed = allowed & affordable
        order = torch.randperm(len(labels)).numpy()
        order = order[allowed[order]]
        kept = np.zeros(len(order), dtype=bool)
        for label in self._data.classes:
            kept[np.flatnonzero(labels[order] == label)[: release.per_class]] = True
        return order[kept]

    def _count(self, release: Count) -> float:
        return float(len(self._data.records))

    def _sum(self, release: Statistic, factors: Factors, positions: np.ndarray) -> Tensor:
        if release.sample_rate < 1:
            positions = positions[torch.rand(len(positions)).numpy() < release.sample_rate]
        batches = self._batches(self._data.records.subset(positions), release.batch_size)
        return self._outer_sum(factors, (factors(x, y) for x, y in batches))

    def _gradients(
        self, release: Training, model: nn.Module, loss: Loss, count: float, encode: Encode | None
    ) -> Iterator[None]:
        if not isinstance(release, Sgd):
            raise PrivacyError(f"{release.name!r} is DP-SGD, but DP is off. Set privacy.epsilon.")
        records = self._encoded(self._data.records, encode)
        batches = math.ceil(len(records) / release.batch_size)
        for _ in range(release.epochs if batches else 0):
            for positions in torch.randperm(len(records)).tensor_split(batches):
                loss(*self._read(records.subset(positions.numpy()))).mean().backward()
                yield
