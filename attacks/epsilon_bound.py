"""A lower bound on epsilon from guesses about canaries, each included with probability one half.

Steinke, Nasr and Jagielski, "Privacy Auditing with One (1) Training Run" (2023).
"""

import numpy as np
from scipy import optimize, special, stats

_LARGEST = 50.0


def chance(canaries: int, guesses: int, correct: int, *, epsilon: float, delta: float) -> float:
    """At most how likely so many `correct` guesses are if the training is (epsilon, delta)-private."""
    right = special.expit(epsilon)
    fewer = np.arange(1, correct + 1)
    slope = (stats.binom.pmf(correct - fewer, guesses, right).cumsum() / fewer).max(initial=0)
    return float(stats.binom.sf(correct - 1, guesses, right) + 2 * canaries * delta * slope)


def lower_bound(canaries: int, guesses: int, correct: int, *, delta: float, risk: float) -> float:
    """The largest epsilon that the guesses rule out. At most with `risk`, it is above the true one."""

    def excess(epsilon: float) -> float:
        return chance(canaries, guesses, correct, epsilon=epsilon, delta=delta) - risk

    return 0.0 if excess(0) >= 0 else float(optimize.brentq(excess, 0, _LARGEST, xtol=1e-4))
