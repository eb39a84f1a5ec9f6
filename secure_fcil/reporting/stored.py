"""Writes results and reports, and reads versioned JSON back."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, ValidationError

from secure_fcil.errors import DataError
from secure_fcil.files import write_atomically


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a DataError."""
    try:
        yield
    except OSError as error:
        raise DataError(
            f"{path} cannot be written: {error.strerror}. Choose a folder that you can write to."
        ) from error


def write_file(path: Path, content: str | bytes) -> Path:
    with writing(path):
        # A folder's name need not be valid Unicode.
        write_atomically(path, [content.encode(errors="replace") if isinstance(content, str) else content])
    return path


def save_stored(value: BaseModel, path: Path) -> Path:
    return write_file(path, value.model_dump_json(indent=2) + "\n")


def load_stored[Model: BaseModel](
    model: type[Model], path: Path, newest: int, redo: str = "repeat the run"
) -> Model:
    try:
        fields = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError) as error:
        raise DataError(
            f"{path} does not exist. Give the folder of a finished run: the --out of `secure-fcil run`."
        ) from error
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error
    except ValueError as error:
        raise _damaged(path, "it is not JSON", redo) from error
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(version, int):
        raise _damaged(path, "it has no format_version", redo)
    if version > newest:
        raise DataError(
            f"{path} has format {version}, and this version reads format {newest}. Upgrade secure-fcil."
        )
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place, reason = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        raise _damaged(path, f"{place}: {reason}" if place else reason, redo) from error


def _damaged(path: Path, reason: str, redo: str) -> DataError:
    return DataError(f"{path} is damaged ({reason}). Restore it, or {redo}.")
