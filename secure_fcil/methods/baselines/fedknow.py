"""FedKNOW (Luopan et al., 2023): a step is turned so that it does not undo what pruned old models still know.

A client keeps the largest weights of each task, fine-tuned, and no records. It sends only FedAvg's uploads.
"""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from secure_fcil.methods import averaging
from secure_fcil.methods.averaged import Averaged, Step, distillation
from secure_fcil.methods.classifier import Classifier, holding, largest, trainable
from secure_fcil.methods.interface import Exchange, State, entries
from secure_fcil.methods.settings.baselines import FedKnowSettings

_KNOWLEDGE, PLACES = "knowledge", " places"
_RIDGE = 1e-3


def integration(gradient: Tensor, constraints: Tensor, margin: float) -> Tensor:
    """The v of at least `margin` at which gradient + v @ constraints is shortest. Zero without a conflict."""
    from scipy.optimize import nnls

    products = (constraints @ gradient).double().cpu()
    if (products >= 0).all():
        return gradient.new_zeros(len(products))
    rows = constraints.double()
    gram = (rows @ rows.T).cpu() + _RIDGE * torch.eye(len(products))
    root = torch.linalg.cholesky(gram)
    target = torch.linalg.solve_triangular(root, -(products + margin * gram.sum(1))[:, None], upper=False)
    return (torch.from_numpy(nnls(root.T.numpy(), target[:, 0].numpy())[0]) + margin).to(gradient)


class FedKnow(Averaged[FedKnowSettings]):
    Settings = FedKnowSettings
    summary = "Turns each step away from conflicts with pruned old models. Made for a known task id."
    protections = frozenset({"encryption"})
    refusals: ClassVar = {"dp": "it turns each step by the whole batch's gradients, which breaks clipping"}
    keeps_teacher = True

    def closing(self, task: int) -> list[Exchange]:
        return [averaging.silent(_KNOWLEDGE, task, replace(self.training, name=_KNOWLEDGE))]

    def upload(self, step: Step) -> State:
        if step.exchange.name != _KNOWLEDGE:
            return super().upload(step)
        matrices = {name: step.state[name] for name, value in self.initial.items() if value.ndim > 1}
        among = {name: torch.ones_like(value, dtype=torch.bool) for name, value in matrices.items()}
        among["head.weight"][:] = False
        among["head.weight"][self.context.rows(step.task)] = True
        kept = {
            name: largest(value, among[name], self.settings.knowledge) for name, value in matrices.items()
        }
        model = self.network(step.task, step.state | {name: matrices[name] * kept[name] for name in kept})
        step.fit(model, lambda x, y: step.masked_cross_entropy(model(x), y), after_step=holding(model, kept))
        tuned = {name: model.state_dict()[name].cpu() for name in self.initial}
        for name, mask in kept.items():
            tuned[name], tuned[name + PLACES] = tuned[name][mask], mask.flatten().nonzero()[:, 0].int()
        step.local.update({f"task {step.task}.{name}": value for name, value in tuned.items()})
        return averaging.done()

    def _restored(self, task: int, stored: State) -> Classifier:
        for name, shape in self.shapes(task).items():
            if name + PLACES in stored:
                stored[name] = torch.zeros(shape).put_(stored[name + PLACES].long(), stored[name])
        return self.network(task, stored).eval().requires_grad_(False)

    def train(self, model: Classifier, step: Step) -> None:
        context, weights = self.context, list(trainable(model).values())
        stored = {task: entries(step.local, f"task {task}.") for task in range(step.task)}
        old = [(self._restored(task, own), context.rows(task)) for task, own in stored.items() if own]
        teacher = self.teacher(step) if step.task else None

        def gradient(losses: Tensor) -> Tensor:
            parts = torch.autograd.grad(losses.mean(), weights, retain_graph=True, materialize_grads=True)
            return torch.cat([part.flatten() for part in parts])

        def loss(x: Tensor, y: Tensor) -> Tensor:
            losses = step.masked_cross_entropy(logits := model(x), y)
            if teacher is None or not losses.requires_grad:
                return losses
            terms = [distillation(logits[:, rows], pruned(x)[:, rows]) for pruned, rows in old]
            terms.append(distillation(logits, teacher(x)))
            own, constraints = gradient(losses), torch.stack(list(map(gradient, terms)))
            unlike = cosine_similarity(constraints[:-1], own[None]).argsort()[: self.settings.signature_tasks]
            chosen = [*unlike.tolist(), len(old)]
            # The gradient of this sum is the turned one.
            return (
                losses
                + integration(own, constraints[chosen], self.settings.margin) @ torch.stack(terms)[chosen]
            )

        step.fit(model, loss)
