"""Ridge regression on frozen, optionally random-expanded features, in one round per task.

Uploads: the Gram matrix of the features, and their sum for each class of the task. Both add over clients
and tasks, so without DP the model is the one that the pooled data would give. Under DP one more exchange,
at the start, sums the features to find the direction that all of them share.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from secure_fcil.errors import ConfigError
from secure_fcil.methods import ridge
from secure_fcil.methods.class_sums import (
    ClassSums,
    add_class_sums,
    class_sum_release,
    class_sum_upload,
    sum_by_class,
)
from secure_fcil.methods.features import UnitFeatures
from secure_fcil.methods.interface import Context, Exchange, Method, State, Totals
from secure_fcil.methods.settings.analytic import MAX_WIDTH, AnalyticSettings
from secure_fcil.privacy.releases import PrivateData, Statistic

_MAX_PROJECTION = 2**27
_DEFAULT_WIDTH = 2048
_MAX_PRIVATE_WIDTH = 1024

_CENTRING = "centring"
_MEAN = Statistic(name="feature sum", share=0.03)
# What is left of the shared direction. Records then spend their sensitivity on what tells them apart.
_KEPT = 0.2


class Analytic(Method[AnalyticSettings]):
    Settings = AnalyticSettings
    summary = "Ridge regression on summed statistics of frozen features. One round a task."
    trains_backbone = False
    aggregator_only = frozenset({"gram", "gram noise", "class sums"})

    def __init__(self, settings: AnalyticSettings, context: Context) -> None:
        self._inputs = inputs = UnitFeatures(context).width
        expanded = settings.random_features
        if expanded is None:
            # Noise grows with the width, so under DP features are only ever made fewer.
            narrowed = _MAX_PRIVATE_WIDTH if inputs > _MAX_PRIVATE_WIDTH else 0
            expanded = narrowed if context.private else _DEFAULT_WIDTH
        super().__init__(settings.model_copy(update={"random_features": expanded}), context)
        self._expanded, self._width = expanded, expanded or inputs
        if self._width > MAX_WIDTH or inputs * expanded > _MAX_PROJECTION:
            raise ConfigError(
                f"The backbone gives {inputs:,} features, too many for method.random_features = {expanded}. "
                "Choose a model.backbone with fewer, or lower data.image_size."
            )
        # The more classes, the fewer records are in each one's sum, and the more of the budget it needs.
        gram_share = 1 / (1 + (context.planned_classes / 5) ** 0.5)
        self._gram = Statistic(name=ridge.GRAM, share=0.97 * gram_share, once=True)
        self._sums = class_sum_release(share=0.97 * (1 - gram_share))

    @cached_property
    def _projection(self) -> Tensor | None:
        if not self._expanded:
            return None
        # NumPy never changes this generator's stream, so a stored model keeps its features.
        stream = np.random.RandomState(divmod(self.context.seed, 2**32))
        values = stream.standard_normal((self._inputs, self._expanded))
        return torch.from_numpy(values).to(self.context.device, torch.float32)

    def encoder(self, state: State) -> nn.Module:
        return _Encoder(UnitFeatures(self.context), self._projection, state.get("centre")).to(
            self.context.device
        )

    def plan(self, task: int) -> list[Exchange]:
        context, width = self.context, self._width
        uploads = {
            ridge.GRAM: context.record_sum(width * (width + 1) // 2),
            **class_sum_upload(context, task, width),
        }
        statistics = Exchange("statistics", task, uploads, (self._gram, self._sums))
        if task == 0 and context.private:
            return [
                Exchange(_CENTRING, task, {"feature sum": context.record_sum(1, width)}, (_MEAN,)),
                statistics,
            ]
        return [statistics]

    def client_step(self, exchange: Exchange, state: State, data: PrivateData, local: State) -> State:
        encode, classes = self.encoder(state).eval(), self.context.curriculum.tasks[exchange.task]
        if exchange.name == _CENTRING:
            return {"feature sum": data.sum(_MEAN, lambda x, y: (x.new_ones(len(x), 1), encode(x)))}
        gram = data.sum(self._gram, lambda x, y: (features := encode(x), features))
        if self.context.private:
            gram = (gram + gram.T) / 2  # Each value off the diagonal was noised twice, independently.
        return {ridge.GRAM: ridge.pack(gram), **sum_by_class(data, self._sums, encode, classes)}

    def aggregate(self, exchange: Exchange, state: State, totals: Totals) -> State:
        if exchange.name == _CENTRING:
            return {"centre": normalize(totals["feature sum"][0], dim=0).float()}
        gram = totals[ridge.GRAM] + state.get("gram", 0)
        sums = add_class_sums(self.context, exchange.task, state, totals)
        variance = state.get("gram noise", torch.zeros(())) + totals.noise_std[self._gram.name] ** 2 / 2
        if self.context.private:
            weights = ridge.solve_noisy(gram, float(variance.sqrt()), ClassSums.of(sums), self.settings.ridge)
        else:
            weights = ridge.solve(gram, ClassSums.of(sums).features, self.settings.ridge)
        return {"gram": gram, "gram noise": variance, "weights": weights.float(), **sums}

    def predictor(self, task: int, state: State) -> nn.Module:
        head = nn.Linear(self._width, len(state["weights"]), bias=False, device=self.context.device)
        head.load_state_dict({"weight": state["weights"]})
        return nn.Sequential(self.encoder(state), head)


class _Encoder(nn.Module):
    projection: Tensor | None
    centre: Tensor | None

    def __init__(self, features: UnitFeatures, projection: Tensor | None, centre: Tensor | None) -> None:
        super().__init__()
        self.features = features
        self.register_buffer("projection", projection)
        self.register_buffer("centre", centre)

    def forward(self, x: Tensor) -> Tensor:
        features = self.features(x)
        if self.projection is not None:
            features = normalize((features @ self.projection).relu(), dim=1)
        if self.centre is not None:
            shared = (features @ self.centre)[:, None] * self.centre
            features = normalize(features - (1 - _KEPT) * shared, dim=1)
        return features
