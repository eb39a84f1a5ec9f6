"""One noise level for a release, at which every record meets a dFIL target."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from secure_fcil.errors import PrivacyError, suggest
from secure_fcil.privacy.dfil.encoders import Encoder, check_inputs
from secure_fcil.privacy.dfil.intervals import trace_intervals
from secure_fcil.privacy.dfil.jacobians import Jacobians
from secure_fcil.privacy.dfil.preflight import check_encoder

Batches = Iterable[Tensor] | Callable[[], Iterable[Tensor]]

GRID_STEPS = 8  # Noise levels to each doubling. The level is public, so it must say little about the traces.
EXCESS_NOISE = 1.2  # The most deviation, grid included, as a multiple of what exact traces need.


@dataclass(frozen=True, eq=False)
class Calibration:
    """`record_dfil` bounds each record's dFIL in one release at `noise_std`. It is private data."""

    noise_std: float
    record_dfil: np.ndarray


def calibrate(
    encoder: Encoder,
    batches: Batches,
    *,
    dfil: float,
    statistic: Literal["max", "mean"] = "max",
    failure_probability: float = 1e-6,
) -> Calibration:
    """The noise at which the largest, or the mean, of the records' dFIL is at most `dfil`.

    Except with `failure_probability`, for all records together, every bound in `record_dfil` holds and the
    deviation is at most 1.2 times what exact traces need. The encoder must pass `check_encoder`.

    `batches` is read once, and `record_dfil` follows its order. With no records, the noise is that of the
    identity encoder. If every Jacobian is zero, or one is not finite, this raises PrivacyError.
    """
    if not 0 < dfil < math.inf:
        raise ValueError(f"The dFIL target must be positive and finite, not {dfil}.")
    if not 0 < failure_probability < 1:
        raise ValueError(f"The failure probability must be between 0 and 1, not {failure_probability}.")
    if statistic not in ("max", "mean"):
        raise ValueError(f"{statistic!r} is not a statistic. {suggest(statistic, ['max', 'mean'])}")
    bounds: list[Tensor] = []
    seen, needed = 0, 0.0
    for x in _read(batches):
        if seen == 0:
            check_encoder(encoder, x)
        # A trace over this is the noise variance that its record needs.
        scale = x[0].numel() * dfil
        risk = failure_probability * (_risk_left(seen) - _risk_left(seen + len(x)))
        rule = _Largest(needed, scale) if statistic == "max" else _too_wide
        lower, upper = trace_intervals(Jacobians(encoder, x), rule, risk=risk)
        bounds.append(upper / scale)
        seen, needed = seen + len(x), max(needed, float(lower.max()) / scale)
    if seen == 0:
        return Calibration(float(_noise_std(torch.tensor(1 / dfil, dtype=torch.float64))), np.empty(0))
    variances = torch.cat(bounds)
    if not variances.any():
        raise PrivacyError(
            "The encoder's Jacobian is zero at every record, so the release would get no noise. The output "
            "is constant or saturated: check the weights and the scale of the inputs."
        )
    noise_std = float(_noise_std(variances.max() if statistic == "max" else variances.mean()))
    return Calibration(noise_std, (dfil * (variances / noise_std**2)).numpy())


@dataclass(frozen=True)
class _Largest:
    """Picks the records whose upper bound would cost too much noise, given what some record surely needs."""

    needed: float
    scale: float

    def __call__(self, lower: Tensor, upper: Tensor) -> Tensor:
        needed = max(self.needed, float(lower.max()) / self.scale)
        return _noise_std(upper / self.scale) > EXCESS_NOISE * math.sqrt(needed)


def _too_wide(lower: Tensor, upper: Tensor) -> Tensor:
    """Every record counts in a mean, which may then be rounded up by a whole step of the grid."""
    return upper > (EXCESS_NOISE / 2 ** (1 / GRID_STEPS)) ** 2 * lower


def _noise_std(variance: Tensor) -> Tensor:
    """The least deviation on the grid whose square is above `variance`, however the logarithm rounds."""
    return torch.exp2((variance.log2() / 2 * GRID_STEPS + 1e-9).ceil() / GRID_STEPS)


def _risk_left(seen: int) -> float:
    """The share of the failure probability that is kept for later records, whose number is unknown."""
    return 1 / math.log(seen + math.e)


def _read(batches: Batches) -> Iterator[Tensor]:
    if isinstance(batches, Tensor | Iterator):
        # A tensor's rows would be taken for batches, and a used iterator for an empty data set.
        raise TypeError(
            f"`batches` is a {type(batches).__name__}. Pass a list of batches such as x.split(256), a "
            "loader, or a function that yields batches."
        )
    for x in batches() if callable(batches) else batches:
        check_inputs(x)
        if len(x):
            yield x
