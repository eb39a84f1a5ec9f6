"""The noise has no seed, so these checks together fail by chance in under one run in 10^8."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from scipy import stats

from secure_fcil.privacy import noise
from secure_fcil.privacy.noise import NoiseSource

CHANCE = 1e-10
DEVIATIONS = 6.5


@pytest.fixture(scope="module")
def values():
    return NoiseSource().normal((8_000_000,)).numpy()


def plausible(successes, trials, probability):
    low, high = stats.binom.interval(1 - CHANCE, trials, probability)
    return low <= successes <= high


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (3, 5), torch.Size([70_001])])
def test_noise_has_the_requested_shape(shape):
    drawn = NoiseSource().normal(shape)
    assert (drawn.shape, drawn.dtype) == (shape, torch.float64)


def test_noise_is_standard_normal(values):
    assert stats.kstest(values[:500_000], "norm").pvalue > CHANCE
    counts, _ = np.histogram(values, stats.norm.ppf(np.linspace(0, 1, 2001)))
    assert stats.chisquare(counts).pvalue > CHANCE


@pytest.mark.parametrize(("power", "mean", "variance"), [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)])
def test_noise_has_normal_moments(values, power, mean, variance):
    moment = math.prod([values] * power).mean()
    assert abs(moment - mean) < DEVIATIONS * math.sqrt(variance / len(values))


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("threshold", [3, 3.7, 4.1, 4.5])
def test_both_tails_have_their_weight(values, sign, threshold):
    assert plausible(np.count_nonzero(sign * values > threshold), len(values), stats.norm.sf(threshold))


@pytest.mark.parametrize("lag", [1, 2, noise._BLOCK])
def test_values_are_independent(values, lag):
    for series in (values, (values**2 - 1) / math.sqrt(2)):
        assert abs(series[lag:] @ series[:-lag]) < DEVIATIONS * math.sqrt(len(values))


def test_the_layers_have_equal_areas_up_to_the_peak():
    areas = noise._WIDTHS[1:-1] * np.diff(noise._HEIGHTS)[1:]
    np.testing.assert_allclose(areas, noise._WIDTHS[0] * noise._HEIGHTS[1], rtol=1e-9)


def test_the_far_tail_has_the_normal_shape():
    shares = stats.norm.sf(noise._tail(400_000)) / stats.norm.sf(noise._TAIL_START)
    assert stats.kstest(shares, "uniform").pvalue > CHANCE


def test_drawing_coarse_values_again_keeps_the_distribution(monkeypatch):
    monkeypatch.setattr(noise, "_COARSE", 0.5)
    assert stats.kstest(noise._exponential(200_000), "expon").pvalue > CHANCE


@pytest.mark.parametrize("redraws", [10, 150])
def test_the_tails_are_not_cut_off(monkeypatch, redraws):
    # The end of the bottom layer, a height, the smallest uniform value many times, a half, and acceptance.
    words = iter([2**63 - noise._LAYERS, 0, *[0] * redraws, 2**63, 0])
    monkeypatch.setattr(noise, "_words", lambda count: np.full(count, next(words), np.uint64))
    exponential = -redraws * math.log(noise._COARSE) + math.log(2)
    assert NoiseSource().normal(()) == pytest.approx(math.sqrt(noise._TAIL_START**2 + 2 * exponential))
    assert exponential > 10**2 / 2


def test_seeds_and_copies_repeat_nothing():
    source = NoiseSource()

    def draw():
        random.seed(0)
        np.random.seed(0)
        state = torch.manual_seed(0).get_state()
        twin = copy.deepcopy(source)
        drawn = twin.normal((4,)).tolist(), twin.poisson_sample(200, 0.5).tolist(), twin.seed()
        assert torch.equal(torch.get_rng_state(), state)
        return drawn

    assert all(first != second for first, second in zip(draw(), draw(), strict=True))


@pytest.mark.parametrize("rate", [0.001, 0.3, 0.999])
def test_a_poisson_sample_includes_positions_independently_at_its_rate(rate):
    count = 400_000
    sample = NoiseSource().poisson_sample(count, rate)
    assert (np.diff(sample) > 0).all()
    included = np.bincount(sample, minlength=count).astype(bool)
    assert plausible(included.sum(), count, rate)
    assert plausible((included[::2] & included[1::2]).sum(), count // 2, rate**2)
    assert plausible((included[: count // 2] & included[count // 2 :]).sum(), count // 2, rate**2)


def test_the_rate_is_rounded_down(monkeypatch):
    monkeypatch.setattr(noise, "_words", lambda count: np.arange(count, dtype=np.uint64))
    assert NoiseSource().poisson_sample(9, 2.9 * 2.0**-64).tolist() == [0, 1]


@pytest.mark.parametrize(("count", "rate", "expected"), [(3, 1, [0, 1, 2]), (3, 0, []), (0, 0.5, [])])
def test_poisson_samples_at_the_edges(count, rate, expected):
    assert NoiseSource().poisson_sample(count, rate).tolist() == expected


@pytest.mark.parametrize(("count", "rate"), [(-1, 0.5), (3, -0.1), (3, 1.1), (3, math.nan)])
def test_impossible_poisson_samples_are_refused(count, rate):
    with pytest.raises(ValueError, match="rate from 0 to 1"):
        NoiseSource().poisson_sample(count, rate)
