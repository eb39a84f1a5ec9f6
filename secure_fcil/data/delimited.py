"""CSV and TSV files. DuckDB finds the delimiter and splits the cells, which all stay text."""

import csv
import io
from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from secure_fcil.config import DataConfig
from secure_fcil.data.cells import label_column, labels_of, lacking
from secure_fcil.data.parts import Cells, Part, reading
from secure_fcil.errors import DataError

_HEADER_ROWS = 100

IsHeader = Callable[[list[str]], bool]
Refusal = Callable[[list[list[str]]], DataError]


def read_delimited(path: Path, config: DataConfig) -> Part:
    """The header is the first row that names the label and another column."""

    def refusal(rows: list[list[str]]) -> DataError:
        label_column(str(path), config.label, max(rows, key=len))
        return DataError(f"{path} has no columns to learn from. It needs one besides the label.")

    cells = _cells(
        path, lambda row: config.label in row and len(row) > 1, refusal, config.ignore.__contains__
    )
    label = label_column(str(path), config.label, list(cells.columns))
    return Part(str(path), cells, labels_of(str(path), label, cells.columns.pop(label)))


def read_columns(path: Path, names: Sequence[str]) -> Cells:
    """A table that needs no label. The header is the first row that holds all of `names`."""

    def refusal(rows: list[list[str]]) -> DataError:
        nearest = max(rows, key=lambda row: (len(set(row) & set(names)), len(row)))
        return lacking(str(path), names, nearest)

    return _cells(path, set(names).issubset, refusal, lambda name: True)


def _cells(path: Path, is_header: IsHeader, refusal: Refusal, ignored: Callable[[str], bool]) -> Cells:
    with reading(path, "a table"):
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise DataError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
    header, body = _header_and_body(path, text, is_header, refusal)
    # Files that were joined end to end repeat their header.
    repeats = (
        pc.equal(column.fill_null(""), name) for name, column in zip(header, body.columns, strict=True)
    )
    body = body.filter(pc.invert(reduce(pc.and_, repeats)))
    return Cells(_named_columns(path, header, body, ignored), semicolons=text.count(";") > len(body))


def _header_and_body(
    path: Path, text: str, is_header: IsHeader, refusal: Refusal
) -> tuple[list[str], pa.Table]:
    """Above the header are titles. If there is no header, `refusal` gets the rows that were tried."""
    candidates: list[list[str]] = []
    # The sniffer can be misled: by decimal commas under a title, or by a quotation mark that is not closed.
    for delimiter in (None, *(mark for mark in ";\t," if mark in text)):
        grid = _grid(path, text, delimiter)
        badly_quoted = grid is None
        if badly_quoted:
            # Only to learn whether the quotation marks are at fault, or this is the wrong delimiter.
            grid = _grid(path, text.replace('"', ""), delimiter)
        if grid is None:
            continue
        for index, row in enumerate(grid.slice(0, _HEADER_ROWS).to_pylist()):
            names = [cell for cell in row.values() if cell]
            if not is_header(names):
                candidates.append(names)
            elif not badly_quoted:
                return [cell or "" for cell in row.values()], grid.slice(index + 1)
            elif delimiter:
                raise DataError(
                    f"{path} has a quotation mark{_where_quoting_fails(text, delimiter)} that is not closed, "
                    "or is inside a quoted cell and not doubled. Correct it."
                )
    if not candidates:
        raise DataError(f'{path} cannot be split into rows and columns. Save it as "CSV UTF-8".')
    raise refusal(candidates)


def _where_quoting_fails(text: str, delimiter: str) -> str:
    """DuckDB's sniffer names no line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    last_good = 0
    try:
        for _ in reader:
            last_good = reader.line_num
    except csv.Error:
        return f" on line {last_good + 1}"
    return ""


def _grid(path: Path, text: str, delimiter: str | None) -> pa.Table | None:
    """The trimmed cells of the rows that have any: "" where empty, and null past the end of a row.

    None if the text cannot be split in this way.
    """
    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "temp_directory": "",
    }
    dialect: dict[str, Any] = {"delimiter": delimiter} if delimiter else {}
    try:
        with duckdb.connect(config=settings) as connection:
            connection.execute("SET enable_progress_bar = false")
            # From memory, because DuckDB would take a path as a glob pattern. Comments are off, since a
            # record may start with "#". Empty cells stay text, so that null can mean a short row.
            cells = connection.read_csv(
                io.StringIO(text),
                **dialect,
                header=False,
                comment="",
                quotechar='"',
                escapechar='"',
                all_varchar=True,
                na_values="\x1f",
                null_padding=True,
                sample_size=-1,
                parallel=False,
            ).to_arrow_table()
    except duckdb.Error:
        return None
    grid = pa.table([pc.utf8_trim_whitespace(column) for column in cells.columns], cells.column_names)
    grid = grid.filter(reduce(pc.or_, map(_filled, grid.columns)))
    if not len(grid):
        raise DataError(f"{path} is empty. Give a table with a header and a row for each record.")
    return grid


def _filled(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.not_equal(column.fill_null(""), "")


def _named_columns(
    path: Path, header: list[str], body: pa.Table, ignored: Callable[[str], bool]
) -> dict[str, pa.ChunkedArray]:
    width = max(position for position, name in enumerate(header, 1) if name)
    columns = {}
    for position, (name, column) in enumerate(zip(header, body.columns, strict=True), 1):
        wrong = _filled(column) if position > width else column.is_null()
        if (row := pc.index(wrong, True).as_py()) >= 0:
            raise DataError(
                f"Row {row + 1} of {path} has {'more' if position > width else 'fewer'} cells than the "
                f"header's {width}. Correct or remove it; a cell that holds the delimiter needs quotes."
            )
        if not name and not pc.any(_filled(column)).as_py():
            continue
        if not name and not ignored(name := f"column {position}"):
            raise DataError(
                f"Column {position} of {path} has no name, and may be a row number. "
                f"Name it, or put {name!r} in data.ignore."
            )
        if name in columns:
            raise DataError(f"{path} has two columns named {name!r}. Rename one.")
        columns[name] = column
    return columns
