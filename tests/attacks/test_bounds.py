"""The attacks against theory, on encoders for which the answer is known."""

import numpy as np
import pytest
import torch
from torch import nn

import secure_fcil
from attacks.attackers.encodings import LEAST_SQUARES
from secure_fcil.errors import ConfigError, DataError

WIDTH = 24


def linear(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
    layer.weight.copy_(weight)
    return layer


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def attacked(encoder, victims=2500, prior_std=1.0, **options):
    x = prior_std * normal(victims + 3000, WIDTH, seed=1)
    options = {"effort": 0.2, "prior_std": prior_std} | options
    result = secure_fcil.attack_encoder(encoder, x[:victims], x[victims:], **options)
    return result, {score.name: score for score in result.findings[0].attacks}


ORTHOGONAL = linear(torch.linalg.qr(normal(WIDTH, WIDTH))[0])


# The noise cannot be seeded. With 60,000 values, 3% is five standard errors.
@pytest.mark.parametrize("dfil", [0.01, 1, 100, 10_000])
def test_theorem_7_1_is_tight_on_an_orthogonal_encoder(dfil):
    result, scores = attacked(ORTHOGONAL, dfil=dfil)
    assert result.bound_unbiased == pytest.approx(1 / dfil)
    assert result.unbiased_exists is True
    assert scores[LEAST_SQUARES].mse.value == pytest.approx(1 / dfil, rel=0.03)


@pytest.mark.parametrize("dfil", [0.01, 100])
@pytest.mark.parametrize(
    "weight",
    [normal(2 * WIDTH, WIDTH), torch.diag(torch.logspace(0, -1.5, WIDTH)) @ ORTHOGONAL.weight],
    ids=["tall", "stretched"],
)
def test_the_unbiased_attack_is_above_the_bound_on_other_encoders(weight, dfil):
    result, scores = attacked(linear(weight), victims=500, dfil=dfil, effort=1)
    noise_variance = weight.square().sum() / (WIDTH * dfil)
    exact = noise_variance * torch.linalg.inv(weight.T @ weight).trace() / WIDTH
    assert scores[LEAST_SQUARES].mse.value == pytest.approx(float(exact), rel=0.15)
    assert scores[LEAST_SQUARES].mse.low > result.bound_unbiased


def test_releases_add_up_and_the_best_attack_meets_van_trees():
    result, scores = attacked(ORTHOGONAL, dfil=2, releases=5, prior_std=0.5)
    assert result.dfil == 10
    assert scores[LEAST_SQUARES].mse.value == pytest.approx(1 / 10, rel=0.03)
    assert result.bound_van_trees == pytest.approx(1 / (10 + 4))
    assert result.best_mse == pytest.approx(1 / (10 + 4), rel=0.035)
    assert result.prior_mse == pytest.approx(0.25, rel=0.03)


@pytest.mark.parametrize(
    "weight", [normal(8, WIDTH), normal(40, 8) @ normal(8, WIDTH)], ids=["narrow", "low rank"]
)
def test_no_unbiased_attacker_exists_without_full_rank(weight):
    assert attacked(linear(weight), victims=50, dfil=1, effort=0.05)[0].unbiased_exists is False


@pytest.mark.parametrize(
    ("encoder", "dfil", "verdict"),
    [
        (ORTHOGONAL, 100, "leaks"),
        (ORTHOGONAL, 0.001, "resisted"),
        (linear(torch.eye(1, WIDTH)), 0.001, "inconclusive"),
    ],
    ids=["little noise", "much noise", "the control fails"],
)
def test_the_verdict(encoder, dfil, verdict):
    assert attacked(encoder, victims=500, dfil=dfil)[0].verdict == verdict


def test_an_own_attack_and_decoder_are_scored_and_see_no_victim():
    x, seen = normal(400, WIDTH), []

    def transposed(view):
        seen.append(view.prior.x)
        return view.releases[0].values @ ORTHOGONAL.weight

    result = secure_fcil.attack_encoder(
        ORTHOGONAL,
        x[:100].numpy(),
        x,
        dfil=None,
        decoder=lambda z: 3 * z @ ORTHOGONAL.weight,
        attacks={"mine": transposed},
        effort=0.05,
    )
    scores = {score.name: score for score in result.findings[0].attacks}
    assert max(scores["mine"].mse.value, scores["the model's own decoder"].mse.value) < 1e-10
    assert (scores["mine"].copied, result.bound_unbiased) == (100, None)
    assert torch.cdist(x[:100], seen[0]).min() > 1


def test_images_may_have_any_number_of_channels():
    x = normal(60, 2, 4, 4).sigmoid()
    assert secure_fcil.attack_encoder(nn.Flatten(), x[:10], x[10:], dfil=1, effort=0.01).findings[0].picture


def test_an_image_encoder_that_hides_the_scale_is_inverted():
    coarse = nn.functional.interpolate(normal(400, 1, 4, 4), size=10, mode="bilinear").sigmoid()
    x = coarse / coarse.amax((1, 2, 3), keepdim=True)
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1, bias=False), nn.GroupNorm(2, 4), nn.GELU()).eval()
    (found,) = secure_fcil.attack_encoder(encoder, x[:20], x[20:], dfil=None, effort=0.5).findings
    assert found.closest.psnr.value > 35
    assert found.closest.ssim.value > 0.99
    assert found.picture.startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dfil": -1}, ConfigError, "positive"),
        ({"releases": 0}, ConfigError, "releases = 0"),
        ({"efort": 2}, ConfigError, "Did you mean 'effort'"),
        ({"attacks": {"mine": lambda view: view.prior.mean}}, ConfigError, r"'mine' must return .*\[5, 24\]"),
        ({"victims": np.full((5, WIDTH), np.nan)}, DataError, "finite"),
        ({"victims": np.zeros((5, 3))}, DataError, "shape"),
        ({"victims": "faces"}, DataError, "must be an array"),
        ({"auxiliary": normal(8, WIDTH)}, DataError, "at least 16"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    given = {"victims": normal(5, WIDTH, seed=3), "auxiliary": normal(99, WIDTH), "dfil": 1, "effort": 0.01}
    with pytest.raises(error, match=message):
        secure_fcil.attack_encoder(ORTHOGONAL, **given | options)
