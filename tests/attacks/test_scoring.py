import math

import pytest
import torch

from attacks.epsilon_bound import lower_bound
from attacks.scoring import Scorer, paired, rate_estimate, ssim
from attacks.verdicts import judge

POINTS = torch.tensor([[0.0, 0], [10, 0], [0, 10], [10, 10]])


def test_figures_by_hand():
    scorer = Scorer(POINTS[:3], POINTS[3:], False, ["a", "b"])
    score = scorer.score("x", torch.tensor([[1.0, 0], [10, 4], [8, 10]]))
    assert score.mse.value == pytest.approx((0.5 + 8 + 32) / 3)
    assert (score.reidentified.value, score.copied, score.worst_mse) == (pytest.approx(2 / 3), 1, 0.5)
    assert (score.psnr, score.ssim) == (None, None)


def test_errors_by_column_need_enough_victims_to_hide_each():
    victims, miss = torch.arange(40.0).view(20, 2), torch.tensor([1.0, 3.0])
    assert Scorer(victims, POINTS, False, "ab").score("x", victims + miss).column_mse == {"a": 1, "b": 9}
    assert Scorer(victims[1:], POINTS, False, "ab").score("x", victims[1:] + miss).column_mse is None


def test_a_copy_among_few_values_may_be_chance():
    assert judge([scored(1, copied=1)], scored(0), scored(500), 0.05, values=3)[0] == "inconclusive"


def test_an_unordered_guess_must_be_twice_as_near_as_the_next_record():
    guesses = paired(POINTS[:2], torch.tensor([[10.0, 4], [0, 3]]))
    assert Scorer(POINTS[:2], POINTS[2:], False).score("x", guesses).reidentified.value == 1
    assert Scorer(POINTS[:2], POINTS[2:], False, unordered=True).score("x", guesses).reidentified.value == 0.5


def test_a_duplicate_in_the_gallery_hides_no_copy():
    assert Scorer(POINTS[:1], POINTS, False).score("x", POINTS[:1]).copied == 1


def test_psnr_and_ssim_of_flat_images():
    images = torch.full((2, 3, 9, 5), 0.5)
    score = Scorer(images, images[:0], True).score("x", images + 0.1)
    assert score.psnr.value == pytest.approx(20)
    assert score.ssim.value == pytest.approx((0.6 + 1e-4) / (0.61 + 1e-4))


def test_ssim_of_a_negative():
    board = (torch.arange(16).view(1, 1, 4, 4) % 2).double()
    assert float(ssim(board, 1 - board)) == pytest.approx((-0.5 + 9e-4) / (0.5 + 9e-4))


def test_no_hit_in_500_has_the_exact_upper_limit():
    assert rate_estimate(torch.zeros(500, dtype=torch.bool)).high == pytest.approx(1 - 0.025 ** (1 / 500))


def scored(hits, victims=500, copied=0):
    score = Scorer(POINTS, POINTS[:0], False).score("x", POINTS)
    return score.model_copy(
        update={"reidentified": rate_estimate(torch.arange(victims) < hits), "copied": copied}
    )


@pytest.mark.parametrize(
    ("attack", "baseline", "control", "verdict"),
    [
        (scored(5), scored(5), scored(500), "resisted"),
        (scored(20), scored(5), scored(500), "inconclusive"),
        (scored(0, victims=20), scored(0), scored(500), "inconclusive"),
        (scored(50), scored(5), scored(500), "leaks"),
        (scored(50), scored(50), scored(500), "inconclusive"),
        (scored(1, copied=1), scored(5), scored(500), "leaks"),
        (scored(0), scored(0), scored(20), "inconclusive"),
    ],
    ids=["few", "near", "few victims", "many", "by chance", "one copy", "the control fails"],
)
def test_verdicts(attack, baseline, control, verdict):
    assert judge([scored(0), attack], baseline, control, 0.05, values=64)[0] == verdict


def test_the_epsilon_bound_when_every_guess_is_right():
    right = 0.05 ** (1 / 1000)
    assert lower_bound(1000, 1000, 1000, delta=0, risk=0.05) == pytest.approx(
        math.log(right / (1 - right)), abs=1e-3
    )
    assert 0 < lower_bound(1000, 1000, 1000, delta=1e-3, risk=0.05) < math.log(right / (1 - right))
    assert lower_bound(1000, 1000, 500, delta=0, risk=0.05) == lower_bound(10, 0, 0, delta=0, risk=0.05) == 0


def test_the_epsilon_bound_is_rarely_above_that_of_randomised_response():
    draws = torch.rand(200, 400, generator=torch.Generator().manual_seed(0)) < torch.tensor(1.0).sigmoid()
    bounds = torch.tensor([lower_bound(400, 400, int(right), delta=0, risk=0.05) for right in draws.sum(1)])
    assert (bounds > 1).float().mean() <= 0.075
    assert bounds.median() > 0.75
