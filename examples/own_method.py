"""A method and a model from outside the package. Run them with own-method.toml."""

import torch
from torch import nn

from secure_fcil.methods.features import UnitFeatures, one_hot
from secure_fcil.methods.interface import Exchange, Method
from secure_fcil.privacy.releases import Statistic

SUMS = Statistic(name="class sums", share=1.0, clip_norm=1.0, once=True)


def backbone():
    return nn.Sequential(nn.AvgPool2d(2, stride=1), nn.Flatten())


class NearestDirection(Method):
    """Predicts the class whose summed features point most nearly the same way."""

    trains_backbone = False

    def initial_state(self):
        return {"sums": torch.zeros(len(self.context.schema.classes), UnitFeatures(self.context).width)}

    def plan(self, task):
        shape = len(self.context.curriculum.tasks[task]), UnitFeatures(self.context).width
        return [Exchange("sums", task, uploads={"sums": self.context.record_sum(*shape)}, reads=(SUMS,))]

    def client_step(self, exchange, state, data, local):
        encode, classes = UnitFeatures(self.context), self.context.curriculum.tasks[exchange.task]
        return {"sums": data.sum(SUMS, lambda x, y: (one_hot(y, classes), encode(x)))}

    def aggregate(self, exchange, state, totals):
        classes = torch.tensor(self.context.curriculum.tasks[exchange.task])
        return {"sums": state["sums"].index_add(0, classes, totals["sums"].float())}

    def predictor(self, task, state):
        directions = nn.functional.normalize(state["sums"][self.context.arrived(task)], dim=1)
        head = nn.Linear(directions.shape[1], len(directions), bias=False, device=self.context.device)
        head.load_state_dict({"weight": directions})
        return nn.Sequential(UnitFeatures(self.context), head)
