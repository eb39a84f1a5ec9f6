"""The one source of privacy noise and of Poisson samples."""

import math
import os
import secrets
from collections.abc import Sequence

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

_BLOCK = 1 << 16  # Values made at a time, so that each pass over them stays in cache.
_ZEROS = memoryview(bytes(8 * _BLOCK))
_LAYER_BITS = 10
_LAYERS = 1 << _LAYER_BITS
_TAIL_START = 4.038849846109505  # The value for which this many layers end exactly at the curve's peak.
_COARSE = 2.0**-8  # Uniform values up to this have too few digits for a logarithm, and are drawn again.


class NoiseSource:
    """Random values from an AES-256-CTR keystream.

    Every request gets new keys from the operating system. There is no seed and no state, so neither a
    fork, a copy nor a restored checkpoint can repeat noise, and threads may share one source.
    """

    def normal(self, shape: int | Sequence[int]) -> Tensor:
        """Independent standard normal values, as float64 on the CPU, with no cut-off in the tails.

        Add them in float64 and round afterwards. Rounding to float32 discards the low bits in which
        floating-point noise can betray the value under it. That is a mitigation, and no proof such as a
        discrete Gaussian has.
        """
        return torch.from_numpy(_normal(int(np.prod(shape))).reshape(shape))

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


def _curve(values: np.ndarray) -> np.ndarray:
    return np.exp(-0.5 * values**2)


def _layer_widths() -> np.ndarray:
    """Half-widths of the rectangles of equal area that cover the curve, from the bottom up, and a last 0.

    The bottom one is wider than the tail's start by as much as gives it the tail's area.
    """
    height = math.exp(-0.5 * _TAIL_START**2)
    area = _TAIL_START * height + math.sqrt(math.pi / 2) * math.erfc(_TAIL_START / math.sqrt(2))
    widths = [area / height, _TAIL_START]
    while len(widths) < _LAYERS:
        height += area / widths[-1]
        widths.append(math.sqrt(-2 * math.log(height)))
    return np.array([*widths, 0])


_WIDTHS = _layer_widths()
_HEIGHTS = _curve(_WIDTHS)
_STEPS = _WIDTHS[:-1] * 2.0 ** (_LAYER_BITS - 63)
_INNER_STEPS = (_WIDTHS[1:] / _STEPS).astype(np.int64)


def _normal(count: int) -> np.ndarray:
    """Marsaglia and Tsang's ziggurat (2000): pick a layer and a point in it, and keep it if under the curve.

    Over 99% of points are inside the layer above, and so are kept with no logarithm or sine.
    """
    values = np.empty(count)
    if count == 0:
        return values
    outer, outer_layers = [], []
    for start in range(0, count, _BLOCK):
        words = _words(min(_BLOCK, count - start)).view(np.int64)
        layers = words & (_LAYERS - 1)
        words >>= _LAYER_BITS  # The point must share no bits with the layer.
        # No index wraps; that mode is only the fastest.
        np.multiply(words, _STEPS.take(layers, mode="wrap"), out=values[start : start + _BLOCK])
        found = np.flatnonzero(np.abs(words, out=words) >= _INNER_STEPS.take(layers, mode="wrap"))
        outer.append(start + found)
        outer_layers.append(layers[found])
    places, layers = np.concatenate(outer), np.concatenate(outer_layers)
    if len(places):
        heights = _HEIGHTS[layers] + _uniform(len(places)) * (_HEIGHTS[layers + 1] - _HEIGHTS[layers])
        tail, missed = places[layers == 0], places[(layers > 0) & (heights > _curve(values[places]))]
        values[tail] = np.copysign(_tail(len(tail)), values[tail])
        values[missed] = _normal(len(missed))
    return values


def _tail(count: int) -> np.ndarray:
    """Normal values beyond the tail's start, by rejection from the Rayleigh distribution's tail."""
    if count == 0:
        return np.empty(0)
    values = np.sqrt(_TAIL_START**2 + 2 * _exponential(count))
    missed = np.flatnonzero(_uniform(count) * values > _TAIL_START)
    values[missed] = _tail(len(missed))
    return values


def _exponential(count: int) -> np.ndarray:
    """Standard exponential values, with no largest one.

    A logarithm alone would end the normal tails below 10 deviations, and at a large epsilon one record moves
    a release that far. An exponential value beyond a threshold is the threshold plus a new exponential
    value, so drawing those again, recursively, is exact.
    """
    uniform = _uniform(count)
    values = -np.log(uniform)
    if len(coarse := np.flatnonzero(uniform <= _COARSE)):
        values[coarse] = _exponential(len(coarse)) - math.log(_COARSE)
    return values


def _uniform(count: int) -> np.ndarray:
    """Multiples of 2^-53 in (0, 1], all equally likely."""
    return ((_words(count) >> 11) + 1) * 2.0**-53


def _words(count: int) -> np.ndarray:
    """Random unsigned 64-bit words."""
    keystream = Cipher(algorithms.AES(os.urandom(32)), modes.CTR(bytes(16))).encryptor()
    words = np.empty(count + 2, dtype=np.uint64)  # update_into may ask for a spare cipher block.
    for start in range(0, count, _BLOCK):
        keystream.update_into(_ZEROS[: 8 * (count - start)], words[start:].data.cast("B"))
    return words[:count]
