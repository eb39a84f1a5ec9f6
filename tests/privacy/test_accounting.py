from collections import Counter

import dp_accounting
import pytest

from secure_fcil.errors import PrivacyError
from secure_fcil.privacy.accounting import Mechanism, epsilon_of
from secure_fcil.privacy.calibration import calibrate
from secure_fcil.privacy.releases import Count, PrivateSgd, Sgd, Statistic

COUNT = Count(share=0.1)
SUM = Statistic(name="sum", share=0.3)
SGD = PrivateSgd(
    name="sgd", share=0.6, steps=16, sample_rate=0.125, clip_norm=1, learning_rate=1, max_step_noise=1
)
LIFE = Counter({COUNT: 1, SUM: 1, SGD: 5})


def googles_epsilon(history, delta=1e-5, interval=1e-3):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=interval)
    for (noise, rate), steps in history.items():
        event = dp_accounting.GaussianDpEvent(noise)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, event) if rate < 1 else event, steps)
    return accountant.get_epsilon(delta)


@pytest.mark.parametrize(
    "history",
    [
        {(5.0, 1.0): 1},
        {(0.7, 1.0): 1, (3.0, 1.0): 4},
        {(1.0, 0.01): 1000},
        {(1.0, 0.01): 1000, (5.0, 1.0): 1},
        {(2.0, 0.5): 20, (1.2, 0.1): 50, (6.0, 1.0): 2},
    ],
)
def test_epsilon_agrees_with_dp_accounting(history):
    ours = epsilon_of(Counter({Mechanism(*key): steps for key, steps in history.items()}), delta=1e-5)
    assert 0.999 <= ours / googles_epsilon(history) <= 1.02


@pytest.mark.parametrize("epsilon", [0.1, 1.0, 8.0, 100.0])
def test_calibration_spends_the_budget_and_no_more(epsilon):
    ((history, spent),) = calibrate([LIFE], epsilon=epsilon, delta=1e-5).planned
    assert 0.99 * epsilon <= spent <= epsilon
    assert sum(history.values()) == 82
    assert 0.93 * epsilon <= googles_epsilon(history, interval=epsilon / 2000) <= 1.001 * epsilon


def test_the_longest_life_sets_the_noise_and_shares_split_it():
    short, long = Counter({COUNT: 1, SUM: 1}), Counter({COUNT: 4, SUM: 4})
    once = calibrate([short], epsilon=2, delta=1e-5).noise_multipliers
    often = calibrate([short, long], epsilon=2, delta=1e-5).noise_multipliers
    assert often[SUM] / once[SUM] == pytest.approx(2, rel=0.01)
    assert once[COUNT] / once[SUM] == pytest.approx(3**0.5)


def test_public_counts_cost_nothing():
    assert list(
        calibrate([Counter([COUNT, SUM])], epsilon=1, delta=1e-5, public_counts=True).noise_multipliers
    ) == [SUM]


def test_training_without_noise_is_refused():
    with pytest.raises(PrivacyError, match="without clipping or noise"):
        calibrate([Counter([Sgd(name="x", epochs=1, batch_size=1, learning_rate=1)])], epsilon=1, delta=1e-5)


@pytest.mark.parametrize("mechanism", [(0.0, 0.5), (float("nan"), 0.5), (1.0, 1.5), (1.0, 0.0)])
def test_impossible_mechanisms_are_refused(mechanism):
    with pytest.raises(PrivacyError):
        epsilon_of(Counter([Mechanism(*mechanism)]), delta=1e-5)
