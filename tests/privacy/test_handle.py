import sqlite3
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from secure_fcil.data.draws import fingerprints
from secure_fcil.data.records import Records
from secure_fcil.errors import PrivacyError
from secure_fcil.privacy.calibration import calibrate
from secure_fcil.privacy.exact_handle import ExactHandle
from secure_fcil.privacy.handle import TaskData
from secure_fcil.privacy.ledger import Ledger, identify, refusals
from secure_fcil.privacy.noise import NoiseSource
from secure_fcil.privacy.private_handle import PrivateHandle
from secure_fcil.privacy.releases import Count, PrivateSgd, Statistic

CPU = torch.device("cpu")
COUNT = Count(share=1)
SUM = Statistic(name="sum", share=1, clip_norm=2.0)
SGD = PrivateSgd(
    name="sgd", share=1, steps=3, sample_rate=1.0, clip_norm=0.5, learning_rate=1, max_step_noise=1e9
)
X = np.random.default_rng(0).normal(size=(30, 5)).astype(np.float32)
FACTORS = {
    "gram": lambda x, y: (x, x),
    "by class": lambda x, y: (nn.functional.one_hot(y, 2).float(), x),
    "total": lambda x, y: (x.new_ones(len(x), 1), x.exp()),
}


class Silent(NoiseSource):
    def normal(self, shape):
        return torch.zeros(shape, dtype=torch.float64)


@pytest.fixture(scope="module")
def budget():
    return calibrate([Counter([COUNT, SUM, SGD])], epsilon=4, delta=1e-5)


def new_ledger(budget):
    Ledger.create(database := sqlite3.connect(":memory:"))
    return Ledger(database, budget)


def task_data(x, ledger=None):
    records = Records.of(x, np.arange(len(x)) % 2)
    ids = identify(ledger._database, fingerprints(records, "ab")) if ledger else []
    return TaskData(records, np.ones(len(x), bool), ids, x.shape[1:], (0, 1))


def private(x, budget, noise=None, ledger=None):
    ledger = ledger or new_ledger(budget)
    return PrivateHandle(task_data(x, ledger), [COUNT, SUM, SGD], CPU, ledger, noise or Silent())


def fitted(handle, **options):
    model = nn.Linear(5, 2, bias=False)
    nn.init.zeros_(model.weight)
    if options.pop("pulled", False):
        options["penalty"] = lambda: 100 * model.weight.sum()
    handle.fit(SGD, model, lambda x, y: nn.functional.cross_entropy(model(x), y, reduction="none"), **options)
    return model.weight.detach()


