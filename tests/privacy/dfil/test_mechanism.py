import math

import pytest
import torch
from scipy import stats
from torch import nn

from secure_fcil.errors import PrivacyError
from secure_fcil.privacy.dfil import release


def test_the_noise_is_independent_and_normal_with_the_given_deviation():
    encoder, x = nn.Conv2d(1, 2, 1), torch.rand(2000, 1, 5, 5)
    released = release(encoder, x, 0.3)
    assert (released.dtype, released.shape, released.requires_grad) == (torch.float32, (2000, 2, 5, 5), False)
    noise = (released - encoder(x).detach()).flatten(1) / 0.3
    assert stats.kstest(noise.flatten().numpy(), "norm").pvalue > 1e-9
    assert noise.std().item() == pytest.approx(1, abs=0.016)
    assert (noise.T.corrcoef() - torch.eye(50)).abs().max() < 0.17


def test_the_noise_neither_follows_nor_moves_the_global_generator():
    x, state = torch.rand(4, 4), torch.get_rng_state()
    assert not torch.equal(release(torch.sin, x, 1), release(torch.sin, x, 1))
    assert torch.equal(torch.get_rng_state(), state)


def test_double_inputs_are_left_alone_and_released_as_float32():
    x = torch.ones(2, 3, dtype=torch.float64)
    assert release(lambda x: x.mul_(2), x, 1).dtype == torch.float32
    assert (x == 1).all()


def test_no_records_give_no_rows():
    assert release(nn.Linear(3, 2), torch.empty(0, 3), 1).shape == (0, 2)


@pytest.mark.parametrize("noise_std", [0, -1, math.nan, math.inf, 1e-9])
def test_noise_that_would_do_nothing_is_refused(noise_std):
    with pytest.raises(PrivacyError, match="noise_std"):
        release(torch.cos, torch.rand(2, 2), noise_std)


def test_an_output_that_noise_cannot_hide_is_refused():
    with pytest.raises(PrivacyError, match="NaN or infinite"):
        release(torch.log, torch.eye(2), 1)
