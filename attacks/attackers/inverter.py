"""The learned inverter: the best linear estimate from all of a record's releases, corrected by a network."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from attacks.attackers.view import View, in_batches

_MAX_WIDTH = 4096  # Values of all releases together. Wider ones are reduced to their principal components.
_MAX_CODE_VALUES = 2**25
_ENOUGH = 8000  # With this many records of the victims' classes, others are left out.
_MAX_CHECKS = 1000
_RIDGES = (1e-6, 1e-4, 1e-2, 0.1, 1.0)
_INPUTS, _OUTPUTS, _WIDE = 256, 1024, 384
_BATCH, _EPOCHS, _STEPS = 256, 20, (200, 4000)


@dataclass(frozen=True)
class _Linear:
    """For one set of releases: which columns it has, and their weights."""

    columns: Tensor
    weight: Tensor


class Inverter:
    """Trained on auxiliary records. `checks` are others, with their labels, that it was not trained on."""

    def __init__(self, view: View) -> None:
        prior, self._view = view.prior, view
        own = torch.isin(prior.labels, view.labels)
        usable = own.nonzero()[:, 0] if own.sum() >= _ENOUGH else torch.arange(len(own), device=own.device)
        usable = usable[: max(64, _MAX_CODE_VALUES // sum(each.values[0].numel() for each in view.releases))]
        checks, training = usable.tensor_split([min(_MAX_CHECKS, max(4, len(usable) // 6))])
        # The checks stand in for the victims, so those of their classes come first.
        checks = checks[own[checks].argsort(descending=True, stable=True)]
        self.checks = prior.x[checks], prior.labels[checks]
        x, labels = prior.x[training], prior.labels[training]

        codes = [in_batches(release.encoder, x).flatten(1) for release in view.releases]
        self._bases = [_basis(part, _MAX_WIDTH // len(codes)) for part in codes]
        self._classes = labels.unique()
        rows = self._joined(codes, labels)
        widths = [min(part.shape[1], _MAX_WIDTH // len(codes)) for part in codes] + [len(self._classes)]
        self._release_of = torch.repeat_interleave(torch.tensor(widths)).to(x.device)
        self._noise = rows.new_tensor([each.noise_std for each in view.releases] + [0])[self._release_of]
        self._means = rows.mean(0), x.flatten(1).mean(0)
        self._rows, self._targets = rows - self._means[0], x.flatten(1) - self._means[1]
        self._covariance = (self._rows.T @ self._rows).double() / len(x)
        self._cross = (self._rows.T @ self._targets).double() / len(x)

        self._patterns, self._counts = view.present.unique(dim=0, return_counts=True)
        self._simulated = view.of_records(*self.checks, noise=True)
        self._network: nn.Module | None = None
        self._linear = self._best_linear()
        self._train_network()

    def __call__(self, view: View) -> Tensor:
        """Guesses for a view through the same encoders."""
        rows = self._joined([release.values.flatten(1) for release in view.releases], view.labels)
        guesses = rows.new_zeros(len(rows), self._targets.shape[1])
        for pattern, linear in zip(self._patterns, self._linear, strict=True):
            own = (view.present == pattern).all(1)
            guesses[own] = (rows[own] - self._means[0])[:, linear.columns] @ linear.weight
        if self._network:
            with torch.no_grad():
                inputs = torch.cat([guesses @ self._reader, rows[:, -len(self._classes) :], view.present], 1)
                correction = self._network(inputs) * self._unit
            guesses += correction if self._writer is None else correction @ self._writer.T
        return view.prior.clamped((guesses + self._means[1]).view(-1, *view.prior.x.shape[1:]))

    def errors(self) -> Tensor:
        return self.checks[0] - self(self._simulated)

    def _joined(self, codes: list[Tensor], labels: Tensor) -> Tensor:
        reduced = (
            part if basis is None else part @ basis for part, basis in zip(codes, self._bases, strict=True)
        )
        return torch.cat([*reduced, labels[:, None] == self._classes], dim=1)

    def _best_linear(self) -> list[_Linear]:
        """Wiener filters, with the ridge that does best on the checks."""
        best: tuple[float, list[_Linear]] = torch.inf, []
        for ridge in _RIDGES:
            self._linear = [self._solve(pattern, ridge) for pattern in self._patterns]
            error = float(self.errors().square().mean())
            if error > 1.02 * best[0]:
                break
            best = min(best, (error, self._linear), key=lambda found: found[0])
        return best[1]

    def _solve(self, pattern: Tensor, ridge: float) -> _Linear:
        columns = torch.cat([pattern, pattern.new_ones(1)])[self._release_of].nonzero()[:, 0]
        matrix, variances = self._covariance[columns][:, columns], self._covariance.diagonal()
        typical = variances.new_zeros(len(pattern) + 1).scatter_reduce(
            0, self._release_of, variances, "mean", include_self=False
        )
        matrix.diagonal().add_((self._noise**2 + ridge * typical[self._release_of] + 1e-20)[columns])
        return _Linear(columns, torch.linalg.solve(matrix, self._cross[columns]).float())

    def _train_network(self) -> None:
        """It reads the linear estimate's main components, with new noise in each step."""
        spread, rows = self._view.prior.spread, self._rows
        self._reader = (spread.directions / (spread.stds * spread.stds[0]).sqrt()[:, None])[:_INPUTS].T
        self._writer = spread.directions.T if self._targets.shape[1] > _OUTPUTS else None
        self._unit = float((errors := self.errors()).square().mean().sqrt()) + 1e-12
        targets = self._targets if self._writer is None else self._targets @ self._writer
        reads = [linear.weight @ self._reader for linear in self._linear]
        writes = [
            each.weight if self._writer is None else each.weight @ self._writer for each in self._linear
        ]
        classes = slice(-len(self._classes), None)

        width = self._reader.shape[1] + len(self._classes) + self._patterns.shape[1]
        network = _network(width, targets.shape[1]).to(rows.device)
        least, kept = float(errors.square().mean()), None
        # Wide releases make a step dear, and get fewer.
        most = _STEPS[1] * min(1, _WIDE / rows.shape[1])
        steps = max(10, round(self._view.effort * max(min(_EPOCHS * len(rows) / _BATCH, most), _STEPS[0])))
        optimizer = torch.optim.AdamW(network.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps, pct_start=0.15)
        self._network = network
        for step, which in enumerate(self._counts.float().multinomial(steps, replacement=True).tolist(), 1):
            chosen = torch.randint(len(rows), (_BATCH,))
            batch = rows[chosen]
            noised = (batch + self._noise * torch.randn_like(batch))[:, self._linear[which].columns]
            known = batch[:, classes] + self._means[0][classes], self._patterns[which].expand(_BATCH, -1)
            wanted = (targets[chosen] - noised @ writes[which]) / self._unit
            nn.functional.mse_loss(network(torch.cat([noised @ reads[which], *known], 1)), wanted).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if (steps - step) % (steps // 8) == 0 and (error := float(self.errors().square().mean())) < least:
                least, kept = error, copy.deepcopy(network)
        self._network = kept


def _basis(codes: Tensor, width: int) -> Tensor | None:
    """Orthonormal columns, so the noise stays as it was. Columns past the records' rank are zero."""
    if codes.shape[1] <= width:
        return None
    basis = torch.pca_lowrank(codes, min(width, len(codes)), niter=1)[2]
    return nn.functional.pad(basis, (0, width - basis.shape[1]))


def _network(inputs: int, outputs: int) -> nn.Module:
    hidden = 512 if outputs > 128 else 192
    last = nn.Linear(hidden, outputs)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, hidden), nn.GELU(), last)
