import pytest
import torch
from torch.backends import cuda, cudnn, mkldnn

from secure_fcil.models.precision import full_precision


def settings():
    return [kind.fp32_precision for kind in (cuda.matmul, mkldnn.matmul, cudnn.conv)]


@pytest.mark.parametrize("newer", [False, True])
def test_the_callers_precision_is_overridden_and_put_back(newer):
    with full_precision(except_cudnn=True):
        if newer:
            cuda.matmul.fp32_precision, cudnn.rnn.fp32_precision = "tf32", "ieee"
        else:
            torch.set_float32_matmul_precision("medium")
        before = settings()
        with pytest.raises(KeyError), full_precision():
            assert settings() == ["ieee"] * 3
            raise KeyError
        assert settings() == before == ["tf32", "ieee" if newer else "bf16", "tf32"]


def test_a_model_can_still_read_the_older_settings():
    with full_precision():
        assert not (cudnn.allow_tf32 or cuda.matmul.allow_tf32)
    assert cudnn.allow_tf32
