"""A test of whether a function of a batch treats each record on its own."""

from collections.abc import Callable

import torch
from torch import Tensor

from secure_fcil.errors import PrivacyError
from secure_fcil.models.precision import full_precision
from secure_fcil.privacy.dpsgd.draws import fixed_draws
from secure_fcil.privacy.dpsgd.tape import tensors_in

BatchFunction = Callable[[Tensor, Tensor], Tensor | tuple[Tensor, ...]]

_SAME_SHAPE = 1e-5  # Batches of one shape go through the same kernels, and so round alike.


def check_per_example(function: BatchFunction, x: Tensor, y: Tensor, what: str) -> None:
    """Refuse `function` unless each output has one row per record, which depends on that record alone.

    `x` and `y` are made-up records, never private ones: at least three, with two or more labels if possible.
    `what` names the function in messages, as in "the loss".
    """
    check_ignores_others(function, x, y, what)
    together = _rows(function, x, y, what, constant=True)
    for record in range(len(x)):
        alone = _rows(function, x[record, None], y[record, None], what, constant=True)
        if not _agree(together, record, alone, 0, tolerance=1e-3 if together[0].is_cpu else 1e-2):
            raise _refusal(
                what,
                "changes for a record with the size of the batch, its position or the records beside it, so "
                "one record could change what all the others contribute. Do not divide by the batch size or "
                "use a row's index: compute each row from its own record and public values.",
            )


def check_ignores_others(function: BatchFunction, x: Tensor, y: Tensor, what: str) -> None:
    """Refuse `function` if a record's rows change when the other records in the batch are replaced."""
    if len(x) < 3 or len(x) != len(y):
        raise ValueError("The preflight needs at least three probe records, each with a label.")
    before = _rows(function, x, y, what)
    if any(rows.isnan().any() for rows in before):
        raise _refusal(
            what,
            "is NaN on made-up records, so it cannot be checked. Guard its divisions, roots and logarithms.",
        )
    if not _agree(before, slice(None), _rows(function, x, y, what), slice(None), _SAME_SHAPE):
        raise _refusal(
            what,
            "differs between two calls on the same records, so it may carry one batch over to the next. Keep "
            "no state between calls, and draw random numbers from torch's global generator only.",
        )
    for kept in (0, len(x) - 1):
        # Copies of the record upset batch statistics. Copies of another class upset the class balance.
        other = next((i for i in range(len(x)) if not torch.equal(y[i], y[kept])), 1)
        for filler in (kept, other):
            batch = [kept if i == kept else filler for i in range(len(x))]
            if not _agree(before, kept, _rows(function, x[batch], y[batch], what), kept, _SAME_SHAPE):
                raise _refusal(
                    what,
                    "depends for one record on the other records in the batch, so clipping cannot bound a "
                    "record's influence. Remove batch statistics (detached ones too), contrastive terms, "
                    "mixup and class-count weights: compute each row from its own record and public values, "
                    "and draw equally many random numbers for every row.",
                )


@full_precision()
def _rows(function: BatchFunction, x: Tensor, y: Tensor, what: str, constant: bool = False) -> list[Tensor]:
    with fixed_draws(constant=constant):
        outputs = tensors_in(function(x.clone(), y.clone()))
    if not outputs or any(output.shape[:1] != (len(x),) for output in outputs):
        raise _refusal(
            what,
            f"has shapes {[list(output.shape) for output in outputs]} for a batch of {len(x)}. Return one "
            "row per record on dimension 0, with no sum or mean over the batch.",
        )
    return [output.detach().clone() for output in outputs]


def _agree(
    first: list[Tensor], at: int | slice, second: list[Tensor], to: int | slice, tolerance: float
) -> bool:
    """Whether the chosen rows are equal, up to `tolerance` times the largest value of each output."""
    if [rows.shape[1:] for rows in first] != [rows.shape[1:] for rows in second]:
        return False
    for one, other in zip(first, second, strict=True):
        rounding = 4 * torch.finfo(one.dtype).eps if one.is_floating_point() else 0
        one, other = one.cpu().double(), other.cpu().double()
        size = float(one.nan_to_num(0, 0, 0).abs().max()) if one.numel() else 0
        if not torch.allclose(one[at], other[to], rtol=0, atol=max(tolerance, rounding) * size):
            return False
    return True


def _refusal(what: str, problem: str) -> PrivacyError:
    return PrivacyError(f"{what[:1].upper()}{what[1:]} {problem}")
