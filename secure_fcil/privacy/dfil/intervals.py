"""Confidence intervals for traces that hold for every Jacobian, and are narrow when its rank is high.

Let A = J J^T, T = tr A, F = tr A^2 and g_i = J^T v_i for m standard normal probes v_i. The mean Q of the
|g_i|^2 is a weighted sum of chi-squared values. By the Laurent-Massart inequalities, and as no eigenvalue
exceeds sqrt(F), each of these fails with probability at most exp(-c):

    T <= Q + 2 sqrt(F c / m)        T >= Q - 2 sqrt(F c / m) - 2 sqrt(F) c / m

F is bounded from the same probes. Split a block into halves of h probes, and let S be the sum of
(g_i . g_j)^2 over i in one half and j in the other. At rank one, S / F is a product of two independent
chi-squared values X of h degrees. At any other rank each factor is a weighted mean of such values, so by
Jensen's inequality E (S / F)^-p <= (E X^-p)^2 for 0 < p < h / 2. Markov's inequality then bounds F.

A sample variance would not do: when the probes happen to miss a large direction, it is small as well.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from scipy.special import gammaln
from torch import Tensor

from secure_fcil.privacy.dfil.jacobians import BLOCK, Jacobians, Linearised
from secure_fcil.privacy.dfil.traces import probe, squared_norms, sum_of_squares

_HALF = BLOCK // 2
_POWERS = np.linspace(0, _HALF / 2, 200)[1:-1]
_LOG_MOMENTS = 2 * (gammaln(_HALF / 2 - _POWERS) - gammaln(_HALF / 2) - _POWERS * math.log(2))
_FIRST_BLOCKS = 2  # Fewer probes cannot rule out a large direction that they missed.
_NARROW = 256  # With fewer inputs or outputs, the rank is too low for probes to settle much.
_ROUNDING = 1e-3  # Allowed for the encoder's own arithmetic.

Unsettled = Callable[[Tensor, Tensor], Tensor]
"""Given the lower and upper bounds of a batch, a mask of the records that need narrower ones."""


def trace_intervals(jacobians: Jacobians, unsettled: Unsettled, *, risk: float) -> tuple[Tensor, Tensor]:
    """Lower and upper bounds that all hold except with probability `risk`, narrowed until none is unsettled.

    A record that has once settled is left alone. One whose probes would cost over a third as much as its
    exact trace gets that instead.
    """
    lower = torch.zeros(len(jacobians), dtype=torch.float64)
    upper = torch.full_like(lower, math.inf)
    sums = torch.zeros(len(jacobians), 2, dtype=torch.float64)
    records = torch.arange(len(jacobians))
    look, done, blocks = 1, 0, _FIRST_BLOCKS
    exact_cost = min(jacobians.inputs, jacobians.outputs)
    while len(records) and exact_cost >= max(_NARROW, 3 * blocks * BLOCK):
        found = jacobians.measure(partial(_probe_blocks, blocks=blocks - done), records)
        sums[records] += torch.stack([found[..., 0].sum(1), found[..., 1].log().sum(1)], dim=1)
        # Three inequalities for each record and look, and the shares 1 / (look (look + 1)) add up to 1.
        low, high = _interval(sums[records] / blocks, blocks, risk / (3 * len(lower) * look * (look + 1)))
        lower[records] = lower[records].maximum(low * (1 - _ROUNDING))
        upper[records] = upper[records].minimum(high * (1 + _ROUNDING))
        records = records[unsettled(lower, upper)[records]]
        look, done, blocks = look + 1, blocks, blocks + max(1, blocks // 3)
    if len(records):
        exact = jacobians.measure(sum_of_squares, records)
        lower[records], upper[records] = exact * (1 - _ROUNDING), exact * (1 + _ROUNDING)
    return lower, upper


def _probe_blocks(graph: Linearised, blocks: int) -> Tensor:
    """Q and sqrt(S) of each new block, of shape [records, blocks, 2]."""
    found = []
    for _ in range(blocks):
        pulled = probe(graph, BLOCK)
        crossed = pulled[:, :_HALF] @ pulled[:, _HALF:].mT
        found.append(torch.stack([squared_norms(pulled).mean(1), torch.linalg.matrix_norm(crossed)], dim=1))
    return torch.stack(found, dim=1)


def _interval(means: Tensor, blocks: int, risk: float) -> tuple[Tensor, Tensor]:
    """The bounds, from the means over blocks of Q and of log sqrt(S). Each inequality gets `risk`."""
    estimate, log_root = means.unbind(1)
    surprise = -math.log(risk)
    # P(mean log(S / F) <= -u) <= exp(blocks (log moment(p) - p u)) for each p; take the p with the least u.
    shortfall = float(np.min((surprise / blocks + _LOG_MOMENTS) / _POWERS))
    root = (log_root + shortfall / 2).exp()
    ratio = surprise / (blocks * BLOCK)
    margin = 2 * root * math.sqrt(ratio)
    return estimate - margin - 2 * root * ratio, estimate + margin
