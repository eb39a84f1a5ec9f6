"""From epsilon, delta and a method's plan to the noise of each release, for the life of a record."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from secure_fcil.errors import PrivacyError
from secure_fcil.privacy.accounting import History, Mechanism, epsilon_of
from secure_fcil.privacy.releases import Count, Encodings, PrivateSgd, Release, Sgd, Statistic

Life = Counter[Release]
"""How often one record can take part in each release over a run."""

_TOLERANCE = 0.002
_MAX_TRIALS = 40


@dataclass(frozen=True)
class Budget:
    """The cap on each record, and the noise that keeps the plan under it."""

    epsilon: float
    delta: float
    public_counts: bool
    noise_multipliers: Mapping[Release, float]
    planned: Sequence[tuple[History, float]]
    """The histories that the plan can give a record, with the epsilon of each."""

    def noise_std(self, release: Statistic) -> float:
        """The deviation that one client adds to each value."""
        return self.noise_multipliers[release] * release.clip_norm

    def cost(self, release: Release) -> History:
        return history_of(Counter([release]), self.noise_multipliers)

    def allows(self, history: History) -> bool:
        """Part of a planned history needs no accountant, so a client that follows the plan runs none."""
        return any(history <= planned for planned, _ in self.planned) or self.spent(history) <= self.epsilon

    def spent(self, history: History) -> float:
        bounds = [epsilon for planned, epsilon in self.planned if history <= planned]
        return min([epsilon_of(history, delta=self.delta), *bounds])


def calibrate(lives: Iterable[Life], *, epsilon: float, delta: float, public_counts: bool = False) -> Budget:
    """Split the budget by the releases' shares, then scale all noise until the costliest life just fits."""
    charged = (
        frozenset(entry for entry in life.items() if not (public_counts and isinstance(entry[0], Count)))
        for life in lives
    )
    distinct = [Counter(dict(life)) for life in dict.fromkeys(charged)]
    longest = [life for life in distinct if not any(life < other for other in distinct)]
    repeats: Life = Counter()
    for life in longest:
        repeats |= life

    def trial(strength: float) -> Budget:
        multipliers = {release: _noise(release, times, strength) for release, times in repeats.items()}
        histories = [history_of(life, multipliers) for life in longest]
        planned = [(history, epsilon_of(history, delta=delta)) for history in histories]
        return Budget(epsilon, delta, public_counts, multipliers, planned)

    # Epsilon grows about as the first to second power of the strength, so secant steps on logarithms,
    # kept inside the bracket found so far, need few calls of the accountant.
    low, high, best = 0.0, math.inf, None
    strength, slope, previous = epsilon**0.85 / 4, 1.2, None
    for _ in range(_MAX_TRIALS):
        budget = trial(strength)
        reached = max((spent for _, spent in budget.planned), default=0.0)
        if reached <= epsilon:
            low, best = strength, budget
        else:
            high = strength
        if not repeats or 1 - _TOLERANCE <= reached / epsilon <= 1 or low > high * (1 - _TOLERANCE / 4):
            break
        gap = math.log(epsilon * (1 - _TOLERANCE / 2) / max(reached, epsilon / 100))
        if previous:
            slope = min(3.0, max(0.5, (previous[1] - gap) / math.log(strength / previous[0])))
        previous = strength, gap
        strength *= math.exp(gap / slope)
        if not low < strength < high:
            strength = math.sqrt(low * high)
    if best is None:
        raise PrivacyError(
            f"No noise gives this plan privacy.epsilon = {epsilon} at delta = {delta}. "
            "Raise epsilon, or plan fewer rounds."
        )
    return best


def _noise(release: Release, times: int, strength: float) -> float:
    """The multiplier at which `times` repeats cost about `share * strength**2` in Gaussian DP's mu².

    This only splits the budget (by the central limit theorem of Bu et al., 2020, for sampled steps).
    The guarantee comes from the accountant.
    """
    if isinstance(release, Sgd | Encodings):
        raise PrivacyError(
            f"The method makes {release.name!r} without clipping or noise, so it cannot run under "
            'privacy.epsilon. Choose another method, or set epsilon = "off".'
        )
    rate, steps = _sampling(release)
    per_step = release.share * strength**2 / (times * steps)
    return (per_step if rate == 1 else math.log1p(per_step / rate**2)) ** -0.5


def _sampling(release: Release) -> tuple[float, int]:
    return (release.sample_rate, release.steps) if isinstance(release, PrivateSgd) else (1.0, 1)


def history_of(life: Life, multipliers: Mapping[Release, float]) -> History:
    history: History = Counter()
    for release, times in life.items():
        rate, steps = _sampling(release)
        history[Mechanism(multipliers[release], rate)] += times * steps
    return history
