"""EWC (Kirkpatrick et al., 2017) on each client: weights that mattered are held near where they were.

The Fisher diagonal is of single records, and it and its anchor are fixed at a task's end. Neither is sent.
"""

from functools import cached_property

import torch
from torch import Tensor

from secure_fcil.methods import averaging
from secure_fcil.methods.averaged import Averaged, Step
from secure_fcil.methods.classifier import Classifier, trainable
from secure_fcil.methods.features import grown
from secure_fcil.methods.interface import Exchange, State
from secure_fcil.methods.settings.baselines import EwcSettings
from secure_fcil.privacy.releases import Statistic

FISHER, ANCHOR = "fisher.", "anchor."
_BATCH_VALUES = 2**23


class FedEwc(Averaged[EwcSettings]):
    Settings = EwcSettings
    summary = "Holds the weights that mattered to earlier tasks, by each client's Fisher diagonal."
    training_share = 0.89

    @cached_property
    def _fisher(self) -> Statistic:
        size = max(1, _BATCH_VALUES // max(1, sum(each.numel() for each in self.initial.values())))
        rate = self.settings.fisher_sample_rate
        return Statistic(name="Fisher diagonal", share=0.1, sample_rate=rate, batch_size=min(size, 256))

    def closing(self, task: int) -> list[Exchange]:
        return [averaging.silent(self._fisher.name, task, self._fisher)]

    def penalty(self, model: Classifier, local: State) -> Tensor:
        terms = []
        for name, weight in trainable(model).items():
            fisher, anchor = (local[part + name].to(weight.device) for part in (FISHER, ANCHOR))
            # The head has grown since.
            old = weight[: len(anchor)] if name.startswith("head") else weight
            terms.append((fisher * (old - anchor).square()).sum())
        return self.settings.fisher_weight / 2 * torch.stack(terms).sum()

    def train(self, model: Classifier, step: Step) -> None:
        penalty = (lambda: self.penalty(model, step.local)) if FISHER + "head.bias" in step.local else None
        step.fit(model, lambda x, y: step.masked_cross_entropy(model(x), y), penalty=penalty)

    def upload(self, step: Step) -> State:
        if step.exchange.name != self._fisher.name:
            return super().upload(step)
        model, local = self.network(step.task, step.state).eval(), step.local
        weights = {name: weight.detach() for name, weight in trainable(model).items()}

        def loss(weights: State, x: Tensor, y: Tensor) -> Tensor:
            logits = torch.func.functional_call(model, weights, x[None])
            return step.masked_cross_entropy(logits, y[None])[0]

        def squares(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            gradients = torch.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, y).values()
            return x.new_ones(len(x), 1), torch.cat(
                [each.reshape(len(x), -1) for each in gradients], 1
            ).square_()

        records = max(1.0, self._fisher.sample_rate * float(local["records"]))
        diagonal = (
            (step.data.sum(self._fisher, squares)[0] / records).clamp(0, self.settings.fisher_cap).float()
        )
        old = len(self.context.arrived(step.task - 1)) / len(self.context.arrived(step.task))
        parts = diagonal.split([weight.numel() for weight in weights.values()])
        for (name, weight), part in zip(weights.items(), parts, strict=True):
            new = part.view(weight.shape)
            if (before := local.get(FISHER + name)) is not None:
                new = torch.lerp(new, grown(before, len(new)) if name.startswith("head") else before, old)
            local[FISHER + name], local[ANCHOR + name] = new, step.state[name]
        return averaging.done()
