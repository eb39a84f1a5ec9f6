"""Addition-only CKKS on TenSEAL's SEAL bindings, for whole numbers. docs/encryption.md derives the figures.

One parameter set: degree 8192 and a single 60-bit prime, which SEAL accepts at 128-bit security (the
limit is 218 bits). Both halves of each complex slot hold a value, and uploads are seeded ciphertexts.
"""

import math
import os
import tempfile
import threading
import weakref
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tenseal.sealapi as seal

from secure_fcil.errors import UploadError

DEGREE = 8192
PRIME_BITS = 60
UPLOAD_BYTES = 65_740
TOTAL_BYTES = 131_200
# A fresh ciphertext's error in one decoded value, from SEAL's deviation in each coefficient.
ERROR_STD = 3.24 * math.sqrt(DEGREE / 2)
# The encoder's rounding. It is the same for clients that upload the same values.
ROUNDING_STD = math.sqrt(DEGREE / 24)
MAX_RESIDUAL = 0.25

Ciphertext = Any


def scale_bits(clients: int) -> int:
    """Enough that the error of a total stays eight deviations below MAX_RESIDUAL."""
    deviation = math.hypot(ERROR_STD * math.sqrt(clients), ROUNDING_STD * clients)
    return math.ceil(math.log2(8 * deviation / MAX_RESIDUAL))


def digit_bits(clients: int) -> int:
    """The widest integers whose total cannot wrap around the prime, nor outgrow float64's precision."""
    headroom = math.log2(clients * math.sqrt(2))
    return min(40, math.floor(PRIME_BITS - 1.01 - scale_bits(clients) - headroom))


def _context(random_source: Any = None) -> Any:
    parameters = seal.EncryptionParameters(seal.SCHEME_TYPE.CKKS)
    parameters.set_poly_modulus_degree(DEGREE)
    parameters.set_coeff_modulus(seal.CoeffModulus.Create(DEGREE, [PRIME_BITS]))
    if random_source is not None:
        parameters.set_random_generator(random_source)
    context = seal.SEALContext(parameters, False, seal.SEC_LEVEL_TYPE.TC128)
    if not context.parameters_set():
        raise UploadError(f"SEAL refuses the CKKS parameters: {context.parameters_error_message()}")
    return context


@cache
def _shared_context() -> Any:
    """Making one costs as much as a dozen ciphertexts. It is read-only and holds no key or seed."""
    return _context()


class _Scratch:
    """SEAL saves to and loads from paths only. Nothing but ciphertexts passes through this file."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("ciphertext")
            self.path = f"/proc/self/fd/{descriptor}"
            self._file = os.fdopen(descriptor, "r+b", buffering=0)
        else:
            descriptor, self.path = tempfile.mkstemp()
            self._file = os.fdopen(descriptor, "r+b", buffering=0)
            weakref.finalize(self, Path(self.path).unlink)
        weakref.finalize(self, self._file.close)

    def read(self) -> bytes:
        self._file.seek(0)
        return self._file.read(2 * TOTAL_BYTES)

    def write(self, data: bytes) -> None:
        self._file.seek(0)
        self._file.write(data)
        self._file.truncate()


class Adder:
    """Loads, adds and saves ciphertexts. It has no key. Use one per thread."""

    def __init__(self, clients: int) -> None:
        self.scale = 2.0 ** scale_bits(clients)
        self.context = _shared_context()
        self._parameters_id = self.context.first_parms_id()
        self._evaluator = seal.Evaluator(self.context)
        self._scratch = _Scratch()

    def load(self, data: bytes) -> Ciphertext:
        if len(data) > 2 * TOTAL_BYTES:
            raise UploadError(f"A ciphertext of {len(data)} bytes is too long.")
        ciphertext = seal.Ciphertext()
        self._scratch.write(data)
        try:
            ciphertext.load(self.context, self._scratch.path)
        except (ValueError, RuntimeError) as error:
            raise UploadError("A ciphertext is truncated or damaged, or is no ciphertext at all.") from error
        if not (
            ciphertext.size() == 2
            and ciphertext.is_ntt_form()
            and not ciphertext.is_transparent()
            and ciphertext.parms_id() == self._parameters_id
            and ciphertext.scale == self.scale
        ):
            raise UploadError("A ciphertext was made with other parameters than this federation's.")
        return ciphertext

    def add(self, total: Ciphertext, term: Ciphertext) -> None:
        self._evaluator.add_inplace(total, term)

    def save(self, ciphertext: Ciphertext) -> bytes:
        ciphertext.save(self._scratch.path)
        return self._scratch.read()


class Cipher:
    """Encrypts and decrypts DEGREE whole numbers at a time, under the key that 64 secret bytes determine."""

    def __init__(self, secret: bytes, clients: int) -> None:
        # A seeded generator repeats its output, so it makes the key and nothing else. Encryption uses
        # the adder's context, whose generator SEAL seeds from the operating system.
        seeded = seal.Blake2xbPRNGFactory(np.frombuffer(secret, "<u8").tolist())
        key = seal.KeyGenerator(_context(seeded)).secret_key()
        self._adder = Adder(clients)
        self._encoder = seal.CKKSEncoder(self._adder.context)
        self._encryptor = seal.Encryptor(self._adder.context, key)
        self._decryptor = seal.Decryptor(self._adder.context, key)
        self._plain, self._turn = seal.Plaintext(), threading.Lock()

    def encrypt(self, integers: np.ndarray) -> bytes:
        with self._turn:
            self._encoder.encode(integers.view(np.complex128).tolist(), self._adder.scale, self._plain)
            return self._adder.save(self._encryptor.encrypt_symmetric(self._plain))

    def decrypt(self, data: bytes) -> np.ndarray:
        """Rounded at once: the CKKS error depends on the key, so it never leaves this function."""
        with self._turn:
            self._decryptor.decrypt(self._adder.load(data), self._plain)
            slots = self._encoder.decode_complex(self._plain)
        values = np.fromiter(slots, np.complex128, DEGREE // 2).view(np.float64)
        integers = np.rint(values)
        if not np.abs(values - integers).max() < MAX_RESIDUAL:
            raise UploadError(
                "A total did not decrypt to whole numbers: a client used another key, or a ciphertext was "
                "damaged. Check that all clients hold the same federation key."
            )
        return integers.astype(np.int64)
