"""FedProK (Gao et al., 2024): feature translation on the clients, prototype fusion in the aggregate step.

Uploads: once a task, the record count and each class's feature sum and count; each round, the weighted
update of the head (in the first task, of a trainable backbone too, which is frozen afterwards).

Departures from the paper, with reasons in docs/methods.md: prototypes are fused before the rounds and by
their counts; a translation starts from the fused prototype; its target is drawn by similarity.
"""

from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from secure_fcil.methods import averaging
from secure_fcil.methods.class_sums import (
    ClassSums,
    add_class_sums,
    class_sum_release,
    class_sum_upload,
    sum_by_class,
)
from secure_fcil.methods.classifier import (
    Classifier,
    grown_head,
    initial_weights,
    train_classifier,
    weight_shapes,
)
from secure_fcil.methods.interface import Exchange, Method, State, Totals
from secure_fcil.methods.settings.training import FedProKSettings
from secure_fcil.privacy.releases import PrivateData, Training

_FUSION = "prototypes"
_SUMS = class_sum_release(share=0.4)
# How strongly a class prefers to borrow the spread of the new class that is most like it.
_SHARPNESS = 20.0


class FedProK(Method[FedProKSettings]):
    Settings = FedProKSettings
    summary = "Replays old classes as new features moved to their fused prototypes."

    @cached_property
    def _head_training(self) -> Training:
        pace = averaging.head_pace(self.context)
        return averaging.training("head", self.settings, pace, self.context, share=0.59)

    @cached_property
    def _backbone_training(self) -> Training:
        return averaging.training("backbone", self.settings, averaging.NETWORK_PACE, self.context, share=0.5)

    def initial_state(self) -> State:
        return initial_weights(self.context)

    def plan(self, task: int) -> list[Exchange]:
        context, count = self.context, self.settings.rounds
        shapes = weight_shapes(initial_weights(context), len(context.arrived(task)))
        head = {name: shapes[name] for name in ("head.weight", "head.bias")}
        from_scratch = task == 0 and not context.backbone.frozen
        return [
            averaging.census(context, task),
            *averaging.rounds(task, shapes, self._backbone_training, count if from_scratch else 0),
            Exchange(_FUSION, task, class_sum_upload(context, task, head["head.weight"][1]), (_SUMS,)),
            *averaging.rounds(task, head, self._head_training, count),
        ]

    def client_step(self, exchange: Exchange, state: State, data: PrivateData, local: State) -> State:
        if exchange.name == averaging.CENSUS:
            return averaging.count_records(data, local)
        if self._backbone_training in exchange.reads:
            return train_classifier(self.context, exchange, self._backbone_training, state, data, local)
        model = Classifier(self.context, exchange.task, state)
        encode = model.features.eval().requires_grad_(False)
        if exchange.name == _FUSION:
            return sum_by_class(data, _SUMS, encode, self.context.curriculum.tasks[exchange.task])
        loss = _TranslationLoss(self, exchange.task, state, model)
        data.fit(self._head_training, model.head, loss, count=float(local["records"]), encode=encode)
        return averaging.weighted_update(exchange, state, model.state_dict(), local)

    def aggregate(self, exchange: Exchange, state: State, totals: Totals) -> State:
        if exchange.name == averaging.CENSUS:
            return {"records": totals["records"], **grown_head(self.context, exchange.task, state)}
        if exchange.name != _FUSION:
            return averaging.averaged(exchange, state, totals)
        known = len(self.context.arrived(exchange.task - 1))
        fused = add_class_sums(self.context, exchange.task, state, totals)
        # A new row starts as the nearest-prototype rule, or out of reach if its class has no records.
        means = ClassSums.of(fused).means()[known:]
        bias = torch.where(means.any(dim=1), -means.square().sum(1), -3.0)
        return fused | {
            "head.weight": torch.cat([state["head.weight"][:known], 2 * means]),
            "head.bias": torch.cat([state["head.bias"][:known], bias]),
        }

    def predictor(self, task: int, state: State) -> nn.Module:
        return Classifier(self.context, task, state)


class _TranslationLoss:
    """Cross-entropy on pseudo-features h + mu_target - mu_own (Eq. 8), with all seen classes weighted alike.

    A record's pseudo-features stay in its row, so DP-SGD clips them together.
    """

    def __init__(self, method: FedProK, task: int, state: State, model: Classifier) -> None:
        context = method.context
        self._model, self._draws = model, method.settings.translations
        self._row_of = context.positions(context.arrived(task))
        self._means = ClassSums.of(state).means().to(context.device)
        present = self._means.any(dim=1)
        sources = context.rows(task)
        directions = normalize(self._means, dim=1)
        similarity = _SHARPNESS * directions[sources] @ directions.T
        # Each seen class has a weight of 1 to divide among the task's classes that have records.
        borrowed = torch.zeros(len(present), len(present), device=context.device)
        borrowed[sources] = similarity.masked_fill(~present[sources, None], -1e4).softmax(0) * present
        self._cumulative = normalize(borrowed, p=1, dim=1).cumsum(1)
        self._weights = borrowed.sum(1) * len(sources) / len(present)

    def __call__(self, features: Tensor, labels: Tensor) -> Tensor:
        own = self._row_of[labels]
        if not self._draws:
            return cross_entropy(self._model.classify(features), own, reduction="none")
        draws = torch.rand(len(own), self._draws, device=own.device)
        targets = torch.searchsorted(self._cumulative[own], draws).clamp(max=len(self._means) - 1)
        moved = (features - self._means[own])[:, None] + self._means[targets]
        losses = cross_entropy(self._model.classify(moved).flatten(0, 1), targets.flatten(), reduction="none")
        return losses.view_as(targets).mean(1) * self._weights[own]
