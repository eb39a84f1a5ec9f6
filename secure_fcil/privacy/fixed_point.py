"""Sums as integers with a public range, so that a total is the same in any order, encrypted or not."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from secure_fcil.errors import ConfigError, UploadError

PIECE_VALUES = 2**18


@dataclass(frozen=True)
class Sum:
    """An upload of which the server gets only the total over clients.

    Each client's values must lie within `bound` of zero. They are rounded to a multiple of
    `bound / 2**bits`, with `bound` taken up to a power of two. `hint` is the fix for a value out of range.
    """

    shape: tuple[int, ...]
    bound: float
    bits: int = 30
    hint: str = "Raise the bound that the method declares for it."

    def __post_init__(self) -> None:
        if not (0 < self.bound < 2.0**500 and 1 <= self.bits <= 500):
            raise ConfigError(
                f"A Sum needs a positive bound and 1 to 500 bits, not {self.bound}, {self.bits}."
            )

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Piece:
    """One digit of a run of values: integers of at most 2**bits in size, in units of 2**exponent."""

    name: str
    start: int
    size: int
    bits: int
    exponent: int
    leading: bool

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("<i4" if self.bits <= 30 else "<i8")

    def check(self, integers: np.ndarray, contributors: int) -> None:
        limit = contributors * 2**self.bits
        if not (-limit <= integers.min() and integers.max() <= limit):
            raise UploadError(f"{self.name!r} holds a value outside its declared range.")


@dataclass(frozen=True)
class Layout:
    """How an exchange's sums are cut into integer pieces. A sum wider than `digit_bits` takes more digits."""

    sums: Mapping[str, Sum]
    digit_bits: int

    @cached_property
    def pieces(self) -> tuple[Piece, ...]:
        pieces = []
        for name, declared in self.sums.items():
            for start in range(0, declared.size, PIECE_VALUES):
                size = min(PIECE_VALUES, declared.size - start)
                exponent = math.ceil(math.log2(declared.bound))
                for used in range(0, declared.bits, self.digit_bits):
                    bits = min(self.digit_bits, declared.bits - used)
                    exponent -= bits
                    pieces.append(Piece(name, start, size, bits, exponent, leading=used == 0))
        return tuple(pieces)

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    def encode(self, values: Mapping[str, np.ndarray]) -> Iterator[np.ndarray]:
        """Check all values at once, then yield each piece's whole numbers as they are asked for."""
        if values.keys() != self.sums.keys():
            raise UploadError(f"The method uploads {sorted(values)}, but it declared {sorted(self.sums)}.")
        for name, declared in self.sums.items():
            _check(name, values[name], declared)
        return self._digits({name: value.reshape(-1) for name, value in values.items()})

    def _digits(self, values: Mapping[str, np.ndarray]) -> Iterator[np.ndarray]:
        # Scaling by a power of two and taking off the rounded part are both exact in floating point.
        scaled = digits = np.empty(0)
        for piece in self.pieces:
            if piece.leading:
                run = values[piece.name][piece.start : piece.start + piece.size]
                narrow = run.dtype == np.float32 and abs(piece.exponent) < 100
                scaled = np.multiply(run, 2.0**-piece.exponent, dtype=np.float32 if narrow else np.float64)
            else:
                scaled = (scaled - digits) * 2.0**piece.bits
            digits = np.rint(scaled)
            yield digits

    def decode(self, totals: Sequence[np.ndarray], name: str) -> np.ndarray:
        """One sum's float64 total, from the total of each piece."""
        flat = np.empty(self.sums[name].size)
        for index in self._pieces_of[name]:
            piece = self.pieces[index]
            run = flat[piece.start : piece.start + piece.size]
            if piece.leading:
                np.multiply(totals[index], 2.0**piece.exponent, out=run)
            else:
                run += totals[index] * 2.0**piece.exponent
        return flat.reshape(self.sums[name].shape)

    @cached_property
    def _pieces_of(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {name: [] for name in self.sums}
        for index, piece in enumerate(self.pieces):
            positions[piece.name].append(index)
        return positions


def _check(name: str, value: np.ndarray, declared: Sum) -> None:
    if value.shape != declared.shape:
        raise UploadError(f"The upload {name!r} has shape {value.shape}, but {declared.shape} was declared.")
    low, high = float(value.min(initial=0)), float(value.max(initial=0))
    if not (math.isfinite(low) and math.isfinite(high)):
        raise UploadError(f"The upload {name!r} is not finite, so it was not sent. {declared.hint}")
    if max(-low, high) > declared.bound:
        raise UploadError(
            f"The upload {name!r} is out of its range of ±{declared.bound:g}, so it was not sent. "
            + declared.hint
        )
