"""Epsilon from a history of Gaussian mechanisms, by Opacus's accountants (add or remove one record)."""

import math
import warnings
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from secure_fcil.errors import PrivacyError


class Mechanism(NamedTuple):
    """Gaussian noise of `noise_multiplier` times the sensitivity, on a Poisson sample."""

    noise_multiplier: float
    sample_rate: float


History = Counter[Mechanism]
"""How often each mechanism has run on a record. `a <= b` says that b includes all of a."""

# Opacus's default orders end at 63, which puts a floor of 0.1 under epsilon.
_ORDERS = [1.1, 1.25, 1.5, 1.75, 2, 2.5, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 128, 256, 512, 1024]
_RELATIVE_SLACK = 0.002
_MAX_GRID = 2**19
# The numerical accountant takes exp() of losses up to a few times epsilon.
_MAX_NUMERICAL_EPSILON = 250


def epsilon_of(history: History, *, delta: float) -> float:
    """An upper bound: the smaller of the Rényi accountant's and the tighter numerical (PRV) one's."""
    if not all(0 < noise < math.inf and 0 < rate <= 1 for noise, rate in history):
        raise PrivacyError("A history needs positive, finite noise and sample rates in (0, 1].")
    entries = [(noise, rate, steps) for (noise, rate), steps in sorted(history.items()) if rate < 1 and steps]
    # Gaussian releases of whole data sets compose, exactly, to one Gaussian release.
    precision = sum(steps / noise**2 for (noise, rate), steps in sorted(history.items()) if rate == 1)
    if precision:
        entries.append((precision**-0.5, 1.0, 1))
    return _epsilon(tuple(entries), delta) if entries else 0.0


@lru_cache(maxsize=1024)
def _epsilon(entries: tuple[tuple[float, float, int], ...], delta: float) -> float:
    # Importing Opacus takes seconds, and a run without DP never needs it.
    from opacus.accountants import PRVAccountant, RDPAccountant

    renyi, numerical = RDPAccountant(), PRVAccountant()
    renyi.history, numerical.history = list(entries), list(entries)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        bound = max(0.0, float(renyi.get_epsilon(delta, alphas=_ORDERS)))
        if bound > _MAX_NUMERICAL_EPSILON:
            return bound
        # The grid grows as the slack shrinks. The slack is added to the result, so any size is sound.
        grid_times_slack = 2 * (1.5 * bound + 3) * math.sqrt(12 * sum(steps for _, _, steps in entries))
        slack = max(_RELATIVE_SLACK * bound, grid_times_slack / _MAX_GRID)
        try:
            tight = float(numerical.get_epsilon(delta, eps_error=slack))
        except RuntimeError, ValueError:
            # It declines where floating-point error would outweigh delta. The Rényi bound still holds.
            return bound
    return min(bound, tight) if tight > 0 else bound
