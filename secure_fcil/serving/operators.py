"""The operators that a stored model may call. Each computes a value, and none reaches a file or runs code."""

import operator
from collections.abc import Callable
from typing import Any

import torch

# For tuples of results, and for arithmetic on the batch size.
_PYTHON = {f"python.{name}": getattr(operator, name) for name in ("getitem", "add", "sub", "mul", "floordiv")}
_TAGS = {torch.Tag.core, torch.Tag.pointwise, torch.Tag.reduction}
# Common operators that have none of those tags. Any other is broken down into core operators on export.
_COMPOSITE = {
    *("linear", "matmul", "conv1d", "conv2d", "scaled_dot_product_attention", "dropout", "cdist"),
    *("batch_norm", "group_norm", "layer_norm", "softmax", "log_softmax", "logsumexp", "linalg_vector_norm"),
    *("adaptive_avg_pool2d", "max_pool2d", "upsample_bicubic2d", "upsample_bilinear2d"),
    *("_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa"),
    *("flatten", "unflatten", "reshape", "view_as", "expand_as", "transpose", "numpy_T", "contiguous"),
    *("to", "detach", "lift_fresh_copy", "index_put", "full_like", "new_full", "zeros", "ones", "arange"),
}


def name_of(target: object) -> str:
    """A name such as "aten.linear.default" or "python.getitem"."""
    return next((name for name, function in _PYTHON.items() if function is target), str(target))


def allowed(name: str) -> Callable[..., Any] | None:
    if name in _PYTHON:
        return _PYTHON[name]
    space, _, rest = name.partition(".")
    base, _, overload = rest.partition(".")
    found = getattr(getattr(torch.ops.aten, base, None), overload, None) if space == "aten" else None
    if not isinstance(found, torch._ops.OpOverload):
        return None
    return found if base.removesuffix("_") in _COMPOSITE or _TAGS & set(found.tags) else None
