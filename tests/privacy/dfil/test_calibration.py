import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from secure_fcil.errors import PrivacyError
from secure_fcil.privacy.dfil import calibrate, release
from secure_fcil.privacy.dfil.intervals import trace_intervals
from secure_fcil.privacy.dfil.jacobians import Jacobians

FALSE_ALARM = 1e-10
WIDTH = 1024


def half_square(x):
    """Its Jacobian is diag(x), so a record sets its own spectrum, and its trace is its squared length."""
    return x.square() / 2


def spread(count):
    return torch.logspace(-0.5, 0, count)[torch.randperm(count), None]


SPECTRA = {
    "flat": lambda: spread(40) * torch.ones(WIDTH),
    "equal traces": lambda: torch.ones(20, WIDTH),
    "rank one": lambda: spread(20) * torch.eye(20, WIDTH),
    "a spike over a flat bulk": lambda: spread(20) * (torch.eye(20, WIDTH) + WIDTH**-0.5),
    "power law": lambda: spread(20) / torch.arange(1, WIDTH + 1).sqrt(),
    "heavy tails": lambda: torch.empty(40, WIDTH).cauchy_(),
    "one outlier of rank one, last": lambda: torch.cat([torch.ones(30, WIDTH), 45 * torch.eye(1, WIDTH)]),
    "rising": lambda: torch.logspace(-1, 1, 30)[:, None] * torch.ones(WIDTH),
    "some zero": lambda: torch.cat([torch.zeros(20, WIDTH), torch.rand(5, WIDTH)]),
    "tiny": lambda: 1e-25 * torch.rand(5, WIDTH),
}


def true_dfil(x, calibration):
    return x.double().square().mean(1).numpy() / calibration.noise_std**2


@pytest.mark.parametrize("dfil", [0.01, 1, 30])
def test_a_linear_encoder_gets_the_closed_form_rounded_up_to_the_grid(dfil):
    encoder = nn.Linear(20, 6)
    variance = encoder.weight.square().sum().item() / (20 * dfil)
    calibration = calibrate(encoder, torch.rand(7, 20).split(3), dfil=dfil)
    assert 1 <= calibration.noise_std / math.sqrt(variance) < 1.092
    steps = 8 * math.log2(calibration.noise_std)
    assert steps == pytest.approx(round(steps))
    assert calibration.record_dfil.dtype == np.float64
    assert calibration.record_dfil == pytest.approx(
        [dfil * variance / calibration.noise_std**2] * 7, rel=2e-3
    )


@pytest.mark.parametrize("name", SPECTRA)
def test_no_record_is_over_target_and_the_noise_is_near_the_least(name):
    x = SPECTRA[name]()
    calibration = calibrate(half_square, x.split(16), dfil=0.5, failure_probability=FALSE_ALARM)
    actual = true_dfil(x, calibration)
    assert (actual <= calibration.record_dfil).all()
    assert calibration.record_dfil.max() <= 0.5
    assert math.sqrt(0.5 / actual.max()) <= 1.2


@pytest.mark.parametrize("name", ["flat", "heavy tails", "some zero"])
def test_the_mean_meets_the_target_and_reports_the_records_over_it(name):
    x = SPECTRA[name]()
    calibration = calibrate(
        half_square, x.split(16), dfil=2, statistic="mean", failure_probability=FALSE_ALARM
    )
    actual = true_dfil(x, calibration)
    assert (actual <= calibration.record_dfil).all()
    assert calibration.record_dfil.mean() <= 2 < actual.max()
    assert math.sqrt(2 / actual.mean()) <= 1.2


@pytest.mark.parametrize("rank", [1, 2, 8, 64])
def test_intervals_fail_no_more_often_than_stated(rank):
    """At a risk large enough to see. Records with disjoint directions get independent probes."""
    x = torch.eye(256 // rank).repeat_interleave(rank, dim=1)
    trials, risk = 2 * rank if rank < 64 else 64, 0.03
    misses = 0
    for _ in range(trials):
        jacobians = Jacobians(half_square, x)
        lower, upper = trace_intervals(jacobians, lambda low, high: low > high, risk=risk * len(x))
        assert (upper > 1.01 * lower).all()
        misses += int(((upper < rank) | (lower > rank)).sum())
    assert misses <= stats.binom.isf(FALSE_ALARM, trials * len(x), risk)


def test_only_records_near_the_largest_get_many_probes():
    x = torch.cat([torch.full((63, 4096), 0.3), torch.ones(1, 4096)])
    rows = []

    def encoder(x):
        if x.requires_grad and len(x) > 3:
            x.register_hook(lambda gradient: rows.append(len(gradient)))
        return half_square(x)

    calibrate(encoder, [x], dfil=1)
    assert 32 <= sum(rows) / len(x) <= 60


def test_batches_may_come_from_a_function_and_are_read_once():
    x, reads = torch.rand(9, 4), []

    def batches():
        reads.append(1)
        yield from (x[:0], x[:1], x[1:1], x[1:])

    calibration = calibrate(half_square, batches, dfil=1)
    assert calibration.record_dfil == pytest.approx(true_dfil(x, calibration), rel=2e-3)
    assert reads == [1]


def test_the_global_generator_is_neither_used_nor_moved():
    x, state = torch.rand(2, WIDTH), torch.get_rng_state()
    first, second = (calibrate(half_square, [x], dfil=1).record_dfil for _ in range(2))
    assert torch.equal(torch.get_rng_state(), state)
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("batches", [[], [torch.empty(0, 4)]])
def test_no_records_get_the_noise_of_the_identity_encoder(batches):
    calibration = calibrate(half_square, batches, dfil=0.01)
    assert 10 <= calibration.noise_std < 10.91
    assert calibration.record_dfil.shape == (0,)


@pytest.mark.parametrize("width", [4, WIDTH])
@pytest.mark.parametrize(
    ("encoder", "value", "message"),
    [
        (torch.zeros_like, 1, "zero at every record"),
        (lambda x: (1e4 * (x + 1)).tanh(), 1, "zero at every record"),
        (torch.sqrt, 0, "Jacobian is NaN or infinite"),
        (lambda x: 2 * x, math.nan, "output is NaN or infinite"),
        (torch.relu, 1, "'relu'"),
    ],
)
def test_encoders_that_cannot_be_calibrated_are_refused(encoder, value, message, width):
    x = torch.ones(6, width)
    x[5, 0] = value
    with pytest.raises(PrivacyError, match=message):
        calibrate(encoder, x.split(4), dfil=1)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dfil": 0}, ValueError, "target"),
        ({"dfil": math.inf}, ValueError, "target"),
        ({"dfil": math.nan}, ValueError, "target"),
        ({"statistic": "maxx"}, ValueError, "Did you mean 'max'"),
        ({"failure_probability": 0}, ValueError, "failure probability"),
        ({"batches": torch.ones(2, 3, 3)}, TypeError, "x.split"),
        ({"batches": iter([])}, TypeError, "function that yields"),
        ({"batches": [(torch.ones(2, 3), torch.ones(2))]}, PrivacyError, "leave labels out"),
    ],
)
def test_bad_arguments_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        calibrate(half_square, **{"batches": [torch.ones(2, 3)], "dfil": 1} | change)


def test_an_unbiased_attack_on_the_release_meets_the_bound():
    x = torch.rand(4000, 10)
    calibration = calibrate(lambda x: 3 * x, [x], dfil=4)
    error = (release(lambda x: 3 * x, x, calibration.noise_std) / 3 - x).square().mean().item()
    assert error == pytest.approx(1 / calibration.record_dfil.max(), rel=0.06)
