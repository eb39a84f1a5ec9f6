"""Labelled inputs that may be larger than memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

BATCH_VALUES = 2**22


@dataclass(frozen=True)
class Records:
    """Some rows of an array, each with a label.

    `source` is an array, or the path of a .npy file, which is mapped and read a batch at a time.
    A uint8 source holds pixels, which are read as values in [0, 1]. A table's source is float64, with NaN
    for an empty numeric cell, until `transform` standardises it.
    """

    source: np.ndarray | Path
    rows: np.ndarray
    labels: np.ndarray
    transform: Callable[[Tensor], Tensor] | None = None

    @classmethod
    def of(cls, source: np.ndarray | Path, labels: np.ndarray) -> Records:
        return cls(source, np.arange(len(labels)), np.asarray(labels, dtype=np.int64))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def array(self) -> np.ndarray:
        return np.load(self.source, mmap_mode="r") if isinstance(self.source, Path) else self.source

    def subset(self, positions: np.ndarray | slice) -> Records:
        return replace(self, rows=self.rows[positions], labels=self.labels[positions])

    def detached(self) -> Records:
        """The same records without the rest of an array in memory, to hand to another process."""
        if isinstance(self.source, Path):
            return self
        return replace(self, source=self.source[self.rows], rows=np.arange(len(self)))

    def stored(self) -> np.ndarray:
        """The inputs as the source holds them."""
        return np.asarray(self.array[self.rows])

    def read(self) -> tuple[Tensor, Tensor]:
        """All inputs, as float32 unless `transform` gives another type, and their labels."""
        x = torch.from_numpy(self.stored())
        if x.dtype == torch.uint8:
            x = x / 255
        return self.transform(x) if self.transform else x.float(), torch.from_numpy(self.labels.copy())

    def split(self, size: int = 1024) -> Iterator[Records]:
        """Consecutive parts of at most `size` records, and fewer where inputs are large."""
        size = max(1, min(size, BATCH_VALUES // int(np.prod(self.array.shape[1:]))))
        return (self.subset(slice(start, start + size)) for start in range(0, len(self), size))
