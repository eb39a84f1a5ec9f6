"""One forward and one backward pass that keep what each layer took in and the gradient that came back."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn.utils.parametrize import is_parametrized
from torch.utils._pytree import tree_leaves, tree_map_only

from secure_fcil.errors import PrivacyError

Loss = Callable[[Tensor, Tensor], Tensor]
"""loss(x, y), of shape [records]: a closure that calls the model or its submodules."""

_FRESH_OUTPUT = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.GroupNorm)


@dataclass
class Call:
    """One call of a layer. `edges` and `backprops` are keyed by position in `outputs`."""

    layer: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Tensor]
    edges: dict[int, GradientEdge]
    backprops: dict[int, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.inputs = tensors_in((self.args, self.kwargs))
        self.input_nodes = [get_gradient_edge(tensor).node for tensor in self.inputs if tensor.requires_grad]
        self._versions = [tensor._version for tensor in self.inputs]

    def inputs_changed(self) -> bool:
        return self._versions != [tensor._version for tensor in self.inputs]


class Tape:
    """The per-record losses of a batch, and the calls of layers with trainable parameters behind them.

    A module that owns parameters counts as one layer together with its children, because its forward may
    use their weights directly, as nn.MultiheadAttention does.
    """

    def __init__(self, model: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> None:
        self.calls: list[Call] = []
        self._names = {layer: name for name, layer in model.named_modules() if _owns_trainable(layer)}
        self._depth = 0
        with ExitStack() as hooks:
            for layer in self._names:
                hooks.enter_context(layer.register_forward_pre_hook(self._enter))
                hooks.enter_context(layer.register_forward_hook(self._leave, prepend=True, with_kwargs=True))
            self.losses = evaluate(loss, x, y)

    def backward(self) -> list[Call]:
        """The calls that the loss depends on, with their backprops. No weight gradient is computed."""
        edges = [edge for call in self.calls for edge in call.edges.values()]
        if not edges or not self.losses.requires_grad:
            return []
        ones = torch.ones_like(self.losses)
        backprops = iter(torch.autograd.grad(self.losses, edges, ones, allow_unused=True))
        for call in self.calls:
            call.backprops = {place: found for place in call.edges if (found := next(backprops)) is not None}
        used = [call for call in self.calls if call.backprops]
        for call in used:
            self._check(call)
        return used

    def _check(self, call: Call) -> None:
        for backprop in call.backprops.values():
            if backprop.shape[:1] != self.losses.shape:
                raise PrivacyError(
                    f"{describe(self._names[call.layer], call.layer)} does not get one row per record on "
                    "dimension 0, so clipping would bound rows instead of records. Keep the records on "
                    "dimension 0: pass [records, views, values] without folding it, call the layer once for "
                    "each view, expand a shared input to the batch, or set batch_first=True."
                )
        if call.inputs_changed():
            raise RuntimeError("A layer's input was changed in place after the layer had read it.")

    def _enter(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        self._depth += 1

    def _leave(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        self._depth -= 1
        outputs = tensors_in(result)
        if self._depth or not outputs or not torch.is_grad_enabled():
            return result
        # An edge outlives in-place changes to its tensor, unless that is a view. A custom layer's outputs
        # may also be its inputs, or feed each other. A copy has an edge of its own in all these cases.
        if type(layer) not in _FRESH_OUTPUT or outputs[0]._is_view():
            result = tree_map_only(Tensor, Tensor.clone, result)
        edges = {
            i: get_gradient_edge(tensor)
            for i, tensor in enumerate(tensors_in(result))
            if tensor.requires_grad
        }
        self.calls.append(Call(layer, args, kwargs, outputs, edges))
        return result


def evaluate(loss: Loss, x: Tensor, y: Tensor) -> Tensor:
    """The loss of each record, with its graph."""
    with torch.enable_grad():
        # Copies, since a failed pass is repeated: one record must not decide how often a loss that works in
        # place changes the others.
        losses = loss(x.clone(), y.clone())
    if not isinstance(losses, Tensor) or losses.shape != (len(x),):
        raise PrivacyError(
            "The loss must be a tensor of shape [records], one value for each record, so that each can be "
            "clipped. Use reduction='none', and sum over every dimension except the first."
        )
    return losses


def describe(name: str, layer: nn.Module) -> str:
    """How a message begins when it is about this layer."""
    return f"Layer {name!r} ({type(layer).__name__})" if name else f"The model ({type(layer).__name__})"


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in any nesting of tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _owns_trainable(layer: nn.Module) -> bool:
    owner = (
        next(layer.parameters(recurse=False), None) is not None
        or is_parametrized(layer)
        or any(isinstance(child, nn.ParameterList | nn.ParameterDict) for child in layer.children())
    )
    return owner and any(parameter.requires_grad for parameter in layer.parameters())
