"""Gradient matching (Zhu et al., 2019; Geiping et al., 2020), with the labels recovered first.

An update of several steps is taken for one gradient at the weights that it started from.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from scipy.optimize import nnls
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cosine_similarity, normalize

from attacks.attackers.optimiser import most_probable, of_unknown_noise, squared
from attacks.attackers.priors import Prior
from attacks.attackers.view import Function, same_draws
from secure_fcil.privacy.releases import Loss

_STEPS = 400
_PER_CLASS, _FEW = 32, 8
_JITTER = 0.3
_TRIALS, _TRIAL_EFFORT = 3, 0.03


@dataclass(frozen=True)
class Objective:
    """What a client descends: `loss` of its records, plus a term whose gradient is `constant`."""

    parameters: Sequence[Tensor]
    loss: Loss
    encode: Function
    classes: Sequence[int]
    constant: Tensor | float = 0.0

    def gradient(self, x: Tensor, labels: Tensor) -> Tensor:
        # The fused kernels of attention have no second derivative.
        with same_draws(x), sdpa_kernel(SDPBackend.MATH):
            loss = self.loss(self.encode(x), labels).mean()
        return flat_gradient(loss, self.parameters, graph=x.requires_grad) + self.constant


def flat_gradient(loss: Tensor, parameters: Sequence[Tensor], *, graph: bool = False) -> Tensor:
    parts = torch.autograd.grad(loss, parameters, create_graph=graph, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


class LabelReader:
    """Reads labels off the weight that shows them alike for all inputs: the head's bias, if there is one."""

    def __init__(self, objective: Objective, prior: Prior) -> None:
        self._objective, self._prior = objective, prior
        self._classes = torch.tensor(objective.classes, device=prior.x.device)
        each = [label.expand(_PER_CLASS) for label in self._classes]

        def effects() -> tuple[Tensor, ...]:
            """How each label changes the gradient of the same few inputs, by weight."""
            x = prior.draws(self._classes[torch.randint(len(each), (_FEW,))])
            gradients = torch.stack([objective.gradient(x, labels[:_FEW]) for labels in each])
            return (gradients - gradients.mean(0)).split(sizes, dim=1)

        sizes = [weight.numel() for weight in objective.parameters]
        first, second = effects(), effects()
        alike = [cosine_similarity(a.flatten(), b.flatten(), 0) for a, b in zip(first, second, strict=True)]
        best = int(torch.stack(alike).argmax())
        self._part = slice(sum(sizes[:best]), sum(sizes[: best + 1]))
        self._effects = normalize(first[best] + second[best], dim=1)
        self._typical = torch.stack(
            [objective.gradient(prior.draws(y), y)[self._part] for y in each]
        ).double()

    def __call__(self, gradient: Tensor, count: int) -> Tensor:
        if count > 1:
            return self._classes[_mix(self._typical, gradient[self._part], count)]

        def fit(label: Tensor) -> float:
            x = matching_inputs(self._objective, gradient, label, self._prior, _TRIAL_EFFORT)
            return float(cosine_similarity(self._objective.gradient(x, label), gradient, 0))

        # No weight need show a label clearly, as under HR's loss, so the likeliest are tried briefly.
        ranked = (self._effects @ gradient[self._part]).argsort(descending=True)
        return max(self._classes[ranked[:_TRIALS]].split(1), key=fit)


def _mix(typical: Tensor, gradient: Tensor, count: int) -> Tensor:
    """The mix of the classes' `typical` gradients that is nearest to `gradient`, as `count` classes."""
    # The same least squares, with one equation for each class.
    values, vectors = torch.linalg.eigh(typical @ typical.T)
    roots = values.clamp(min=1e-6 * float(values[-1]) + 1e-30).sqrt()
    scaled = normalize(vectors.T @ (typical @ gradient.double()) / roots, dim=0)
    shares = (
        torch.from_numpy(nnls((roots[:, None] * vectors.T).cpu().numpy(), scaled.cpu().numpy())[0]) + 1e-30
    )
    # Highest averages, as seats are dealt to parties.
    seats = (shares[:, None] / (torch.arange(count) + 0.5)).flatten().topk(count).indices // count
    return seats.sort().values


def evening_weights(objective: Objective, prior: Prior) -> Tensor:
    """One over each value's usual size in a gradient. Small values then count, and so would noise."""
    labels = torch.tensor(objective.classes, device=prior.x.device).repeat(_PER_CLASS)[: 2 * _PER_CLASS]
    squares = sum(normalize(objective.gradient(prior.draws(y), y), dim=0) ** 2 for y in labels.split(1))
    sizes = torch.as_tensor(squares).sqrt()
    return 1 / (sizes + 0.05 * sizes.mean() + 1e-20)


def matching_inputs(
    objective: Objective,
    gradient: Tensor,
    labels: Tensor,
    prior: Prior,
    effort: float,
    weights: Tensor | float = 1.0,
) -> Tensor:
    """Inputs with this direction of gradient. Learning rates and clipping change only its length."""
    target, centres = normalize(gradient * weights, dim=0), prior.centres(labels)

    def misfit(x: Tensor) -> Tensor:
        residual = squared(normalize(objective.gradient(x, labels) * weights, dim=0) - target)
        return of_unknown_noise(residual, min(len(target), 64 * x.numel()))

    blind, jitter = prior.hides_scale(lambda x: _each(objective, x, labels[:1])), _JITTER * (len(labels) > 1)
    steps, resolution = effort * _STEPS, prior.spread.rest
    return most_probable(
        misfit, centres, prior, steps=steps, blind=blind, resolution=resolution, jitter=jitter
    )


@torch.enable_grad()
def _each(objective: Objective, x: Tensor, label: Tensor) -> Tensor:
    return normalize(torch.stack([objective.gradient(record, label) for record in x.split(1)]), dim=1)
