"""IDX files, the format of MNIST and its relatives."""

import gzip
import re
import struct
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from secure_fcil.data.arrays import from_arrays
from secure_fcil.data.parts import Part, Source, reading, split_named
from secure_fcil.errors import DataError

_NAME = re.compile(r"(?!\.)(.*)(images|labels)[-.]idx\d-\w+(\.gz)?", re.IGNORECASE)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def holds_images(path: Path) -> bool:
    match = _NAME.fullmatch(path.name)
    return match is not None and match[2].lower() == "images" and path.is_file()


def idx_folder(folder: Path, files: list[Path]) -> Source:
    """The splits among a folder's images files."""
    # A file and its gzipped copy have the same prefix.
    distinct = {_prefix(file, "images"): file for file in sorted(files, reverse=True)}
    source: Source = {
        split_named(file.name) or "train": partial(read_idx, file) for file in distinct.values()
    }
    if len(source) < len(distinct):
        raise DataError(
            f"{folder} holds several IDX data sets. Name the images file to use, such as {min(files).name}."
        )
    return source


def read_idx(images: Path) -> Part:
    """An images file with the labels file beside it."""
    prefix = _prefix(images, "images")
    labels = [file for file in sorted(images.parent.iterdir()) if _prefix(file, "labels") == prefix]
    if not labels:
        raise DataError(f"{images} has no labels file. Put {prefix}labels-idx1-ubyte beside it.")
    return from_arrays(str(images), _read_array(images), _read_array(labels[0]))


def _prefix(path: Path, role: str) -> str | None:
    match = _NAME.fullmatch(path.name.lower())
    return match[1] if match and match[2] == role else None


def _read_array(path: Path) -> np.ndarray:
    with reading(path, "an IDX file", zlib.error, struct.error, ValueError):
        content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        zeros, code, rank = struct.unpack_from(">HBB", content)
        if zeros or code not in _TYPES:
            raise ValueError("it does not start with an IDX header")
        shape = struct.unpack_from(f">{rank}I", content, 4)
        return np.frombuffer(content, _TYPES[code], offset=4 + 4 * rank).reshape(shape).copy()
