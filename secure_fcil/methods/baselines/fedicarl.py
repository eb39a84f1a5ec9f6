"""iCaRL (Rebuffi et al., 2017): herded exemplars, distillation, and the nearest mean of exemplars.

Uploads: FedAvg's, and once a task the sum of the exemplars' features for each class.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from secure_fcil.methods import exemplars
from secure_fcil.methods.averaged import Step, distillation
from secure_fcil.methods.classifier import Classifier
from secure_fcil.methods.interface import Exchange, State, Totals
from secure_fcil.methods.settings.baselines import IcarlSettings

MEANS = "exemplar means"


class FedIcarl(exemplars.Rehearsing[IcarlSettings]):
    Settings = IcarlSettings
    summary = "Replays herded records, distils, and predicts by the nearest mean of exemplars."
    refusals: ClassVar = {"dp": exemplars.HERDING}

    def closing(self, task: int) -> list[Exchange]:
        sums = self.context.record_sum(*self.shapes(task)["head.weight"])
        return [Exchange(MEANS, task, {MEANS: sums}, (exemplars.CANDIDATES,))]

    def train(self, model: Classifier, step: Step) -> None:
        teacher = self.teacher(step) if step.task else None

        def loss(x: Tensor, y: Tensor, replayed: bool) -> Tensor:
            losses = step.cross_entropy(logits := model(x), y)
            if teacher is None:
                return losses
            return losses + self.settings.distillation_weight * distillation(logits, teacher(x))

        self.fit_with_replay(model, step, loss)

    def upload(self, step: Step) -> State:
        if step.exchange.name != MEANS:
            return super().upload(step)
        self.remember(step)
        model, sums = self.network(step.task, step.state).eval(), torch.zeros_like(step.state["head.weight"])
        if len(labels := step.local[exemplars.LABELS]):
            features = exemplars.in_parts(model.features, step.local[exemplars.VALUES], self.context.device)
            sums.index_add_(0, step.row_of.cpu()[labels], features)
        return {MEANS: sums}

    def combine(self, exchange: Exchange, state: State, totals: Totals) -> State:
        if exchange.name != MEANS:
            return super().combine(exchange, state, totals)
        return {MEANS: normalize(totals[MEANS], dim=1).float()}

    def predictor(self, task: int, state: State) -> nn.Module:
        means = state[MEANS]
        return self.network(task, state | {"head.weight": means, "head.bias": -2.0 * ~means.any(1)})
