"""The noised release."""

import math

import torch
from torch import Tensor

from secure_fcil.errors import PrivacyError
from secure_fcil.models.precision import full_precision
from secure_fcil.privacy.dfil.encoders import Encoder, check_inputs, encode
from secure_fcil.privacy.noise import NoiseSource


@torch.no_grad()
@full_precision()
def release(encoder: Encoder, x: Tensor, noise_std: float) -> Tensor:
    """The encoder's output plus new Gaussian noise, as float32 with no graph.

    `noise_std` must come from `calibrate` on these records and these very weights. Each call spends every
    record's dFIL again; sending the same result twice does not.
    """
    check_inputs(x)
    if not 0 < noise_std < math.inf:
        raise PrivacyError(f"noise_std = {noise_std} is no noise level. Use the one that calibrate returns.")
    output = encode(encoder, x).double()
    if (output.abs() * torch.finfo(torch.float32).eps > noise_std).any():
        raise PrivacyError(
            f"noise_std = {noise_std} would be lost in rounding the encoder's output to float32. Lower the "
            "dFIL target, or check whether the encoder is saturated or its output has a large offset."
        )
    return output.add(NoiseSource().normal(output.shape).to(output.device), alpha=noise_std).float()
