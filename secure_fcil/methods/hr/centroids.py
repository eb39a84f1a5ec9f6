"""Places new centroids among fixed old ones, and points the encoder at them."""

import torch
from torch import Tensor

from secure_fcil.models.autoencoders import Autoencoder

_STEPS = 1000
_LONGEST_STEP = 0.05
# The second derivative of a pair's energy r^-12 - 2 r^-6 at its rest distance r = 1.
_STIFFNESS = 72.0
_JITTER = 0.01
_RIDGE = 0.05


def place(old: Tensor, starts: Tensor, *, spacing: float, coulomb: bool = False) -> Tensor:
    """All centroids: `old` as they are, then `starts` after descending the Lennard-Jones energy.

    A pair rests at `spacing`, which is 2^(1/6) sigma. Coulomb's force only repels, so it has no rest: a
    centroid then stops once none is nearer than `spacing`.
    """
    points = torch.cat([old, starts]).double() / spacing
    moving = points[len(old) :]
    # Points that coincide, as classes without records do, would have no direction in which to part.
    moving += _JITTER * torch.randn_like(moving)
    for _ in range(_STEPS if len(moving) else 0):
        distances = torch.cdist(moving, points).clamp(min=1e-3)
        distances.diagonal(len(old)).fill_(torch.inf)
        # Minus the energy's derivative, over the distance.
        if coulomb:
            repulsion = distances**-3 * (distances < 1).any(dim=1, keepdim=True)
        else:
            repulsion = 12 * (distances**-14 - distances**-8)
        step = (repulsion.sum(dim=1, keepdim=True) * moving - repulsion @ points) / (_STIFFNESS * len(points))
        moving += step * (_LONGEST_STEP / step.norm(dim=1, keepdim=True)).clamp(max=1)
    return torch.cat([old, (moving * spacing).to(old.dtype)])


def aligned_weight(model: Autoencoder, means: Tensor, shifts: Tensor) -> Tensor:
    """The encoder's last layer after the least change that moves the codes of `means` by `shifts`."""
    features = model.features(means).double()
    gram = features @ features.T + _RIDGE * torch.eye(len(means), device=means.device)
    return model.mean.weight + (torch.linalg.solve(gram, shifts.double()).T @ features).float()
