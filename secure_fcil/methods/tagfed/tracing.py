"""Traceable task learning: which of a client's weights belong to which task.

A task uses its own weights as last trained, and earlier tasks' as first learned, through a mask of its own.
Nothing that it uses is written by another task, so no training can disturb it.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call

from secure_fcil.methods.interface import State
from secure_fcil.methods.tagfed.network import Network

FREE = 0
_MASK_START, _MASK_THRESHOLD = 0.01, 0.005
_MAX_GRADIENT_NORM = 1.0


class SubNetwork:
    """One task's part of a client's `local` state. Tags count from 1, in order of arrival.

    `network` starts as the initial model, and `load` turns it into this task's. Without `tracing`, every
    task trains all of the one network, and owns only its head.
    """

    def __init__(self, network: Network, local: State, tag: int, *, tracing: bool) -> None:
        self.network, self._local, self._tag, self._tracing = network, local, tag, tracing
        self._traced = network.shared() if tracing else []

    @property
    def begun(self) -> bool:
        return self._key("classifier.head.bias") in self._local

    def begin(self) -> None:
        """Tag all free weights as this task's, at their initial values."""
        local = self._local
        for name, value in self.network.changeable().items():
            initial = value.cpu().clone()
            if name not in self._traced:
                local.setdefault(self._key(name), initial)
                continue
            owner = local.get(f"owner/{name}", torch.full_like(initial, FREE, dtype=torch.int16))
            for copy in ("base", "latest"):
                local[f"{copy}/{name}"] = initial.where(owner == FREE, local.get(f"{copy}/{name}", 0.0))
            local[f"owner/{name}"] = owner.masked_fill(owner == FREE, self._tag)
            local[f"mask/{self._tag}/{name}"] = torch.full_like(initial, _MASK_START)

    def prune(self, progress: float, capacity: int) -> None:
        """Free each layer's smallest weights on a cubic ramp, until the tasks to come have as many each."""
        for name in self._traced:
            owner = self._local[f"owner/{name}"].flatten().clone()
            own = (owner == self._tag).nonzero().flatten()
            room = len(own) + int((owner == FREE).sum())
            share = -(-room // (capacity - self._tag + 1))
            kept = share + round((room - share) * (1 - progress) ** 3)
            weights = self._local[f"latest/{name}"]
            owner[own[weights.flatten()[own].abs().argsort(descending=True, stable=True)[kept:]]] = FREE
            self._local[f"owner/{name}"] = owner.view_as(weights)

    def load(self) -> Network:
        weights = {name: self._local[self._key(name)] for name in self.network.changeable()}
        for name, (own, earlier, mask) in self.parts().items():
            weights[name] = weights[name].where(own, earlier * (mask > _MASK_THRESHOLD))
        self.network.load_state_dict(weights, strict=False)
        return self.network

    def parts(self) -> dict[str, tuple[Tensor, Tensor, Tensor]]:
        """For each traced weight: where it is this task's, the earlier tasks' values, and the real mask."""
        parts = {}
        for name in self._traced:
            owner = self._local[f"owner/{name}"]
            earlier = self._local[f"base/{name}"] * ((owner != FREE) & (owner < self._tag))
            parts[name] = owner == self._tag, earlier, self._local[f"mask/{self._tag}/{name}"]
        return parts

    def store(self, masks: State, *, first_visit: bool) -> None:
        """Keep what training made of `network`. A revisit leaves the base copy alone."""
        local = self._local
        for name, value in self.network.changeable().items():
            trained = value.cpu().clone()
            if name not in self._traced:
                local[self._key(name)] = trained
                continue
            own = local[f"owner/{name}"] == self._tag
            for copy in ("base", "latest") if first_visit else ("latest",):
                local[f"{copy}/{name}"] = trained.where(own, local[f"{copy}/{name}"])
            local[f"mask/{self._tag}/{name}"] = masks[name].detach().cpu().clone()

    def _key(self, name: str) -> str:
        own = name not in self._traced if self._tracing else name.startswith("classifier.head.")
        return f"task/{self._tag}/{name}" if own else f"latest/{name}"


class Trainee(nn.Module):
    """Runs `objective`, whose `network` is `sub`'s, so that gradients reach only what the task owns.

    A step of plain SGD moves the masks by about `mask_step` times its learning rate.
    """

    def __init__(self, sub: SubNetwork, objective: nn.Module, mask_step: float) -> None:
        super().__init__()
        self.objective, self._network = objective, sub.network
        device = next(sub.network.parameters()).device
        parts = {name: [part.to(device) for part in found] for name, found in sub.parts().items()}
        self._fixed = {name: (own.float(), earlier) for name, (own, earlier, _) in parts.items()}
        self.masks: State = {name: mask.clone() for name, (_, _, mask) in parts.items()}
        learned = {
            name: nn.Parameter(mask)
            for name, mask in self.masks.items()
            if mask_step and self._fixed[name][1].any()
        }
        self.masks |= learned
        self._learned = nn.ParameterList(learned.values())
        for mask in learned.values():
            mask.register_hook(partial(_rescaled, size=mask_step))
        for weight in sub.network.parameters():
            if weight.requires_grad:
                weight.register_hook(_clipped)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        weights = {}
        for name, (own, earlier) in self._fixed.items():
            mask = self.masks[name]
            # Straight through: a step function forwards, the identity backwards.
            chosen = (mask - mask.detach()) + (mask > _MASK_THRESHOLD)
            weights[f"network.{name}"] = self._network.get_parameter(name) * own + earlier * chosen
        return functional_call(self.objective, weights, (x, labels))


def _rescaled(gradient: Tensor, size: float) -> Tensor:
    """A mask's gradient is as small as the weights under it, so it is normalised, as Adam would."""
    return gradient * (size / (gradient.square().mean().sqrt() + 1e-8))


def _clipped(gradient: Tensor) -> Tensor:
    """Pruning and a new teacher both jolt the loss."""
    return gradient * (_MAX_GRADIENT_NORM / gradient.norm().clamp(min=_MAX_GRADIENT_NORM))
