"""The server's side of a sum: check an upload in full, then add it to the running total."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from secure_fcil.errors import UploadError
from secure_fcil.privacy import ckks
from secure_fcil.privacy.fixed_point import Layout

# The last value of each ciphertext is its check value.
CIPHERTEXT_VALUES = ckks.DEGREE - 1
# A sealed state's first block is this byte, the nonce and the tag.
STATE_VERSION, NONCE_BYTES, TAG_BYTES = b"\x01", 12, 16


def ciphertext_count(layout: Layout) -> int:
    return -(-layout.size // CIPHERTEXT_VALUES)


def counted(blocks: Iterable[bytes], expected: int) -> Iterator[bytes]:
    """Pass on exactly `expected` blocks, and read no further than one more."""
    count = 0
    for count, block in enumerate(blocks, 1):
        if count > expected:
            raise UploadError(f"The message has more than its {expected} blocks.")
        yield block
    if count < expected:
        raise UploadError(f"The message was cut off after {count} of {expected} blocks.")


class RunningTotal(Protocol):
    def check(self, blocks: Iterable[bytes]) -> list[Any]:
        """Read one whole upload without touching the total. Several threads may do so at once."""

    def add(self, upload: list[Any], client: str) -> None: ...

    def finish(self) -> list[Any]:
        """The total: integer pieces if it is plain, serialised ciphertexts if not."""


class PlainTotal:
    def __init__(self, layout: Layout) -> None:
        self._pieces = layout.pieces
        self._total: list[np.ndarray] = []

    def check(self, blocks: Iterable[bytes]) -> list[np.ndarray]:
        upload = []
        for block, piece in zip(counted(blocks, len(self._pieces)), self._pieces, strict=True):
            if len(block) != piece.size * piece.dtype.itemsize:
                raise UploadError(f"A block of {piece.name!r} has the wrong length.")
            upload.append(np.frombuffer(block, piece.dtype))
            piece.check(upload[-1], contributors=1)
        return upload

    def add(self, upload: list[np.ndarray], client: str = "") -> None:
        if not self._total:
            # One allocation, which NumPy backs with huge pages.
            whole = np.concatenate(upload, dtype=np.int64)
            self._total = np.split(whole, np.cumsum([len(term) for term in upload[:-1]], dtype=np.int64))
            return
        for total, term in zip(self._total, upload, strict=True):
            total += term

    def finish(self) -> list[np.ndarray]:
        total, self._total = self._total, []
        return total


class EncryptedTotal:
    def __init__(self, layout: Layout, clients: int) -> None:
        self._count = ciphertext_count(layout)
        self._clients = clients
        self._adder = ckks.Adder(clients)
        self._total: list[ckks.Ciphertext] = []

    def check(self, blocks: Iterable[bytes]) -> list[ckks.Ciphertext]:
        loader = ckks.Adder(self._clients)
        return [loader.load(block) for block in counted(blocks, self._count)]

    def add(self, upload: list[ckks.Ciphertext], client: str = "") -> None:
        if not self._total:
            self._total = upload
            return
        for total, term in zip(self._total, upload, strict=True):
            self._adder.add(total, term)

    def finish(self) -> list[bytes]:
        self._total.reverse()
        return [self._adder.save(self._total.pop()) for _ in range(len(self._total))]