@pytest.mark.parametrize("name", FACTORS)
def test_exact_sums_equal_the_sum_of_outer_products(name):
    x = np.random.default_rng(0).normal(size=(1100, 600)).astype(np.float32)
    left, right = FACTORS[name](*task_data(x).records.read())
    found = ExactHandle(task_data(x), [SUM], CPU).sum(SUM, FACTORS[name])
    torch.testing.assert_close(found, left.double().T @ right.double(), rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("name", FACTORS)
def test_a_clipped_sum_equals_one_record_at_a_time(name, budget):
    terms = [
        torch.outer(a, b).double() for a, b in zip(*FACTORS[name](*task_data(X).records.read()), strict=True)
    ]
    expected = sum(term * min(1, SUM.clip_norm / term.norm()) for term in terms)
    torch.testing.assert_close(private(X, budget).sum(SUM, FACTORS[name]), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", FACTORS)
@pytest.mark.parametrize("value", [0.0, 0.3, 50.0, 1e19, -3e38, np.inf, np.nan])
def test_one_more_record_moves_a_sum_by_at_most_its_clip_norm(name, value, budget):
    more = np.concatenate([X, np.full((1, 5), value, np.float32)])
    moved = private(more, budget).sum(SUM, FACTORS[name]) - private(X, budget).sum(SUM, FACTORS[name])
    assert moved.norm() <= SUM.clip_norm * (1 + 1e-9)
    assert private(more, budget).count(COUNT) - private(X, budget).count(COUNT) == 1


def test_a_record_that_makes_a_callback_fail_adds_nothing_and_stops_nothing(budget):
    def touchy(x):
        if (x > 1000).any():
            raise KeyError("a rare value")
        return x

    more = np.concatenate([X, np.full((1, 5), 2000, np.float32)])
    sums = [private(x, budget).sum(SUM, lambda x, y: (touchy(x), x)) for x in (X, more)]
    torch.testing.assert_close(*sums)
    torch.testing.assert_close(*(fitted(private(x, budget), count=30, encode=touchy) for x in (X, more)))


def test_a_sum_without_records_is_noise_of_the_stated_deviation(budget):
    handle = private(np.zeros((0, 300), np.float32), budget, NoiseSource())
    noise = handle.sum(SUM, FACTORS["gram"]).flatten()
    assert handle.noise_std(SUM) == budget.noise_multipliers[SUM] * SUM.clip_norm
    assert stats.kstest(noise / handle.noise_std(SUM), "norm").pvalue > 1e-9


def test_a_count_has_the_stated_noise(budget):
    x = np.zeros((100, 1), np.float32)
    noise = np.array([private(x, budget, NoiseSource()).count(COUNT) - 100 for _ in range(400)])
    assert stats.kstest(noise / budget.noise_multipliers[COUNT], "norm").pvalue > 1e-9
    assert noise.std() > 0.75 * budget.noise_multipliers[COUNT]


def test_training_without_records_is_noise_and_no_error(budget):
    assert fitted(private(X[:0], budget, NoiseSource()), count=0.0).all()


def test_a_penalty_is_added_unclipped_after_the_noise(budget):
    assert torch.equal(fitted(private(X[:0], budget), count=30, pulled=True), torch.full((2, 5), -300.0))


def test_a_statistic_that_mixes_records_is_refused(budget):
    with pytest.raises(PrivacyError, match="'sum'"):
        private(X, budget).sum(SUM, lambda x, y: (x, x - x.mean(0)))


def test_only_declared_releases_run_and_each_once(budget):
    handle = private(X, budget)
    handle.count(COUNT)
    for release in (COUNT, Count(name="other", share=1)):
        with pytest.raises(PrivacyError, match="did not declare or has already"):
            handle.count(release)


def test_records_at_the_cap_stop_and_new_ones_go_on(budget, caplog):
    ledger = new_ledger(budget)
    first = private(X[:20], budget, ledger=ledger)
    first.count(COUNT), first.sum(SUM, FACTORS["gram"]), fitted(first, count=20)
    assert 3.98 <= ledger.epsilon() <= 4
    assert not refusals(ledger._database)

    replayed = private(X, budget, ledger=ledger).sum(SUM, FACTORS["gram"])
    torch.testing.assert_close(replayed, private(X[20:], budget).sum(SUM, FACTORS["gram"]))
    assert ledger.epsilon() <= 4
    assert refusals(ledger._database) == 1
    assert "epsilon cap" in caplog.text


def test_replay_keeps_spending_and_a_reopened_ledger_remembers(budget):
    ledger = new_ledger(budget)
    spent = []
    for x in (X, X[:10], X[:4]):
        ledger = Ledger(ledger._database, budget)
        private(x, budget, ledger=ledger).sum(SUM, FACTORS["gram"])
        spent.append(ledger.epsilon())
    assert 0 < spent[0] < spent[1] < spent[2] <= 4
    # Only the four records that were used three times are now at the cap.
    assert private(X, budget, ledger=Ledger(ledger._database, budget)).count(COUNT) == 26


def test_equal_records_are_charged_apart_and_ledgers_share_no_ids(budget):
    same = np.zeros((4, 5), np.float32)
    first, second = (task_data(same, new_ledger(budget)).ids for _ in range(2))
    assert len({*first, *second}) == 8
