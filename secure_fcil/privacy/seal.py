"""The one writer: every upload and every state is checked and sealed here before it leaves."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from secure_fcil.errors import UploadError
from secure_fcil.privacy import ckks
from secure_fcil.privacy.fixed_point import Layout
from secure_fcil.privacy.keys import FederationKey
from secure_fcil.privacy.totals import (
    CIPHERTEXT_VALUES,
    NONCE_BYTES,
    STATE_VERSION,
    ciphertext_count,
    counted,
)


class PlainSeal:
    """With encryption off: the same checks and the same integers, protected by TLS alone."""

    key_id = b""

    def seal_sums(self, values: Mapping[str, np.ndarray], layout: Layout, exchange: int) -> Iterator[bytes]:
        digits = zip(layout.pieces, layout.encode(values), strict=True)
        return (integers.astype(piece.dtype).tobytes() for piece, integers in digits)

    def seal_state(self, blocks: Iterable[bytes], exchange: int, part: str) -> list[bytes]:
        return list(blocks)

    def open_state(self, blocks: Iterable[bytes], exchange: int, part: str) -> Iterable[bytes]:
        return blocks


class StateSeal:
    """Named blocks under AES-GCM, bound to their run, their exchange and the key."""

    def __init__(self, key: FederationKey, run: str) -> None:
        self.key_id = key.id
        self._run = run
        self._state_key = algorithms.AES(key.state_key)

    def _binding(self, exchange: int, part: str) -> bytes:
        return f"{self._run}/{exchange}/{part}/{self.key_id.hex()}".encode()

    def seal_state(self, blocks: Iterable[bytes], exchange: int, part: str) -> list[bytes]:
        nonce = os.urandom(NONCE_BYTES)
        encryptor = Cipher(self._state_key, modes.GCM(nonce)).encryptor()
        encryptor.authenticate_additional_data(self._binding(exchange, part))
        body = [encryptor.update(block) for block in blocks]
        encryptor.finalize()
        return [STATE_VERSION + nonce + encryptor.tag, *body]

    def open_state(self, blocks: Iterable[bytes], exchange: int, part: str) -> Iterable[bytes]:
        body = iter(blocks)
        head = next(body, b"")
        try:
            version, nonce, tag = head[:1], head[1 : 1 + NONCE_BYTES], head[1 + NONCE_BYTES :]
            if version != STATE_VERSION:
                raise ValueError("unknown version")
            decryptor = Cipher(self._state_key, modes.GCM(nonce, tag)).decryptor()
            decryptor.authenticate_additional_data(self._binding(exchange, part))
            plain = [decryptor.update(block) for block in body]
            decryptor.finalize()
        except (InvalidTag, ValueError) as error:
            raise UploadError(
                "The model's state does not open: it is damaged, or was sealed with another key or for "
                "another run or exchange."
            ) from error
        return plain


class EncryptedSeal(StateSeal):
    """Sums under CKKS too, with the same binding."""

    def __init__(self, key: FederationKey, run: str, clients: int) -> None:
        super().__init__(key, run)
        self._cipher = ckks.Cipher(key.ckks_secret, clients)

    def _check_values(self, layout: Layout, exchange: int) -> np.ndarray:
        """A number for each ciphertext. Its total shows a missing, repeated or misplaced upload."""
        # A large value also makes the encoder's rounding errors as good as random, whatever is beside it.
        stream = hashlib.shake_128(self._binding(exchange, "sum")).digest(4 * ciphertext_count(layout))
        return np.frombuffer(stream, "<u4").astype(np.int64) % 2**27 + 2**27

    def seal_sums(self, values: Mapping[str, np.ndarray], layout: Layout, exchange: int) -> Iterator[bytes]:
        """Refuse bad values at once; encrypt as the blocks are asked for, which overlaps with sending."""
        checks = self._check_values(layout, exchange)
        runs = _recut(layout.encode(values), [CIPHERTEXT_VALUES] * len(checks))
        return map(self._encrypt, runs, checks, strict=True)

    def reseal(
        self, blocks: Sequence[bytes], new: EncryptedSeal, layout: Layout, exchange: int
    ) -> list[bytes]:
        """An upload under a new key, with the same values and so the same noise."""
        runs = map(self._decrypt, blocks, self._check_values(layout, exchange), strict=True)
        return list(map(new._encrypt, runs, new._check_values(layout, exchange), strict=True))

    def _encrypt(self, run: np.ndarray, check: int) -> bytes:
        slots = np.zeros(ckks.DEGREE)
        slots[: len(run)], slots[-1] = run, check
        return self._cipher.encrypt(slots)

    def open_total(
        self, blocks: Iterable[bytes], layout: Layout, exchange: int, contributors: int
    ) -> list[np.ndarray]:
        checks = self._check_values(layout, exchange) * contributors
        runs = (
            self._decrypt(block, checks[index]) for index, block in enumerate(counted(blocks, len(checks)))
        )
        total = list(_recut(runs, [piece.size for piece in layout.pieces]))
        next(runs, None)  # Refuses blocks that are left over.
        for piece, integers in zip(layout.pieces, total, strict=True):
            piece.check(integers, contributors)
        return total

    def _decrypt(self, block: bytes, check: int) -> np.ndarray:
        slots = self._cipher.decrypt(block)
        if slots[-1] != check:
            raise UploadError(
                "A total has the wrong check value: it is not the sum of this exchange's uploads, one from "
                "each contributor, under this key. It was discarded."
            )
        return slots[:-1]


Seal = PlainSeal | EncryptedSeal


def make_seal(key: FederationKey | None, run: str, clients: int) -> Seal:
    return EncryptedSeal(key, run, clients) if key else PlainSeal()


def _recut(arrays: Iterable[np.ndarray], sizes: Iterable[int]) -> Iterator[np.ndarray]:
    """The same values in runs of the given sizes. The last run may be short."""
    source = iter(arrays)
    rest: np.ndarray | None = np.empty(0, np.int64)
    for size in sizes:
        parts = []
        while size and rest is not None:
            parts.append(rest[:size])
            size -= len(parts[-1])
            rest = next(source, None) if size else rest[len(parts[-1]) :]
        yield np.concatenate(parts)
