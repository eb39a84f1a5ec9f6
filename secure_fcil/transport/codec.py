"""Named tensors as blocks: a JSON index of names, types and shapes, then the raw little-endian values.

Both directions work a block at a time, so a large model is never copied whole.
"""

import json
import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from secure_fcil.errors import UploadError
from secure_fcil.transport.framing import FRAME_BYTES, MAX_STATE_BLOCKS

_TYPES = {
    name: getattr(torch, name)
    for name in (
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
    )
}
_ALIGNMENT = 64


def to_blocks(tensors: Mapping[str, Tensor]) -> list[bytes]:
    index, blocks = [], []
    for name, tensor in sorted(tensors.items()):
        if (kind := str(tensor.dtype).removeprefix("torch.")) not in _TYPES:
            raise UploadError(f"The state's {name!r} has type {kind}. Use one of {', '.join(_TYPES)}.")
        index.append((name, kind, list(tensor.shape)))
        if tensor.numel():
            raw = (
                tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
            )
            blocks += [
                raw[start : start + FRAME_BYTES].tobytes() for start in range(0, len(raw), FRAME_BYTES)
            ]
    return [json.dumps(index).encode(), *blocks]


def from_blocks(blocks: Iterable[bytes]) -> dict[str, Tensor]:
    source = iter(blocks)
    try:
        index = [
            (str(name), _TYPES[kind], torch.Size(shape)) for name, kind, shape in json.loads(next(source))
        ]
        sizes = [math.prod(shape) * dtype.itemsize for _, dtype, shape in index]
        if not 0 <= min(sizes, default=0) <= sum(sizes) <= MAX_STATE_BLOCKS * FRAME_BYTES:
            raise ValueError("impossible sizes")
        # One allocation, which NumPy backs with huge pages. Equal alignment keeps arithmetic reproducible.
        buffer = np.empty(sum(sizes) + _ALIGNMENT * (len(sizes) + 1), np.uint8)
        tensors, start = {}, 0
        for (name, dtype, shape), size in zip(index, sizes, strict=True):
            start += -(buffer.ctypes.data + start) % _ALIGNMENT
            raw = buffer[start : (start := start + size)]
            for offset in range(0, size, FRAME_BYTES):
                raw.data[offset : offset + FRAME_BYTES] = next(source)
            tensors[name] = (
                torch.frombuffer(raw, dtype=dtype) if size else torch.empty(0, dtype=dtype)
            ).view(shape)
        if next(source, None) is not None:
            raise ValueError("blocks left over")
    except (ValueError, TypeError, KeyError, RuntimeError, StopIteration) as error:
        raise UploadError("The model's state is damaged or cut off.") from error
    return tensors
