"""The secret that the clients share and the server never has."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from secure_fcil.errors import PrivacyError
from secure_fcil.files import write_atomically

_HEADER = b"secure-fcil key 1\n"
_SECRET_BYTES = 32


@dataclass(frozen=True)
class FederationKey:
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(_SECRET_BYTES), repr=False)

    def _derive(self, purpose: str, length: int) -> bytes:
        return HKDF(SHA256(), length, salt=None, info=f"secure-fcil/1/{purpose}".encode()).derive(self.secret)

    @property
    def id(self) -> bytes:
        """A public name for the key."""
        return self._derive("id", 16)

    @property
    def ckks_secret(self) -> bytes:
        return self._derive("ckks", 64)

    @property
    def state_key(self) -> bytes:
        return self._derive("aes-gcm", 32)

    def save(self, path: Path) -> None:
        write_atomically(path, [_HEADER, self.secret])

    @classmethod
    def load(cls, path: Path) -> FederationKey:
        data = path.read_bytes() if path.is_file() else b""
        if not data.startswith(_HEADER) or len(data) != len(_HEADER) + _SECRET_BYTES:
            raise PrivacyError(f"{path} is missing or is not a federation key. Restore it from a backup.")
        return cls(data[len(_HEADER) :])
