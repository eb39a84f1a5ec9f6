"""Finds the public functions behind an upload, by running the method's step on a handle without records."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from attacks.attackers.updates import Objective, flat_gradient
from attacks.attackers.view import Function
from attacks.finished import FinishedRun
from secure_fcil.errors import ConfigError
from secure_fcil.methods import class_sums
from secure_fcil.methods.interface import State, entries
from secure_fcil.models.backbones import made_up_inputs
from secure_fcil.privacy.releases import Count, Encoded, Encodings, Factors, Loss, Statistic, Training

_PENALTY_DRAWS = 8


@dataclass(frozen=True)
class _Fit:
    """Training is replaced by adding a random mark to each weight, which then shows where it is uploaded."""

    weights: list[Tensor]
    starts: list[Tensor]
    marks: list[Tensor]
    loss: Loss
    penalty: Callable[[], Tensor] | None
    encode: Function


class _Replay:
    dfil: float | None = None

    def __init__(self, run: FinishedRun, client: str, index: int, specimen: State) -> None:
        program = run.experiment.program
        exchange, context = program.exchanges[index], program.context
        self.client, self.classes = program.clients.index(client), context.curriculum.tasks[exchange.task]
        self.label = torch.tensor(self.classes[:1], device=context.device)
        self._input = made_up_inputs(context.input_shape, 1).to(context.device)
        self.statistics: dict[str, Factors] = {}
        self.fits: list[_Fit] = []
        with program.computing(index, client):
            self.uploads = program.method.client_step(
                exchange, entries(specimen, "state/"), self, entries(specimen, "local/")
            )

    def rows(self, release: Encodings, encoder: Function) -> Encoded:
        return Encoded(encoder(self._input).detach().cpu()[:0], self.label.cpu()[:0], 0.0)

    def retain(self, kept: Tensor, values: Tensor | None = None) -> None:
        pass

    def count(self, release: Count) -> float:
        return 1.0

    def noise_std(self, release: Statistic) -> float:
        return 0.0

    @torch.no_grad()
    def sum(self, release: Statistic, factors: Factors) -> Tensor:
        self.statistics[release.name] = factors
        left, right = factors(self._input, self.label)
        return (left.T @ right).double().cpu()

    @torch.no_grad()
    def fit(
        self,
        release: Training,
        model: nn.Module,
        loss: Loss,
        *,
        count: float,
        penalty: Callable[[], Tensor] | None = None,
        encode: Function | None = None,
        after_step: Callable[[], None] | None = None,
    ) -> None:
        weights: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
        starts, marks = [weight.clone() for weight in weights], list(map(torch.randn_like, weights))
        for weight, mark in zip(weights, marks, strict=True):
            weight.add_(mark)
        self.fits.append(_Fit(weights, starts, marks, loss, penalty, encode or nn.Identity()))


def summed_features(run: FinishedRun, client: str, index: int, specimen: State) -> Function:
    """From inputs to the features whose class sums this exchange uploads."""
    replay = _Replay(run, client, index, specimen)
    factors = next(each for name, each in replay.statistics.items() if name.startswith(class_sums.NAME))
    return run.from_inputs(lambda x: factors(x, replay.label.expand(len(x)))[1][:, :-1])


def descended(
    run: FinishedRun, client: str, index: int, specimen: State, uploads: State
) -> tuple[Objective, Tensor]:
    """What the client descended in this exchange, and the direction of the gradient that `uploads` shows."""
    replay = _Replay(run, client, index, specimen)
    fit, weights, changes = replay.fits[0], [], []
    parts = list(
        zip(_parts(replay.uploads), _parts({name: uploads[name] for name in replay.uploads}), strict=True)
    )
    for weight, start, mark in zip(fit.weights, fit.starts, fit.marks, strict=True):
        weight.data.copy_(start)
        mark = mark.flatten().cpu()
        for marked, real in parts:
            if len(marked) != len(mark) or marked.count_nonzero() < 2:
                continue
            # A method may send only some of a weight's values.
            if cosine_similarity(marked, sent := mark * (marked != 0), 0).abs() > 0.9999:
                weights.append(weight)
                changes.append(real * (sent @ sent) / (marked @ sent))
                break
    if not weights:
        name = run.experiment.program.config.method.name
        raise ConfigError(f"{name} uploads no change of its weights, so there is no gradient to match.")
    objective = Objective(weights, fit.loss, run.from_inputs(fit.encode), replay.classes)
    if penalty := fit.penalty:
        draws = [flat_gradient(penalty(), weights) for _ in range(_PENALTY_DRAWS)]
        objective = replace(objective, constant=torch.stack(draws).mean(0))
    return objective, -torch.cat(changes).to(weights[0])


def _parts(uploads: State) -> Iterator[Tensor]:
    """Each upload, and each row of one, since a method may stack its layers."""
    for value in uploads.values():
        values = value.detach().float().cpu()
        yield values.flatten()
        yield from values if values.ndim == 2 else ()
