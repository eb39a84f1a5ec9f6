"""What an encoder takes and returns."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from secure_fcil.errors import PrivacyError

Encoder = Callable[[Tensor], Tensor]
"""Maps a batch [records, ...] to a batch [records, ...], and treats each record alone."""

PRECISE_TYPES = (torch.float32, torch.float64)


def check_inputs(x: Tensor) -> None:
    if problem := _batch_problem(x):
        raise PrivacyError(
            f"The encoder's input is {problem}. dFIL needs one float32 or float64 tensor of shape "
            "[records, ...]: leave labels out, and scale pixels to [0, 1]."
        )


def encode(encoder: Encoder, x: Tensor) -> Tensor:
    """The encoder's output, checked. The encoder gets a copy of `x`, which it may change in place."""
    output = encoder(x.clone())
    check_output(output, len(x))
    return output


def check_output(output: Tensor, records: int) -> None:
    problem = _batch_problem(output)
    if problem or len(output) != records:
        raise PrivacyError(
            f"The encoder's output for {records} records is {problem or f'{len(output)} rows'}. Return one "
            "float32 or float64 tensor with one row per record on dimension 0."
        )
    check_finite(output, "output")


def check_finite(values: Tensor, what: str) -> None:
    if not values.isfinite().all():
        raise PrivacyError(
            f"The encoder's {what} is NaN or infinite for a record, and no noise can hide that. Check the "
            "inputs and the weights, and guard the encoder's divisions, roots and logarithms."
        )


@contextmanager
def differentiating() -> Iterator[None]:
    """Record gradients, even if the caller has turned them off."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _batch_problem(batch: object) -> str | None:
    if not isinstance(batch, Tensor):
        return f"a {type(batch).__name__}"
    if batch.dtype not in PRECISE_TYPES:
        return f"of type {batch.dtype}"
    if batch.ndim == 0 or batch.shape[1:].numel() == 0:
        return f"of shape {list(batch.shape)}"
    return None
