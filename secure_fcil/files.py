"""Where files go, and how they are written so that a crash never leaves half of one."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from secure_fcil.errors import DataError, suggest


def cache_directory(kind: str) -> Path:
    """A folder for decoded images or features. It holds private data, so only its owner may enter."""
    path = Path(os.environ.get("SECURE_FCIL_CACHE") or platformdirs.user_cache_dir("secure-fcil")) / kind
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def sync_directory(path: Path) -> None:
    """Make a rename in it survive a power cut. Windows has no such call."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary file (mode 0600) that takes the place of `path` once the block has succeeded."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield Path(name)
            os.fsync(file.fileno())
        Path(name).replace(path)
        sync_directory(path.parent)
    finally:
        Path(name).unlink(missing_ok=True)


def write_atomically(path: Path, parts: Iterable[bytes]) -> None:
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.writelines(parts)


def check_exists(path: Path) -> None:
    if not path.exists():
        beside = [file.name for file in sorted(path.parent.glob("[!.]*"))]
        raise DataError(
            f"{path} does not exist. {suggest(path.name, beside) if beside else 'Check the path.'}"
        )
