"""PILoRA (Guo et al., 2024): an orthogonal LoRA for each task, and prototypes weighted by how well they fit.

Uploads: each round, each client's own changes of the factors and prototypes, and its classes' feature sums.
"""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor, nn

from secure_fcil.methods import averaging, class_sums
from secure_fcil.methods.averaged import Step
from secure_fcil.methods.classifier import LOGIT_SCALE, Classifier
from secure_fcil.methods.interface import Exchange, State, Totals
from secure_fcil.methods.settings.baselines import PiLoraSettings
from secure_fcil.methods.token_models import LowRank, OnTransformer, add_branches
from secure_fcil.privacy.rows import Each

MEANS, PROTOTYPES, EARLIER = "class means", "head.weight", "earlier."
_SUMS = replace(class_sums.class_sum_release(share=0.2), once=False)
_TEMPERATURE = 0.2


class Nearness(nn.Module):
    """Half the negative squared distance from unit features to each row of `weight`."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros_like(like))

    def forward(self, features: Tensor) -> Tensor:
        return features @ self.weight.T - (1 + self.weight.square().sum(1)) / 2


def prototype_weights(prototypes: Tensor, means: Tensor) -> Tensor:
    """[clients, classes], from two of [clients, classes, width]. The mean of no records is 0."""
    distances = torch.cdist(prototypes.transpose(0, 1), means.transpose(0, 1))
    fits = 1 / (distances * means.any(2).T[:, None]).sum(2).clamp(min=1e-12)
    low, high = fits.aminmax(dim=1, keepdim=True)
    return ((fits - low) / (high - low).clamp(min=1e-12) / _TEMPERATURE).softmax(1).T


class PiLora(OnTransformer[PiLoraSettings]):
    Settings = PiLoraSettings
    summary = "An orthogonal LoRA for each task, and class prototypes weighted by their fit."
    protections = frozenset({"dp"})
    refusals: ClassVar = {"encryption": "it weights each client's prototypes by comparing them singly"}
    training_share = 0.79

    @cached_property
    def layers(self) -> list[str]:
        return [f"features.backbone.{name}" for name in self.blocks.projections()[:2]]

    def network(self, task: int, state: State) -> Classifier:
        model = Classifier(self.context, task, {})
        add_branches(model, self.layers, self.blocks.width, self.settings.rank)
        model.set_submodule("head", Nearness(model.head.weight))
        model.load_state_dict(state, strict=False)
        return model

    def rounds(self, task: int) -> list[Exchange]:
        uploads = {name: Each(shape) for name, shape in self.shapes(task).items()} | {averaging.SHARE: Each()}
        uploads[MEANS] = Each((len(self.context.rows(task)), self.initial[PROTOTYPES].shape[1]))
        return [replace(each, uploads=uploads, reads=(*each.reads, _SUMS)) for each in super().rounds(task)]

    def begin(self, task: int, state: State) -> State:
        changes = super().begin(task, state)
        for name in self.layers if task else ():
            down, up = state[f"{name}.down.weight"], state[f"{name}.up.weight"]
            changes[EARLIER + name] = earlier = torch.cat([state.get(EARLIER + name, down[:0]), down])
            changes[f"{name}.old_down"] = earlier.view(-1, *down.shape).sum(0)
            changes[f"{name}.old_up"] = state.get(f"{name}.old_up", 0) + up
            changes[f"{name}.down.weight"] = torch.randn_like(down) / (3 * down.shape[1]) ** 0.5
            changes[f"{name}.up.weight"] = torch.zeros_like(up)
        return changes

    def upload(self, step: Step) -> State:
        settings, model = self.settings, self.network(step.task, step.state)
        downs = {name: each.down.weight for name, each in model.named_modules() if isinstance(each, LowRank)}
        earlier = {
            name: step.state.get(EARLIER + name, down[:0].detach()).to(down) for name, down in downs.items()
        }

        def loss(x: Tensor, y: Tensor) -> Tensor:
            distances = -2 * (logits := model(x)).gather(1, step.row_of[y][:, None])[:, 0] / LOGIT_SCALE
            return step.masked_cross_entropy(logits, y) + settings.compactness_weight * distances

        def penalty() -> Tensor:
            terms = [settings.sparsity_weight * down.abs().sum() for down in downs.values()]
            terms += [
                settings.orthogonality_weight * (earlier[n] @ down.T).abs().sum() for n, down in downs.items()
            ]
            return torch.stack(terms).sum()

        step.fit(model, loss, penalty=penalty)
        classes, trained = self.context.curriculum.tasks[step.task], model.state_dict()
        sums = class_sums.ClassSums.of(
            class_sums.sum_by_class(step.data, _SUMS, model.features.eval(), classes)
        )
        share = torch.tensor(averaging.own_share(step.state, step.local))
        changes = {name: trained[name].cpu() - step.state[name] for name in self.initial}
        return changes | {averaging.SHARE: share, MEANS: sums.means()}

    def combine(self, exchange: Exchange, state: State, totals: Totals) -> State:
        if not (active := [own for own in totals.rows.values() if own[averaging.SHARE] > 0]):
            return {}
        sent = {name: torch.stack([own[name] for own in active]) for name in exchange.uploads}
        shares, rows = sent[averaging.SHARE] / sent[averaging.SHARE].sum(), self.context.rows(exchange.task)
        changes = {name: state[name] + torch.tensordot(shares, sent[name], 1) for name in self.initial}
        own = state[PROTOTYPES][rows] + sent[PROTOTYPES][:, rows]
        changes[PROTOTYPES][rows] = (prototype_weights(own, sent[MEANS])[..., None] * own).sum(0)
        return changes
