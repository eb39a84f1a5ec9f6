"""Follows an input through the operations that an encoder really runs, and refuses the first unfit one."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from secure_fcil.errors import PrivacyError
from secure_fcil.privacy.dfil.encoders import PRECISE_TYPES, Encoder, check_output, differentiating
from secure_fcil.privacy.dfil.operations import SHAPE_ONLY, fix_for, is_smooth
from secure_fcil.privacy.dpsgd.tape import describe, tensors_in

_LARGEST_EPSILON = 1e-5  # A floor on a length that is this small guards a division, and is no threshold.
_UNSEEN = ("tolist", "numpy", "__array__", "__dlpack__", "register_hook")  # These never reach the dispatcher.
_HIDDEN = (
    "hides part of the Jacobian from autograd, so the noise would be too small. Remove detach, no_grad, "
    ".data, custom backward passes and conversions to Python or NumPy values. To freeze weights, use "
    "requires_grad_(False)."
)


def watch_forward(encoder: Encoder, x: Tensor) -> None:
    """Run the encoder on at least two records, and raise PrivacyError before any unfit operation runs."""
    with differentiating():
        x = x.detach().clone().requires_grad_().clone()
        operations = _Operations(x)
        with _Methods(operations), operations:
            output = encoder(x)
    check_output(output, len(x))
    if operations.depends(output) and output.grad_fn is None:
        raise _refusal(_HIDDEN)


class _Operations(TorchDispatchMode):
    """Tracks memory rather than tensors, so that views and writes in place are followed."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        # Holding each storage stops a later one from getting its address.
        self._made = {_address(x): x.untyped_storage()}
        self._dependent = set(self._made)
        self._lengths: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports torch's compiler, which takes longer than the check.

    def depends(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._dependent

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.strip("_")
        if name == "detach":  # Autograd calls it too. What counts is whether the result is used.
            return func(*args, **kwargs)
        schema = func._schema.arguments
        named = {argument.name: argument.default_value for argument in schema}
        named |= {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs
        written = tensors_in([named[a.name] for a in schema if a.alias_info and a.alias_info.is_write])
        self._check_fixed(func, name, named, written)
        sources = [] if name in SHAPE_ONLY else list(filter(self.depends, tensors_in((args, kwargs))))
        if sources:
            self._check_differentiable(name, named, sources)
        result = func(*args, **kwargs)
        outputs = tensors_in(result)
        if name == "lift_fresh" or not func.is_view:
            self._made |= {_address(tensor): tensor.untyped_storage() for tensor in outputs}
        if sources:
            if outputs[0].dtype not in PRECISE_TYPES:
                raise _refusal(f"rounds values to {outputs[0].dtype}. Keep them in float32 until the noise.")
            self._dependent.update(map(_address, outputs))
            self._lengths.difference_update(map(_address, written))
            if name == "linalg_vector_norm":
                self._lengths.add(_address(result))
        return result

    def _check_fixed(self, func: Any, name: str, named: dict[str, Any], written: list[Tensor]) -> None:
        if name == "cudnn_rnn":
            raise _refusal(
                "runs in cuDNN's recurrent kernel, which has no derivative in eval mode. Set device = 'cpu'."
            )
        if torch.Tag.nondeterministic_seeded in func.tags and named.get("dropout_p") != 0:
            raise _refusal(
                f"draws random numbers ({name}), so the release would not come from the function that was "
                "calibrated. Call eval() on the encoder to turn dropout off, and sample only after the noise."
            )
        # InstanceNorm runs as the batch norm of a single row.
        if "batch_norm" in name and named.get("training") and len(named["input"]) > 1:
            raise _refusal(
                "normalises with statistics of the batch, which mixes records. Use GroupNorm or LayerNorm, "
                "or keep running statistics and call eval() on the encoder."
            )
        if any(_address(tensor) not in self._made for tensor in written):
            raise _refusal(
                "changes its stored state in a forward pass, as BatchNorm does in training mode, so one "
                "record could affect another's release. Call eval() on the encoder, or remove the state."
            )

    def _check_differentiable(self, name: str, named: dict[str, Any], sources: list[Tensor]) -> None:
        if name == "local_scalar_dense":
            raise _refusal(_HIDDEN)
        if not is_smooth(name, named) and not self._guards_length(name, named):
            raise _refusal(
                f"applies {name!r}, which is not known to be continuously differentiable, so the Jacobian "
                f"could understate what the output reveals. {fix_for(name)}"
            )
        if not torch.is_grad_enabled() or any(tensor.grad_fn is None for tensor in sources):
            raise _refusal(_HIDDEN)

    def _guards_length(self, name: str, named: dict[str, Any]) -> bool:
        """Whether this is the floor that L2 normalisation puts under its divisor."""
        return (
            name in ("clamp", "clamp_min")
            and _address(named["self"]) in self._lengths
            and named.get("max") is None
            and not isinstance(named["min"], Tensor)
            and named["min"] <= _LARGEST_EPSILON
        )


class _Methods(TorchFunctionMode):
    def __init__(self, operations: _Operations) -> None:
        super().__init__()
        self._operations = operations

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _UNSEEN and self._operations.depends(args[0]):
            raise _refusal(_HIDDEN)
        return func(*args, **(kwargs or {}))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _refusal(problem: str) -> PrivacyError:
    """Names the running layer from the call stack, which also finds the modules that a closure calls."""
    running = []
    frame = inspect.currentframe()
    while frame and frame.f_code is not watch_forward.__code__:
        if isinstance(owner := frame.f_locals.get("self"), nn.Module):
            running.append(owner)
        frame = frame.f_back
    if not running:
        return PrivacyError(f"The encoder {problem}")
    name = next((name for name, layer in running[-1].named_modules() if layer is running[0]), "")
    return PrivacyError(f"{describe(name, running[0])} {problem}")
