"""A client's stored exemplars, in its local state: float16 `codes` and int32 `labels`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from secure_fcil.methods.interface import State

CODES, LABELS = "codes", "labels"
_LARGEST = torch.finfo(torch.float16).max


def exemplar_bytes(values: int) -> int:
    return values * torch.float16.itemsize + torch.int32.itemsize


@dataclass(frozen=True)
class Memory:
    """`labels` are positions in the schema's classes. With raw exemplars, `codes` are the examples."""

    codes: Tensor
    labels: Tensor

    @classmethod
    def of(cls, local: State, device: torch.device) -> Memory:
        codes, labels = (local.get(name, torch.empty(0)) for name in (CODES, LABELS))
        return cls(codes.to(device, torch.float32), labels.to(device, torch.int64))


def store(local: State, parts: list[Memory], per_class: int) -> None:
    """Keep a random `per_class` of each class's exemplars."""
    codes = torch.cat([part.codes.cpu() for part in parts])
    labels = torch.cat([part.labels.cpu() for part in parts])
    order = torch.randperm(len(labels))
    kept = torch.cat([order[:0], *(order[labels[order] == label][:per_class] for label in labels.unique())])
    local[CODES], local[LABELS] = codes[kept].clamp(-_LARGEST, _LARGEST).half(), labels[kept].int()
