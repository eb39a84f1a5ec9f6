"""Scores every canary for membership, from what a client releases. It is never told which are members."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from attacks.attackers.view import Function, in_batches, same_draws
from secure_fcil.privacy.private_handle import clip_factors
from secure_fcil.privacy.releases import Encoded, Encodings, Factors, Loss, PrivateData, Statistic, Training

# The noise that the attacker allows for in an exact statistic.
_LEAST_NOISE = 1e-3


class Evidence:
    """A higher score means a member. Each canary was included with probability one half."""

    def __init__(self, labels: Tensor) -> None:
        self.labels, count = labels, len(labels)
        self._kernel, self._matches = torch.zeros(count, count).double(), torch.zeros(count).double()
        self._scores: dict[str, Tensor] = defaultdict(lambda: torch.zeros(count))

    def add(self, attack: str, chosen: Tensor, scores: Tensor) -> None:
        """What a class's canaries have in common says nothing about any one of them, so it is taken off."""
        scores, same = (
            scores.nan_to_num(0, 0, 0).float().cpu(),
            (self.labels[chosen, None] == self.labels[chosen]).float(),
        )
        self._scores[attack][chosen] += scores - same @ scores / same.sum(1)

    def add_statistic(
        self, chosen: Tensor, left: Tensor, right: Tensor, released: Tensor, noise_std: float
    ) -> None:
        variance = max(noise_std, _LEAST_NOISE) ** 2
        self._kernel[chosen[:, None], chosen] += (left @ left.T) * (right @ right.T) / variance
        self._matches[chosen] += ((left @ released) * right).sum(1) / variance

    def scores(self) -> dict[str, Tensor]:
        if not self._kernel.any():
            return dict(self._scores)
        # The least-squares estimate of each canary's membership, under a prior of mean 1/2 and variance 1/4.
        matrix = self._kernel + 4 * torch.eye(len(self.labels))
        return {
            "statistics": torch.linalg.solve(matrix, self._matches - self._kernel.sum(1) / 2),
            **self._scores,
        }


class Watcher:
    """Passes each verb to the real handle, and holds its result against the `chosen` canaries, `x`.

    Only `fresh` ones are in a release that counts a record once. In an exchange of rows, only rows leave.
    """

    def __init__(
        self,
        data: PrivateData,
        evidence: Evidence,
        chosen: Tensor,
        fresh: Tensor,
        x: Tensor,
        *,
        sends_rows: bool,
    ) -> None:
        self._data, self._evidence, self._sends_rows = data, evidence, sends_rows
        self._chosen, self._fresh, self._x, self._y = chosen, fresh, x, evidence.labels[chosen].to(x.device)
        self.client, self.dfil = data.client, data.dfil
        self.count, self.noise_std, self.retain = data.count, data.noise_std, data.retain

    def rows(self, release: Encodings, encoder: Function) -> Encoded:
        encoded = self._data.rows(release, encoder)
        if self._sends_rows and len(encoded.values):
            clean = in_batches(encoder, self._x).flatten(1).cpu()
            self._evidence.add("rows", self._chosen, -torch.cdist(clean, encoded.values.flatten(1)).amin(1))
        return encoded

    def sum(self, release: Statistic, factors: Factors) -> Tensor:
        released, own = self._data.sum(release, factors), self._fresh | (not release.once)
        for part in (
            () if self._sends_rows or not own.any() else own.nonzero()[:, 0].split(release.batch_size)
        ):
            with torch.no_grad():
                pair = factors(self._x[part], self._y[part])
            if noise_std := self.noise_std(release):
                pair = clip_factors(*pair, clip_norm=release.clip_norm)
            left, right = (part.double().cpu() for part in pair)
            self._evidence.add_statistic(self._chosen[part], left, right, released, noise_std)
        return released

    def fit(self, release: Training, model: nn.Module, loss: Loss, **options: Any) -> None:
        if self._sends_rows:
            return self._data.fit(release, model, loss, **options)
        encode: Callable[[Tensor], Tensor] = options.get("encode") or nn.Identity()

        def losses() -> Tensor:
            with torch.no_grad(), same_draws(self._x):
                return loss(encode(self._x), self._y).detach()

        before = losses()
        self._data.fit(release, model, loss, **options)
        return self._evidence.add("updates", self._chosen, before - losses())
