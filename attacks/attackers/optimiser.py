"""The one optimiser. An attack is a misfit, a start and, unless it wants none, a Gaussian prior."""

from collections.abc import Callable

import torch
from torch import Tensor

from attacks.attackers.priors import Prior, Spread

Misfit = Callable[[Tensor], Tensor]

# The deviations that are allowed: of a pixel outside [0, 1], and of the logarithm of a length that is held.
_OVERSHOOT, _STRETCH = 0.02, 0.003


def most_probable(
    misfit: Misfit,
    centres: Tensor,
    prior: Prior,
    *,
    steps: float,
    blind: bool,
    spread: Spread | None = None,
    resolution: float = torch.inf,
    jitter: float = 0.0,
) -> Tensor:
    """The most probable inputs under N(centres, spread), where `misfit` is their negative log-likelihood.

    If that is `blind` to their scale, their lengths are held, and estimated afterwards. `resolution` is about
    the error to which it pins a value. `jitter` parts inputs that share a centre.
    """
    spread, lengths = spread or prior.spread, centres.flatten(1).norm(dim=1)
    # The search runs on the prior's standard normal values, which suits a weak misfit. Along directions in
    # which the misfit is far sharper than the prior, steps are shortened. The power is found by trial.
    gains = (1 + (spread.stds / resolution) ** 2) ** -0.15

    def objective(white: Tensor) -> tuple[Tensor, Tensor]:
        along = white.flatten(1) @ spread.directions.T
        wide = (along * (spread.stds * gains - spread.rest)) @ spread.directions
        x = centres + spread.rest * white + wide.view_as(white)
        loss = misfit(x) + (squared(white) - squared(along) + squared(along * gains)) / 2
        if prior.pixels:
            loss = loss + squared(x - x.detach().clamp(0, None if blind else 1)) / (2 * _OVERSHOOT**2)
        # Around a centre near zero, as of standardised columns, there is no length worth holding.
        if blind and prior.pixels:
            loss = loss + squared((x.flatten(1).norm(dim=1) / lengths).log()) / (2 * _STRETCH**2)
        return x, loss

    found = minimise(objective, jitter * torch.randn_like(centres), steps)
    return prior.clamped(prior.rescaled(found) if blind else found)


def minimise(objective: Callable[[Tensor], tuple[Tensor, Tensor]], start: Tensor, steps: float) -> Tensor:
    """L-BFGS from `start`. `objective` gives the inputs that a point stands for, and their loss."""
    point = start.clone().requires_grad_()
    least, best = torch.inf, None
    optimizer = torch.optim.LBFGS(
        [point],
        max_iter=max(2, round(steps)),
        history_size=20,
        tolerance_grad=0,
        tolerance_change=1e-12,
        line_search_fn="strong_wolfe",
    )

    def closure() -> Tensor:
        nonlocal least, best
        x, loss = objective(point)
        (point.grad,) = torch.autograd.grad(loss, point, materialize_grads=True)
        # A line search can end on a step that is not finite, so the best point is kept as it is met.
        if best is None or loss < least:
            least, best = float(loss.detach()), x.detach().clone()
        return loss.detach()

    optimizer.step(closure)
    return start if best is None else best


def squared(values: Tensor) -> Tensor:
    return values.square().sum(dtype=torch.float64)


def of_unknown_noise(residual: Tensor, values: int) -> Tensor:
    """The misfit of a relative squared `residual` over so many values, whose noise level is not known."""
    return values / 2 * (residual.clamp(min=0) + 1e-12).log()
