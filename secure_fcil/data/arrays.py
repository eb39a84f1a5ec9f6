"""Data that is already numbers: .npz files, scikit-learn's digits and the user's own arrays."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from secure_fcil.data.parts import Part, reading
from secure_fcil.errors import DataError

# The weights of Pillow's conversion to grey, so that arrays and image files agree.
LUMA = (0.299, 0.587, 0.114)


def read_digits() -> Part:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return from_arrays("digits", digits.images / 16, digits.target)


def read_npz(path: Path) -> Part:
    with _archive(path, "x", "y") as archive:
        arrays = [np.asarray(archive[key]) for key in ("x", "y", "classes") if key in archive]
    return from_arrays(str(path), *arrays)


def npz_batches(path: Path, values: int) -> Iterator[np.ndarray]:
    """An .npz file's x as it is stored, about `values` values at a time."""
    with _archive(path, "x") as archive, archive.zip.open("x.npy") as file:
        shape: tuple[int, ...] = ()
        by_column, dtype = True, np.dtype(object)
        if np.lib.format.read_magic(file) == (1, 0):
            shape, by_column, dtype = np.lib.format.read_array_header_1_0(file)
        if by_column or dtype.hasobject or len(shape) < 2 or 0 in shape:
            yield archive["x"]
            return
        width = math.prod(shape[1:])
        size = max(1, values // width)
        for start in range(0, shape[0], size):
            count = min(size, shape[0] - start)
            yield np.frombuffer(file.read(count * width * dtype.itemsize), dtype).reshape(count, *shape[1:])


@contextmanager
def _archive(path: Path, *keys: str) -> Iterator[Any]:
    with reading(path, "an .npz file", zipfile.BadZipFile, zlib.error, KeyError), path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                if not set(keys) <= set(archive.files):
                    raise DataError(
                        f"{path} holds {archive.files}, not {' and '.join(keys)}. "
                        f"Save it with np.savez(path, {', '.join(f'{key}={key}' for key in keys)})."
                    )
                yield archive
        except ValueError as error:
            raise DataError(
                f"{path} holds an array that is damaged or made of Python objects, which are never loaded. "
                "Save it again, with numbers in x and np.array(names, dtype=str) for text."
            ) from error


def read_memory(origin: str, data: Any) -> Part:
    """An (x, y) pair, or a map-style data set whose items are such pairs."""
    try:
        if isinstance(data, tuple | list) and len(data) == 2:
            x, y = map(_as_array, data)
        else:
            pairs = [data[index] for index in range(len(data))]
            x = np.array([_as_array(value) for value, _ in pairs])
            y = np.array([_as_array(label) for _, label in pairs])
    except (TypeError, ValueError, KeyError) as error:
        raise DataError(
            f"{origin}, a {type(data).__name__}, cannot be read: {str(error).rstrip('.')}. Pass an (x, y) "
            "pair of arrays, or a Dataset with a length whose items are (x, y) pairs of one shape."
        ) from error
    # A data frame's text column arrives as Python objects.
    return from_arrays(origin, x, np.array(y.tolist()) if y.dtype == object else y)


def from_arrays(origin: str, x: np.ndarray, y: np.ndarray, classes: np.ndarray | None = None) -> Part:
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if y.ndim != 1 or x.shape[:1] != y.shape:
        raise DataError(
            f"{origin} has x of shape {x.shape} and y of shape {y.shape}. "
            "Give one label for each input, as a number or a name."
        )
    if not x.size:
        raise DataError(f"{origin} holds no values: x has shape {x.shape}. Check how it was made.")
    x = _inputs(origin, x)
    unscaled = x.ndim == 4 and x.dtype != np.uint8 and (x.min() < 0 or x.max() > 1)
    note = f"{origin}: images that are not uint8 are used as they are, and these go beyond [0, 1]"
    return Part(origin, x, class_names(origin, y, classes), (note,) if unscaled else ())


def class_names(origin: str, y: np.ndarray, classes: np.ndarray | None = None) -> list[str]:
    """Labels as text. Numbers are positions in `classes`, if there is such a list."""
    if y.dtype.kind == "f":
        if (wrong := np.flatnonzero(~np.isfinite(y) | (y != np.round(y)))).size:
            raise DataError(
                f"{origin} has the label {y[wrong[0]]} at index {wrong[0]}. Use whole numbers or names."
            )
        y = y.astype(np.int64)
    if y.dtype.kind not in "biuUS":
        raise DataError(f"{origin} has labels that are missing or of type {y.dtype}. Use integers or names.")
    if classes is not None and y.dtype.kind in "biu":
        if (wrong := np.flatnonzero((y < 0) | (y >= classes.size))).size:
            raise DataError(
                f"{origin} has the label {y[wrong[0]]} at index {wrong[0]}, but names {classes.size} "
                f"classes. Use labels from 0 to {classes.size - 1}."
            )
        y = classes.ravel()[y.astype(np.int64)]
    with reading(origin, "labels in UTF-8", UnicodeDecodeError):
        return (np.char.decode(y, "utf-8") if y.dtype.kind == "S" else y.astype(str)).tolist()


def resized(origin: str, x: np.ndarray, size: tuple[int, int] | None, channels: int | None) -> np.ndarray:
    """NCHW images with another size or number of channels, and the same type."""
    shape = (channels or x.shape[1], *(size or x.shape[2:]))
    if shape == x.shape[1:]:
        return x
    if shape[0] != x.shape[1] and {shape[0], x.shape[1]} != {1, 3}:
        raise DataError(
            f"{origin} has images of {x.shape[1]} channels, which cannot be turned into {shape[0]}. "
            "Save them as grey or RGB."
        )
    result = np.empty((len(x), *shape), dtype=x.dtype)
    for start in range(0, len(x), 256):
        batch = torch.tensor(x[start : start + 256], dtype=torch.float32)
        if shape[0] < x.shape[1]:
            batch = torch.einsum("nchw,c->nhw", batch, torch.tensor(LUMA))[:, None]
        batch = torch.nn.functional.interpolate(batch, shape[1:], mode="bilinear", antialias=True)
        result[start : start + 256] = (batch.round() if x.dtype == np.uint8 else batch).numpy()
    return result


def _as_array(value: Any) -> np.ndarray:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def _inputs(origin: str, x: np.ndarray) -> np.ndarray:
    """Finite vectors or NCHW images. Only images stay uint8, since Records reads that type as pixels."""
    if x.dtype.kind not in "biuf" or not 2 <= x.ndim <= 4:
        raise DataError(
            f"{origin} has x of type {x.dtype} and shape {x.shape}. Give numbers, as vectors (N, D) or as "
            "images (N, H, W), (N, H, W, C) or (N, C, H, W)."
        )
    if x.ndim == 3:
        x = x[:, None]
    elif x.ndim == 4 and x.shape[3] < x.shape[1]:
        x = x.transpose(0, 3, 1, 2)
    if x.ndim == 4 and x.dtype == np.uint8:
        return np.ascontiguousarray(x)
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(x, dtype=np.float16 if x.dtype == np.float16 else np.float32)
    if not (finite := np.isfinite(values)).all():
        first = np.unravel_index(finite.argmin(), x.shape)
        raise DataError(
            f"{origin} has the value {x[first]} in the input at index {first[0]}, which is not a finite "
            "32-bit number. Correct or remove that record."
        )
    return values
