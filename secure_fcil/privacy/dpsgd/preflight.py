"""Refuse models and losses for which DP-SGD would give no guarantee, or the wrong gradient, without an error.

The checks run on made-up records, so whether they pass says nothing about private data.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from secure_fcil.errors import PrivacyError
from secure_fcil.models.precision import full_precision
from secure_fcil.privacy.dpsgd.draws import fixed_draws
from secure_fcil.privacy.dpsgd.gradient import (
    LOSS_ERRORS,
    ClippedSum,
    clipped_gradient_sum,
    record_gradients,
    trainable,
)
from secure_fcil.privacy.dpsgd.independence import check_ignores_others, check_per_example
from secure_fcil.privacy.dpsgd.tape import Loss, Tape, describe

__all__ = ["check_frozen", "check_per_example", "check_training"]

_CLIP_NORM = 1e-6  # Small enough to clip every record, so that an error in a norm shows in the sum.
_TOLERANCE = 0.02  # Rounding differs with the batch size, and flips a few ReLUs in any deep network.
_EXTREME = 1e12
_ATTEMPTS = 3  # In a small network a flip is rare but large. Unlike a fault, other weights remove it.


@full_precision()
def check_training(model: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> None:
    """Raise PrivacyError, naming the cause and the fix, unless DP-SGD is sound for this model and loss.

    The model must be in the modes in which it will be trained. `x` and `y` are about six made-up records,
    never private ones. The model, its grads and torch's generators are left as they were.
    """
    _check_layers(model)
    with _scratch_weights(model, seed=0):
        _check_forward(model, loss, x, y)
        check_per_example(loss, x, y, "the loss")
        # At two sizes, because another dimension can be as long as one of them by chance.
        for size in (len(x), len(x) - 1):
            with fixed_draws(), suppress(*LOSS_ERRORS):
                Tape(model, loss, x[:size], y[:size]).backward()
        _check_gradient_ignores_others(model, loss, x, y)
    for attempt in range(_ATTEMPTS):
        with _scratch_weights(model, seed=attempt), fixed_draws(constant=True):
            wrong = _wrong_parameter(model, loss, x, y)
        if wrong is None:
            return
    raise PrivacyError(
        f"The gradient of {wrong!r} in a batch differs from its gradient on one record at a time, so "
        "clipping would not bound a record. Keep each record in its own row of dimension 0 in every layer, "
        "and remove hooks or custom backward passes that change a layer or depend on the batch."
    )


@torch.no_grad()
def check_frozen(module: nn.Module, x: Tensor, what: str) -> None:
    """Refuse a frozen module, in eval mode, through which one record could change another's features."""
    y = torch.arange(len(x))
    _check_layers(module)
    _check_stateless(module, lambda x, _: module(x), x, y)
    check_per_example(lambda x, _: module(x), x, y, what)


