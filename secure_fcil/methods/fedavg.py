"""FedAvg (McMahan et al., 2017), with a head that grows. Nothing in it guards against forgetting.

Uploads: once a task, the record count; each round, the weight update times the client's share of records.
"""

from functools import cached_property

from torch import nn

from secure_fcil.methods import averaging
from secure_fcil.methods.classifier import (
    Classifier,
    grown_head,
    initial_weights,
    train_classifier,
    weight_shapes,
)
from secure_fcil.methods.interface import Exchange, Method, State, Totals
from secure_fcil.methods.settings.training import TrainingSettings
from secure_fcil.privacy.releases import PrivateData, Training


class FedAvg(Method[TrainingSettings]):
    Settings = TrainingSettings
    summary = "Averages locally trained weights. The baseline that forgets."

    @cached_property
    def _training(self) -> Training:
        pace = averaging.head_pace(self.context) if self.context.backbone.frozen else averaging.NETWORK_PACE
        return averaging.training("training", self.settings, pace, self.context, share=0.99)

    def initial_state(self) -> State:
        return initial_weights(self.context)

    def plan(self, task: int) -> list[Exchange]:
        shapes = weight_shapes(self.initial_state(), len(self.context.arrived(task)))
        return [
            averaging.census(self.context, task),
            *averaging.rounds(task, shapes, self._training, self.settings.rounds),
        ]

    def client_step(self, exchange: Exchange, state: State, data: PrivateData, local: State) -> State:
        if exchange.name == averaging.CENSUS:
            return averaging.count_records(data, local)
        return train_classifier(self.context, exchange, self._training, state, data, local)

    def aggregate(self, exchange: Exchange, state: State, totals: Totals) -> State:
        if exchange.name == averaging.CENSUS:
            return {"records": totals["records"], **grown_head(self.context, exchange.task, state)}
        return averaging.averaged(exchange, state, totals)

    def predictor(self, task: int, state: State) -> nn.Module:
        return Classifier(self.context, task, state)
