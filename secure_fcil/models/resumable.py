"""Writes a float32 .npy file row by row, and picks up where an interrupted attempt stopped.

NAME.npy exists only once it is complete. Until then the rows are in NAME.partial, and NAME.progress
counts those that have reached the disk. Rows beyond that count are written again.
"""

import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from secure_fcil.files import write_atomically

CHECKPOINT_SECONDS = 5.0
DTYPE = np.dtype("<f4")


def write_rows(path: Path, shape: tuple[int, int], rows_from: Callable[[int], Iterable[np.ndarray]]) -> None:
    """Complete `path`. `rows_from(n)` gives the rows after the first n, in blocks. Hold a lock meanwhile."""
    if _is_complete(path, shape):
        return
    partial, progress = path.with_suffix(".partial"), path.with_suffix(".progress")
    partial.touch(mode=0o600)
    with partial.open("r+b") as file:
        done = _resume(file, progress, shape)
        saved_at = time.monotonic()
        try:
            for block in rows_from(done):
                file.write(block.astype(DTYPE, copy=False).tobytes())
                done += len(block)
                if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                    _checkpoint(file, progress, done)
                    saved_at = time.monotonic()
        finally:
            _checkpoint(file, progress, done)
    partial.replace(path)
    progress.unlink()


def _is_complete(path: Path, shape: tuple[int, int]) -> bool:
    try:
        return np.load(path, mmap_mode="r").shape == shape
    except FileNotFoundError, ValueError, EOFError:
        return False


def _resume(file: BinaryIO, progress: Path, shape: tuple[int, int]) -> int:
    """Cut `file` back to the rows that can be trusted, move to its end and return their number."""
    np.lib.format.write_array_header_1_0(file, {"descr": DTYPE.str, "fortran_order": False, "shape": shape})
    start, row_bytes = file.tell(), shape[1] * DTYPE.itemsize
    claimed = progress.read_bytes() if progress.exists() else b""
    present = (file.seek(0, os.SEEK_END) - start) // row_bytes
    done = min(int(claimed), present) if claimed.isdigit() else 0
    file.seek(start + done * row_bytes)
    file.truncate()
    _checkpoint(file, progress, done)
    return done


def _checkpoint(file: BinaryIO, progress: Path, done: int) -> None:
    file.flush()
    os.fsync(file.fileno())
    write_atomically(progress, [str(done).encode()])
