"""What theory promises about reconstruction from encodings. Errors are mean squares per input value."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attacks.attackers.view import View

_MAX_JACOBIAN = 2**24


def unbiased_bound(dfil: float) -> float:
    """TagFed's Theorem 7.1 (Cramér and Rao), per dimension. `dfil` is the total over a record's releases."""
    return 1 / dfil


def van_trees_bound(dfil: float, prior_std: float) -> float:
    """For any attacker, on average over inputs that are N(0, prior_std^2 I) or have been smoothed by that."""
    return 1 / (dfil + 1 / prior_std**2)


def beside(views: Sequence[View], dfil: float | None, prior_std: float) -> dict[str, Any]:
    """The fields of a result. Without noise there is no bound."""
    widest = max(views, key=lambda view: int(_widths(view).max()))
    fields: dict[str, Any] = {"unbiased_exists": unbiased_exists(widest)}
    if dfil:
        fields |= {"dfil": dfil, "bound_unbiased": unbiased_bound(dfil)}
        fields |= {"prior_std": prior_std, "bound_van_trees": van_trees_bound(dfil, prior_std)}
    return fields


def _widths(view: View) -> Tensor:
    """How many values there are of each victim."""
    return (view.present.cpu() * torch.tensor([each.values[0].numel() for each in view.releases])).sum(1)


def unbiased_exists(view: View) -> bool | None:
    """Whether the releases of some victim have a Jacobian of full rank. None if it is too large to check.

    It is taken at an auxiliary record: the rank of a smooth function is the same almost everywhere.
    """
    widths = _widths(view)
    most, x = int(widths.argmax()), view.prior.x[:1]
    if widths[most] < x.numel():
        return False
    if widths[most] * x.numel() > _MAX_JACOBIAN:
        return None

    def outputs(x: Tensor) -> Tensor:
        return torch.cat([each.encoder(x).flatten() for each in view.releases if each.present[most]])

    jacobian = torch.autograd.functional.jacobian(outputs, x).flatten(1).double()
    values = torch.linalg.eigvalsh(jacobian.T @ jacobian)
    return bool(values[0] > torch.finfo(x.dtype).eps ** 2 * values[-1])
