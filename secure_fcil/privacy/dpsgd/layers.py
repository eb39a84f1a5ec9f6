"""From a layer's inputs and backprops to each record's gradient of its parameters."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional, grad
from torch.utils._pytree import tree_map_only

from secure_fcil.privacy.dpsgd.per_record import Dense, Factored, PerRecord, worth_factoring
from secure_fcil.privacy.dpsgd.tape import Call, tensors_in

Gradients = Iterator[tuple[Tensor, PerRecord]]
Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d

_MANY_POSITIONS = 128  # From here on, torch's convolution kernel beats copying out the patches.
_WEIGHT_GRADIENTS = {1: grad.conv1d_weight, 2: grad.conv2d_weight, 3: grad.conv3d_weight}


def layer_gradients(call: Call) -> Gradients:
    """Each trainable parameter of the layer, with its per-record gradients from this call."""
    layer = call.layer
    # A subclass or a reparametrisation may compute anything, so rules go by exact type and parameter names.
    plain = all(name in ("weight", "bias") for name, _ in layer.named_parameters())
    rule = (_RULES.get(type(layer)) or _opacus_rule(layer)) if plain else None
    if rule is None:
        return _any_layer(call)
    dtype = working_dtype(next(layer.parameters()))
    inputs = call.inputs[0].to(dtype) if call.inputs[0].is_floating_point() else call.inputs[0]
    return rule(layer, inputs, call.backprops[0].to(dtype))


def working_dtype(parameter: Tensor) -> torch.dtype:
    """Half precision is too coarse for norms and sums."""
    return torch.promote_types(parameter.dtype, torch.float32)


def _linear(layer: nn.Linear, inputs: Tensor, backprops: Tensor) -> Gradients:
    backprops = backprops.reshape(len(inputs), -1, layer.out_features)
    if layer.weight.requires_grad:
        yield layer.weight, Factored(inputs.reshape(len(inputs), -1, layer.in_features), backprops)
    if layer.bias is not None and layer.bias.requires_grad:
        yield layer.bias, Dense(backprops.sum(1))


def _convolution(layer: Convolution, inputs: Tensor, backprops: Tensor) -> Gradients:
    if layer.bias is not None and layer.bias.requires_grad:
        yield layer.bias, Dense(backprops.flatten(2).sum(2))
    if not layer.weight.requires_grad:
        return
    records, positions = len(inputs), math.prod(backprops.shape[2:])
    fan_in = math.prod(layer.weight.shape[1:])
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    padded = functional.pad(inputs, layer._reversed_padding_repeated_twice, mode)
    windows = _windows(layer, padded)
    spatial = len(layer.kernel_size)
    places, offsets = range(2, 2 + spatial), range(2 + spatial, 2 + 2 * spatial)
    if layer.groups == 1 and worth_factoring(positions, fan_in, layer.out_channels):
        patches = windows.permute(0, *places, 1, *offsets).reshape(records, positions, fan_in)
        yield layer.weight, Factored(patches, backprops.flatten(2).mT.contiguous())
    elif positions >= _MANY_POSITIONS:
        yield layer.weight, Dense(_records_as_groups(layer, padded, backprops))
    else:
        patches = windows.permute(0, 1, *offsets, *places).reshape(-1, fan_in, positions)
        values = backprops.reshape(len(patches), -1, positions) @ patches.mT
        yield layer.weight, Dense(values.view(records, *layer.weight.shape))


def _records_as_groups(layer: Convolution, padded: Tensor, backprops: Tensor) -> Tensor:
    """Each record's weight gradient, from one convolution in which every record has its own groups."""
    records, shape = len(padded), layer.weight.shape
    values = _WEIGHT_GRADIENTS[len(layer.kernel_size)](
        padded.flatten(0, 1)[None],
        (records * shape[0], *shape[1:]),
        backprops.flatten(0, 1)[None],
        stride=layer.stride,
        dilation=layer.dilation,
        groups=records * layer.groups,
    )
    return values.reshape(records, *shape)


def _windows(layer: Convolution, padded: Tensor) -> Tensor:
    """A view of what the kernel covers: [records, channels, *positions, *kernel]."""
    windows = padded
    for axis, (size, stride, gap) in enumerate(
        zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    ):
        windows = windows.unfold(2 + axis, gap * (size - 1) + 1, stride)[..., ::gap]
    return windows


_RULES: dict[type, Callable[[Any, Tensor, Tensor], Gradients]] = {
    nn.Linear: _linear,
    nn.Conv1d: _convolution,
    nn.Conv2d: _convolution,
    nn.Conv3d: _convolution,
}


def _opacus_rule(layer: nn.Module) -> Callable[[Any, Tensor, Tensor], Gradients] | None:
    """Opacus's sampler for a normalisation or embedding layer, in the settings that it gets right."""
    match layer:
        case nn.Embedding(padding_idx=None, scale_grad_by_freq=False) | nn.LayerNorm(bias=Tensor()):
            pass
        case nn.GroupNorm() | nn.RMSNorm() | nn.InstanceNorm1d() | nn.InstanceNorm2d() | nn.InstanceNorm3d():
            pass
        case _:
            return None
    from opacus import GradSampleModule  # Slow to import, and many models never need it.

    sampler = GradSampleModule.GRAD_SAMPLERS.get(type(layer))

    def rule(layer: nn.Module, inputs: Tensor, backprops: Tensor) -> Gradients:
        for parameter, values in sampler(layer, [inputs], backprops).items():
            yield parameter, Dense(values)

    return rule if sampler else None


def _any_layer(call: Call) -> Gradients:
    """Run the layer again under vmap, on one record at a time, and differentiate that.

    Raises RuntimeError or ValueError if vmap cannot repeat the call, as when the layer draws random numbers
    or takes a tensor that all records share.
    """
    parameters = {name: value for name, value in call.layer.named_parameters() if value.requires_grad}

    def one_record(values: dict[str, Any], inputs: list[Tensor], backprops: dict[int, Tensor]) -> Any:
        rows = iter(inputs)
        args, kwargs = tree_map_only(Tensor, lambda _: next(rows)[None], (call.args, call.kwargs))
        results = tensors_in(torch.func.functional_call(call.layer, values, args, kwargs))
        outputs = {place: results[place][0] for place in backprops}
        return sum((outputs[place] * backprops[place]).sum() for place in backprops), outputs

    per_record = torch.vmap(torch.func.grad(one_record, has_aux=True), in_dims=(None, 0, 0))
    gradients, repeated = per_record(parameters, call.inputs, call.backprops)
    # A shared tensor that is as long as the batch by chance would be split among the records unnoticed.
    if not all(_same_rows(again, call.outputs[place]) for place, again in repeated.items()):
        raise RuntimeError("The layer gives other outputs when it runs on one record at a time.")
    for name, parameter in parameters.items():
        yield parameter, Dense(gradients[name].to(working_dtype(parameter)))


def _same_rows(first: Tensor, second: Tensor) -> bool:
    errors, sizes = (rows.reshape(len(rows), -1).abs().amax(1) for rows in (first - second, second))
    return bool((errors <= 1e-3 * sizes).all())