def _check_layers(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if problem := _layer_problem(layer):
            raise PrivacyError(f"{describe(name, layer)} {problem}")


def _layer_problem(layer: nn.Module) -> str | None:
    if isinstance(layer, _BatchNorm):
        fix = "Use GroupNorm or LayerNorm, or freeze it and keep it in eval mode with running statistics."
        if layer.training or layer.running_mean is None:
            return f"normalises with statistics of the batch, which mixes records. {fix}"
        if trainable(layer):
            return f"is trainable, and DP-SGD cannot keep its statistics in step with its weights. {fix}"
    if isinstance(layer, _InstanceNorm) and layer.track_running_stats:
        return "keeps running statistics of the records, without noise. Set track_running_stats=False."
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
        return "rescales the rows that a batch looks up, which shows what the batch held. Set max_norm=None."
    return None


def _check_stateless(model: nn.Module, function: Loss, x: Tensor, y: Tensor) -> None:
    before = {name: tensor.detach().clone() for name, tensor in _state(model).items()}
    # A running maximum or minimum changes only for extreme values.
    for scale in (1, _EXTREME, -_EXTREME) if x.is_floating_point() else (1,):
        with fixed_draws(), suppress(Exception):
            function(x * scale, y.clone())
        for name, tensor in _state(model).items():
            if name not in before or not torch.equal(before[name].nan_to_num(), tensor.nan_to_num()):
                raise PrivacyError(
                    f"A forward pass changes {name!r}, which would store private data without noise. Make it "
                    "a constant, or a parameter that only the optimiser changes."
                )


def _check_forward(model: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> None:
    _check_stateless(model, loss, x, y)
    with fixed_draws():
        tape = Tape(model, loss, x, y)
    bypassed = _reached_outside_layers(tape)
    for name, parameter in model.named_parameters():
        if parameter in bypassed:
            raise PrivacyError(
                f"The loss uses {name!r} outside the forward of the layer that owns it, so that part of its "
                "gradient would be lost. Pass a term on the weights alone (proximal, EWC, weight decay) as "
                "the `penalty` argument. Otherwise call the layer instead of using its weight, or move the "
                "parameter and the code that uses it into one module."
            )
    if not tape.calls or not tape.losses.requires_grad:
        raise PrivacyError(
            "The loss depends on no trainable layer of the model, so training would spend epsilon on noise "
            "alone. Call the model that is being trained, not a copy, and do not detach its output."
        )
    if not tape.losses.isfinite().all():
        raise PrivacyError(
            "The loss is not finite on made-up records, so it cannot be checked. Guard its divisions, roots "
            "and logarithms, and do not mask a record's own class."
        )


def _reached_outside_layers(tape: Tape) -> set[Tensor]:
    """The leaves that the loss's graph reaches when every recorded call is stepped over."""
    inputs_of = {edge.node: call.input_nodes for call in tape.calls for edge in call.edges.values()}
    pending, seen = [tape.losses.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += inputs_of.get(node, [child for child, _ in node.next_functions])
    return {node.variable for node in seen if hasattr(node, "variable")}


def _check_gradient_ignores_others(model: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> None:
    @torch.no_grad()
    def norms(x: Tensor, y: Tensor) -> Tensor:
        losses, gradients, _ = record_gradients(model, loss, x, y)
        return sum((gradient.norms().to(losses.device) for gradient in gradients.values()), losses * 0)

    # What the batched pass cannot do is done on one record at a time, where nothing can couple records.
    with suppress(*LOSS_ERRORS):
        check_ignores_others(norms, x, y, "the gradient of the loss")


def _wrong_parameter(model: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> str | None:
    """The parameter whose clipped sum is furthest from plain autograd's, if it is too far."""
    reference = ClippedSum(model, clip_norm=_CLIP_NORM)
    reference.add_one_by_one(loss, x, y)
    sums = clipped_gradient_sum(model, loss, [(x, y)], clip_norm=_CLIP_NORM)
    # The floor is for gradients that are zero but for rounding, such as that of a bias before a norm layer.
    errors = {
        parameter: float((actual - expected).norm() / (expected.norm() + 0.01 * _CLIP_NORM))
        for (parameter, expected), actual in zip(reference.sums.items(), sums, strict=True)
    }
    wrong = {name: errors[p] for name, p in model.named_parameters() if errors.get(p, 0) > _TOLERANCE}
    return max(wrong, key=wrong.__getitem__, default=None)


def _state(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


@contextmanager
def _scratch_weights(model: nn.Module, seed: int) -> Iterator[None]:
    """Give the model copies of its tensors for the block, with the trainable ones moved at random.

    A head of zeros would hide every fault below it, and a proximal term is zero at its anchor.
    """
    originals = [(tensor, tensor.data) for tensor in _state(model).values()]
    buffers = [(layer._buffers, dict(layer._buffers)) for layer in model.modules()]
    generator = torch.Generator().manual_seed(seed)
    try:
        for tensor, data in originals:
            tensor.data = data.clone()
            if tensor.requires_grad and data.numel():
                spread = 0.1 * float(data.abs().mean()) or 0.3 / math.sqrt(math.prod(data.shape[1:]))
                tensor.data.add_(torch.randn(data.shape, generator=generator).to(data), alpha=spread)
        yield
    finally:
        for tensor, data in originals:
            tensor.data = data
        for current, saved in buffers:
            current.clear()
            current.update(saved)
