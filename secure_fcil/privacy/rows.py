"""Uploads that are not summed: a row for each record, or one value for each client. The server reads them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from secure_fcil.errors import UploadError
from secure_fcil.privacy.totals import counted

_BLOCK_BYTES = 2**20
_COUNT_BYTES = 8

Table = dict[str, np.ndarray]


@dataclass(frozen=True)
class Rows:
    """Float32 values of `shape` for each record, or with `classes`, an int64 label below that number."""

    shape: tuple[int, ...] = ()
    classes: int | None = None

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("<f4" if self.classes is None else "<i8")

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Each(Rows):
    """One float32 value of `shape` for each client. DP covers it, and encryption cannot."""


@dataclass(frozen=True)
class RowsLayout:
    """The number of rows, then each upload's values. A client sends at most `max_rows`."""

    columns: Mapping[str, Rows]
    max_rows: int

    @property
    def row_bytes(self) -> int:
        return sum(rows.size * rows.dtype.itemsize for rows in self.columns.values())

    def seal(self, values: Mapping[str, np.ndarray]) -> list[bytes]:
        if values.keys() != self.columns.keys():
            raise UploadError(f"The method uploads {sorted(values)}, but it declared {sorted(self.columns)}.")
        count = len(next(iter(values.values())))
        self._check_count(count)
        self._check(values, count)
        data = b"".join(values[name].astype(rows.dtype).tobytes() for name, rows in self.columns.items())
        starts = range(0, len(data), _BLOCK_BYTES)
        return [count.to_bytes(_COUNT_BYTES), *(data[start : start + _BLOCK_BYTES] for start in starts)]

    def open(self, blocks: Iterable[bytes]) -> Table:
        source = iter(blocks)
        head = next(source, b"")
        count = int.from_bytes(head)
        self._check_count(count)
        data = bytearray().join(counted(source, -(-count * self.row_bytes // _BLOCK_BYTES)))
        if len(head) != _COUNT_BYTES or len(data) != count * self.row_bytes:
            raise UploadError("The rows are cut off or too long.")
        table, start = {}, 0
        for name, rows in self.columns.items():
            table[name] = (
                np.frombuffer(data, rows.dtype, count * rows.size, start).reshape(count, *rows.shape).copy()
            )
            start += table[name].nbytes
        self._check(table, count)
        return table

    def _check_count(self, count: int) -> None:
        if count > self.max_rows:
            raise UploadError(
                f"An upload has more than federation.max_records = {self.max_rows} rows. Raise it."
            )

    def _check(self, table: Mapping[str, np.ndarray], count: int) -> None:
        for name, rows in self.columns.items():
            value = table[name]
            if value.shape != (count, *rows.shape):
                raise UploadError(
                    f"The upload {name!r} must have one row of shape {rows.shape} for each record."
                )
            if not np.isfinite(value).all():
                raise UploadError(f"The upload {name!r} is not finite. Lower the method's learning rate.")
            if rows.classes is not None and not ((value >= 0) & (value < rows.classes)).all():
                raise UploadError(f"The upload {name!r} holds a label outside its {rows.classes} classes.")


class EachLayout(RowsLayout):
    """Exactly one row, which methods see without the dimension of the rows."""

    def seal(self, values: Mapping[str, np.ndarray]) -> list[bytes]:
        return super().seal({name: value[None] for name, value in values.items()})

    def open(self, blocks: Iterable[bytes]) -> Table:
        return {name: value[0, ...] for name, value in super().open(blocks).items()}

    def _check_count(self, count: int) -> None:
        if count != 1:
            raise UploadError("The upload must hold one value for the client.")


class CollectedRows:
    """The server's side, in place of a running total."""

    def __init__(self, layout: RowsLayout) -> None:
        self._layout = layout
        self._tables: dict[str, Table] = {}

    def check(self, blocks: Iterable[bytes]) -> list[Table]:
        return [self._layout.open(blocks)]

    def add(self, upload: list[Table], client: str) -> None:
        self._tables[client] = upload[0]

    def finish(self) -> list[tuple[str, Table]]:
        tables, self._tables = self._tables, {}
        return list(tables.items())
