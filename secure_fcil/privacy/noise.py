"""The one source of privacy noise and of Poisson samples."""

import math
import os
import secrets
from collections.abc import Sequence

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

_BLOCK = 1 << 15  # Values made at a time, so that each pass over them stays in cache.
_ZEROS = memoryview(bytes(8 * _BLOCK))
_TAIL = 2.0**-12  # Uniform values up to this are too coarse for a logarithm, and are drawn again.


class NoiseSource:
    """Random values from an AES-256-CTR keystream.

    Every request gets a new key from the operating system. There is no seed and no state, so neither a
    fork, a copy nor a restored checkpoint can repeat noise, and threads may share one source.
    """

    def normal(self, shape: int | Sequence[int]) -> Tensor:
        """Independent standard normal values, as float64 on the CPU, with no cut-off in the tails.

        Add them in float64 and round afterwards. Rounding to float32 discards the low bits in which
        floating-point noise can betray the value under it. That is a mitigation, and no proof such as a
        discrete Gaussian has.
        """
        values = torch.empty(shape, dtype=torch.float64, device="cpu")
        for block in values.view(-1).split(_BLOCK):
            # Box-Muller: a radius and an angle give two values.
            pairs, rest = (len(block) + 1) // 2, len(block) // 2
            uniform = _uniform(2 * pairs)
            radius = _exponential(uniform[:pairs]).mul_(2).sqrt_()
            angle = uniform[pairs:].mul_(math.tau)
            torch.cos(angle, out=block[:pairs]).mul_(radius)
            torch.sin(angle[:rest], out=block[pairs:]).mul_(radius[:rest])
        return values

    def poisson_sample(self, count: int, rate: float) -> np.ndarray:
        """Sorted positions below `count`, each included independently with probability `rate`.

        The rate is rounded down to a multiple of 2^-64, so an accountant that assumes `rate` is safe.
        """
        if count < 0 or not 0 <= rate <= 1:
            raise ValueError("A Poisson sample needs a count of at least 0 and a rate from 0 to 1.")
        if rate == 1:
            return np.arange(count)
        return np.flatnonzero(_words(count) < np.uint64(math.floor(math.ldexp(rate, 64))))

    def seed(self) -> int:
        """An unpredictable seed for `torch.manual_seed`. It is for dropout and the like, never for noise."""
        return secrets.randbits(63)


def _words(count: int) -> np.ndarray:
    """`count` random 64-bit words."""
    keystream = Cipher(algorithms.AES(os.urandom(32)), modes.CTR(bytes(16))).encryptor()
    words = np.empty(count + 2, dtype=np.uint64)  # update_into may ask for a spare cipher block.
    for start in range(0, count, _BLOCK):
        keystream.update_into(_ZEROS[: 8 * (count - start)], words[start:].data.cast("B"))
    return words[:count]


def _uniform(count: int) -> Tensor:
    """Multiples of 2^-52 in (0, 1], all equally likely."""
    words = _words(count)
    words >>= np.uint64(12)
    words |= np.float64(1).view(np.uint64)  # 52 random bits under the exponent of 1 lie in [1, 2).
    values = words.view(np.float64)
    return torch.from_numpy(np.subtract(2, values, out=values))


def _exponential(uniform: Tensor) -> Tensor:
    """Turn uniform values into standard exponential ones, in place.

    A logarithm alone would end the normal tails at 8.5 deviations, and at a large epsilon one record moves a
    release further than that. An exponential value beyond a threshold is that threshold plus a new
    exponential value, so drawing the tail again, recursively, is exact and has no largest result.
    """
    tail = np.flatnonzero(uniform.numpy() <= _TAIL)
    values = uniform.log_().neg_()
    if len(tail):
        values.numpy()[tail] = _exponential(_uniform(len(tail))).numpy() - math.log(_TAIL)
    return values
