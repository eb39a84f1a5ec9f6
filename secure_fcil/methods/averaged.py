"""FedAvg's skeleton, with room for what another method adds: a census, its opening, rounds, its closing."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from secure_fcil.methods import averaging
from secure_fcil.methods.classifier import Classifier, grown_head, initial_weights, weight_shapes
from secure_fcil.methods.interface import Context, Exchange, Method, State, Totals, entries
from secure_fcil.methods.settings.training import TrainingSettings
from secure_fcil.models.backbones import Backbone
from secure_fcil.models.networks import mlp
from secure_fcil.models.seeding import seeded
from secure_fcil.privacy.releases import Loss, PrivateData, Sgd, Training

TEACHER = "teacher."
_OUT_OF_REACH = -1e4
_TEMPERATURE = 2.0


@dataclass(frozen=True)
class Step:
    """What a client has in one exchange."""

    context: Context
    exchange: Exchange
    state: State
    data: PrivateData
    local: State

    @property
    def task(self) -> int:
        return self.exchange.task

    @cached_property
    def row_of(self) -> Tensor:
        """From a label to its row of the head."""
        return self.context.positions(self.context.arrived(self.task))

    @cached_property
    def _other_tasks(self) -> Tensor:
        offsets = torch.full((len(self.context.arrived(self.task)),), _OUT_OF_REACH)
        offsets[self.context.rows(self.task)] = 0
        return offsets.to(self.context.device)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(logits, self.row_of[labels], reduction="none")

    def masked_cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Among the task's own classes, so that it does not push the earlier ones down."""
        return self.cross_entropy(logits + self._other_tasks, labels)

    def fit(self, model: nn.Module, loss: Loss, **options: Any) -> None:
        release = next(each for each in self.exchange.reads if isinstance(each, Training))
        self.data.fit(release, model, loss, count=float(self.local["records"]), **options)


def distillation(logits: Tensor, taught: Tensor) -> Tensor:
    """Each record's cross-entropy with a teacher's softened logits, which are those of the first classes."""
    own = logits[:, : taught.shape[1]]
    return cross_entropy(own / _TEMPERATURE, (taught / _TEMPERATURE).softmax(1), reduction="none")


def with_body(context: Context, hidden: int) -> Context:
    """For methods that need layers to work on: a frozen backbone gets an MLP after it."""
    if not (backbone := context.backbone).frozen:
        return context
    with seeded(context.seed, torch.device("cpu")):
        module = nn.Sequential(copy.deepcopy(backbone.module), *mlp((backbone.features,), hidden).children())
    return replace(context, backbone=Backbone(module, hidden, False, f"{backbone.name} and an MLP"))


class Averaged[S: TrainingSettings](Method[S]):
    """A subclass redefines `train`. For exchanges of its own it extends `upload` and `combine`."""

    training_share: ClassVar[float] = 0.99
    max_gradient_norm: ClassVar[float | None] = 5.0
    keeps_teacher: ClassVar[bool] = False

    def network(self, task: int, state: State) -> Any:
        """The model that is averaged. Its weights are the state's entries of the same names."""
        return Classifier(self.context, task, state)

    def train(self, model: Any, step: Step) -> None:
        step.fit(model, lambda x, y: step.cross_entropy(model(x), y))

    def opening(self, task: int) -> list[Exchange]:
        return []

    def closing(self, task: int) -> list[Exchange]:
        return []

    def begin(self, task: int, state: State) -> State:
        """The entries that change at a task's census. `state` is the one that the last task ended with."""
        kept = {TEACHER + name: state[name] for name in self.initial} if self.keeps_teacher and task else {}
        return kept | grown_head(self.context, task, state)

    def teacher(self, step: Step) -> Any:
        """With `keeps_teacher`, the model that the last task ended with."""
        return self.network(step.task - 1, entries(step.state, TEACHER)).eval().requires_grad_(False)

    def pace(self) -> averaging.Pace:
        return averaging.head_pace(self.context) if self.context.backbone.frozen else averaging.NETWORK_PACE

    @cached_property
    def training(self) -> Training:
        release = averaging.training(
            "training", self.settings, self.pace(), self.context, self.training_share
        )
        return (
            replace(release, max_gradient_norm=self.max_gradient_norm)
            if isinstance(release, Sgd)
            else release
        )

    @cached_property
    def initial(self) -> State:
        with seeded(self.context.seed, self.context.device):
            return initial_weights(self.context, self.network(0, {}))

    def shapes(self, task: int) -> dict[str, tuple[int, ...]]:
        return weight_shapes(self.initial, len(self.context.arrived(task)))

    def rounds(self, task: int) -> list[Exchange]:
        return averaging.rounds(task, self.shapes(task), self.training, self.settings.rounds)

    def initial_state(self) -> State:
        return dict(self.initial)

    def plan(self, task: int) -> list[Exchange]:
        return [
            averaging.census(self.context, task),
            *self.opening(task),
            *self.rounds(task),
            *self.closing(task),
        ]

    def client_step(self, exchange: Exchange, state: State, data: PrivateData, local: State) -> State:
        if exchange.name == averaging.CENSUS:
            return averaging.count_records(data, local)
        return self.upload(Step(self.context, exchange, state, data, local))

    def upload(self, step: Step) -> State:
        """In any exchange but the census."""
        self.train(model := self.network(step.task, step.state), step)
        return averaging.weighted_update(step.exchange, step.state, model.state_dict(), step.local)

    def aggregate(self, exchange: Exchange, state: State, totals: Totals) -> State:
        if exchange.name == averaging.CENSUS:
            return {"records": totals["records"], **self.begin(exchange.task, state)}
        return {} if "done" in exchange.uploads else self.combine(exchange, state, totals)

    def combine(self, exchange: Exchange, state: State, totals: Totals) -> State:
        """In any exchange but the census and silent ones."""
        return averaging.averaged(exchange, state, totals)

    def predictor(self, task: int, state: State) -> nn.Module | None:
        return self.network(task, state)
