"""What the readers hand to `load_data`: labelled inputs, before the class list and input shape are fixed."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from secure_fcil.errors import DataError

if TYPE_CHECKING:
    import pyarrow as pa

Split = Literal["train", "validation", "test"]
SPLIT_WORDS: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "test": "test",
    "testing": "test",
    "t10k": "test",
}


class UnlabelledError(DataError):
    """No record has a label, as in the test split of a competition."""


@dataclass(frozen=True)
class EncodedImages:
    """Images that are still files or bytes. `items` yields each with a name for messages.

    The images can change only if `files` or `column` do, which makes those the key of the cache.
    """

    items: Callable[[], Iterator[tuple[str, str | bytes]]]
    count: int
    files: Sequence[str]
    column: str = ""


@dataclass(frozen=True)
class Cells:
    """A table's input columns. `semicolons` marks a file from a place where 1.234 may mean 1234."""

    columns: dict[str, pa.ChunkedArray]
    semicolons: bool = False


@dataclass(frozen=True)
class Part:
    """One split of a source, with each record's class name. `origin` names it in messages."""

    origin: str
    inputs: np.ndarray | EncodedImages | Cells
    names: Sequence[str]
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not len(self.names):
            raise DataError(f"{self.origin} holds no records. Check that it is the right source.")

    @property
    def kind(self) -> Literal["image", "table", "vector"]:
        if isinstance(self.inputs, Cells):
            return "table"
        return "vector" if isinstance(self.inputs, np.ndarray) and self.inputs.ndim == 2 else "image"


# A split is read, or downloaded, only when it is called for.
Source = dict[Split, Callable[[], Part]]


def split_named(name: str) -> Split | None:
    """The split that a name such as "train-00000-of-00002.parquet" mentions last."""
    words = re.findall(r"t10k|[a-z]+", name.lower())
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), None)


@contextmanager
def reading(origin: str | Path, form: str, *failures: type[Exception]) -> Iterator[None]:
    """Turn a library's failure to read `origin` as `form` into a DataError."""
    expected: tuple[type[Exception], ...] = (OSError, EOFError, *failures)
    try:
        yield
    except PermissionError as error:
        raise DataError(f"{origin} cannot be read: permission denied. Give this user access.") from error
    except expected as error:
        reason = str(error).partition("\n")[0].rstrip(". ")
        raise DataError(f"{origin} cannot be read as {form}: {reason}. Replace or remove it.") from error


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
