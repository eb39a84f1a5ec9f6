"""FedSpace (Shenaj et al., 2023): fractal pre-training, noised class prototypes, and a damped average.

Uploads: FedAvg's, and each round the sum and count of each class's features.
"""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from secure_fcil.methods import averaging, class_sums
from secure_fcil.methods.averaged import Averaged, Step
from secure_fcil.methods.classifier import LOGIT_SCALE, Classifier, trainable, trained_weights
from secure_fcil.methods.features import grown
from secure_fcil.methods.interface import Context, Exchange, State, Totals
from secure_fcil.methods.settings.baselines import FedSpaceSettings
from secure_fcil.models.generators import fractals

PROTOTYPES, MET = "prototypes", "classes met"
SUMS = averaging.EXTRA + class_sums.NAME
_RELEASE = replace(class_sums.class_sum_release(share=0), once=False)
_FRACTALS = (50, 20)


class Turning(Classifier):
    """With an output for each class at each quarter turn, after those of the upright classes."""

    def __init__(self, context: Context, task: int, state: State, turns: int) -> None:
        super().__init__(context, task, state)
        sizes = self.head.in_features, self.head.out_features
        self.head_turns = nn.ModuleList(nn.Linear(*sizes, device=context.device) for _ in range(turns - 1))
        self.load_state_dict(state, strict=False)

    def every_turn(self, features: Tensor) -> Tensor:
        return LOGIT_SCALE * torch.cat([head(features) for head in (self.head, *self.head_turns)], dim=1)


def contrast(features: Tensor, rows: Tensor) -> Tensor:
    """The supervised contrastive loss (Khosla et al., 2020) at temperature 1."""
    others = ~torch.eye(len(rows), dtype=torch.bool, device=rows.device)
    chances = (features @ features.T).masked_fill(~others, -1e4).log_softmax(1)
    alike = (rows[:, None] == rows) & others
    return -((chances * alike).sum(1) / alike.sum(1).clamp(min=1)).mean()


class FedSpace(Averaged[FedSpaceSettings]):
    Settings = FedSpaceSettings
    summary = "Replays noised global prototypes, after pre-training on fractals."
    protections = frozenset({"encryption"})
    refusals: ClassVar = {"dp": "its contrastive loss ties a batch's records together, which breaks clipping"}

    @property
    def _learns_images(self) -> bool:
        return len(self.context.input_shape) == 3 and not self.context.backbone.frozen

    def network(self, task: int, state: State) -> Turning:
        turns = self.settings.rotations and self._learns_images and len({*self.context.input_shape[1:]}) == 1
        return Turning(self.context, task, state, 4 if turns else 1)

    def rounds(self, task: int) -> list[Exchange]:
        (sums,) = class_sums.class_sum_upload(
            self.context, task, self.initial["head.weight"].shape[1]
        ).values()
        return [
            replace(each, uploads={**each.uploads, SUMS: sums}, reads=(*each.reads, _RELEASE))
            for each in super().rounds(task)
        ]

    def begin(self, task: int, state: State) -> State:
        prototypes = grown(
            state.get(PROTOTYPES, self.initial["head.weight"]), len(self.context.arrived(task))
        )
        pretrained = self.pretrain(state) if not task and self._learns_images else {}
        return super().begin(task, state) | pretrained | {PROTOTYPES: prototypes}

    @torch.enable_grad()
    def pretrain(self, state: State) -> State:
        context, backbone = (
            self.context,
            {name: state[name] for name in state if name.startswith("features.")},
        )
        model, (x, y) = self.network(0, backbone), fractals(*_FRACTALS, context.input_shape)
        model.head = nn.Linear(model.features.width, _FRACTALS[0], device=context.device)
        optimizer = torch.optim.SGD(trainable(model).values(), self.pace().plain, momentum=0.9)
        for batch in torch.randint(len(y), (self.settings.pretraining_steps, 64)):
            cross_entropy(model(x[batch].to(context.device)), y[batch].to(context.device)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return {name: value for name, value in trained_weights(context, model).items() if name in backbone}

    def upload(self, step: Step) -> State:
        context, model = self.context, self.network(step.task, step.state)
        encode, classes = (
            self.network(step.task, step.state).features.eval(),
            context.curriculum.tasks[step.task],
        )
        sums = class_sums.sum_by_class(step.data, _RELEASE, encode, classes)
        held = torch.zeros(len(context.arrived(step.task)), dtype=torch.bool)
        held[context.rows(step.task)] = class_sums.ClassSums.of(sums).counts > 0.5
        step.local[MET] = grown(step.local.get(MET, held[:0]), len(held)) | held
        self._fit(model, step, held)
        update = averaging.weighted_update(step.exchange, step.state, model.state_dict(), step.local)
        return update | {SUMS: sums[class_sums.NAME]}

    def _fit(self, model: Turning, step: Step, held: Tensor) -> None:
        device, settings, turns = self.context.device, self.settings, 1 + len(model.head_turns)
        prototypes, unmet = step.state[PROTOTYPES].to(device), ~step.local[MET].repeat(turns).to(device)
        absent = (prototypes.any(1) & ~held.to(device)).nonzero()[:, 0]
        # Features have length 1, so a class's variance is what its mean lacks of that.
        radius = ((1 - prototypes[absent].square().sum(1)).clamp(min=0).mean() / prototypes.shape[1]).sqrt()

        def drawn() -> tuple[Tensor, Tensor]:
            rows = absent[torch.randint(len(absent), (settings.batch_size,))] if len(absent) else absent
            return prototypes[rows] + radius * torch.randn_like(prototypes[rows]), rows

        def loss(x: Tensor, y: Tensor) -> Tensor:
            features = model.features(torch.cat([x, *(x.rot90(turn, (2, 3)) for turn in range(1, turns))]))
            targets = torch.cat([step.row_of[y] + turn * len(held) for turn in range(turns)])
            losses = cross_entropy(
                model.every_turn(features).masked_fill(unmet, -1e4), targets, reduction="none"
            )
            noised, rows = drawn()
            apart = contrast(
                torch.cat([features[: len(x)], normalize(noised)]), torch.cat([targets[: len(x)], rows])
            )
            return losses.view(turns, -1).mean(0) + settings.representation_weight * apart

        def replay() -> Tensor:
            noised, rows = drawn()
            return settings.prototype_weight * cross_entropy(model.every_turn(noised), rows)

        step.fit(model, loss, penalty=replay if len(absent) else None)

    def combine(self, exchange: Exchange, state: State, totals: Totals) -> State:
        settings, rows = self.settings, self.context.rows(exchange.task)
        averaged = super().combine(exchange, state, totals)
        means, prototypes = (
            class_sums.ClassSums.of({class_sums.NAME: totals[SUMS]}).means(),
            state[PROTOTYPES].clone(),
        )
        # A class's first mean is taken whole, and one that is absent from the round keeps its prototype.
        rates = torch.where(prototypes[rows].any(1), settings.prototype_rate, 1.0) * means.any(1)
        prototypes[rows] = prototypes[rows].lerp(means, rates[:, None])
        damped = {name: state[name].lerp(value, settings.server_rate) for name, value in averaged.items()}
        return damped | {PROTOTYPES: prototypes}
