"""Named tensors as blocks of safetensors bytes."""

from collections.abc import Iterable, Mapping

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from secure_fcil.errors import UploadError
from secure_fcil.transport.framing import FRAME_BYTES


def to_blocks(tensors: Mapping[str, Tensor]) -> list[bytes]:
    # safetensors refuses entries that share memory, as tied weights and views do.
    seen: set[int] = set()
    apart = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        apart[name] = tensor.clone() if address in seen else tensor
        seen.add(address)
    data = safetensors.torch.save(apart)
    return [data[start : start + FRAME_BYTES] for start in range(0, len(data), FRAME_BYTES)]


def from_blocks(blocks: Iterable[bytes]) -> dict[str, Tensor]:
    try:
        return dict(sorted(safetensors.torch.load(b"".join(blocks)).items()))
    except SafetensorError as error:
        raise UploadError(f"The model's state is damaged: {error}") from error
