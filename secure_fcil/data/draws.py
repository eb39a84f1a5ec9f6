"""A place in [0, 1) for each record, from which a run on one machine holds records out and deals them."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from secure_fcil.data.records import Records


def fingerprints(records: Records, classes: Sequence[str]) -> list[bytes]:
    """A digest of each record's input and class name. Equal records are numbered, so each is its own."""
    copies: Counter[bytes] = Counter()
    digests = []
    for part in records.split():
        for row, label in zip(part.stored(), part.labels, strict=True):
            digest = hashlib.sha256(row.tobytes() + classes[label].encode()).digest()
            copies[digest] += 1
            digests.append(digest + copies[digest].to_bytes(4))
    return digests


def own_places(digests: Sequence[bytes], purpose: str, seed: int) -> np.ndarray:
    """Each from the record alone. DP needs this: adding a record to the data must move no other record."""
    key = f"{purpose}/{seed}".encode()
    words = b"".join(hashlib.blake2b(digest, key=key, digest_size=4).digest() for digest in digests)
    return np.frombuffer(words, "<u4") / 2**32


def even_places(count: int, rng: np.random.Generator) -> np.ndarray:
    """Evenly spaced and shuffled, so that every share is met to within one record."""
    return (rng.permutation(count) + rng.random()) / max(count, 1)
