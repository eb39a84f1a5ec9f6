"""From a table's cells to inputs: numeric columns as they are, then one value for each category."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from secure_fcil.config import MAX_CATEGORIES, DataConfig
from secure_fcil.data.cells import as_text, decimal_mark, is_numeric, mostly_numbers, parse_numbers
from secure_fcil.data.classes import canonical, look_alikes
from secure_fcil.data.parts import Cells, counted
from secure_fcil.data.schema import Column
from secure_fcil.errors import ConfigError, DataError, suggest

# With fewer distinct values than this, an identifier cannot be told from a category.
_FEWEST_IDENTIFIERS = 10


def infer_columns(origin: str, cells: Cells, config: DataConfig, notes: list[str]) -> tuple[Column, ...]:
    """The numeric columns and then the categorical ones, each by name, so that a file's order is moot."""
    _check_names("ignore", config.ignore, cells.columns, f"an input column of {origin}")
    names = sorted(set(cells.columns) - set(config.ignore))
    _check_names("categorical", config.categorical, names, f"an input column of {origin}")
    columns = []
    for name in names:
        if column := _infer_column(origin, name, cells.columns[name], declared=name in config.categorical):
            columns.append(column)
        else:
            notes.append(f"{origin}: left out column {name!r}, which is empty")
    if not columns:
        raise DataError(f"{origin} has no columns to learn from. It needs one besides the label.")
    numeric = [column for column in columns if column.categories is None]
    _check_names("scale", config.scale, [column.name for column in numeric], f"a numeric column of {origin}")
    return (*numeric, *(column for column in columns if column.categories is not None))


def encode_table(
    origin: str, cells: Cells, columns: tuple[Column, ...], config: DataConfig, notes: list[str]
) -> np.ndarray:
    """A float64 row for each record, with NaN for an empty numeric cell."""
    names = [column.name for column in columns]
    others = sorted(set(cells.columns) - set(names) - set(config.ignore))
    for name in names:
        if name not in cells.columns:
            fix = suggest(name, others) if others else "Add it, or put it in data.ignore."
            raise DataError(f"{origin} lacks the training data's column {name!r}. {fix}")
    written = {
        column.name: as_text(origin, column.name, cells.columns[column.name])
        for column in columns
        if column.categories is None and not is_numeric(cells.columns[column.name])
    }
    mark = config.decimal or decimal_mark(written.values())
    blocks = []
    for column in columns:
        name, stored = column.name, cells.columns[column.name]
        if column.categories is not None:
            text = as_text(origin, name, stored)
            closed = name in config.categories and name not in config.open_categories
            blocks.append(_one_hot(origin, name, text, column.categories, notes, closed))
        elif name in written:
            values = parse_numbers(origin, name, written[name], mark, semicolons=cells.semicolons)
            blocks.append(_bounded(origin, name, values))
        else:
            blocks.append(_bounded(origin, name, stored.cast(pa.float64(), safe=False).to_numpy()))
    return np.column_stack(blocks).astype(np.float64, copy=False)


def _check_names(key: str, names: Iterable[str], known: Iterable[str], what: str) -> None:
    for name in names:
        if name not in known:
            fix = suggest(name, known) if known else "Remove it."
            raise ConfigError(f"data.{key} names {name!r}, which is not {what}. {fix}")


def _infer_column(origin: str, name: str, stored: pa.ChunkedArray, *, declared: bool) -> Column | None:
    if is_numeric(stored) and not declared:
        return None if pc.all(stored.is_null(nan_is_null=True), min_count=0).as_py() else Column(name)
    text = as_text(origin, name, stored)
    if not declared and mostly_numbers(text):
        return Column(name)
    filled = text.filter(pc.not_equal(text, ""))
    categories = sorted(set(map(canonical, filled.unique().to_pylist())))
    found = f"Column {name!r} of {origin} has {len(categories):,} different values in {len(filled):,} rows"
    if not declared and len(categories) >= max(_FEWEST_IDENTIFIERS, len(filled) / 2):
        raise DataError(
            f"{found}, like an identifier. "
            "Put it in data.ignore or, if they are categories, in data.categorical."
        )
    if len(categories) > MAX_CATEGORIES:
        raise DataError(f"{found}; the limit is {MAX_CATEGORIES:,}. Group them, or put it in data.ignore.")
    if not declared and (twins := look_alikes(categories)):
        raise DataError(
            f"Column {name!r} of {origin} has both {twins[0]!r} and {twins[1]!r}. "
            "Spell them alike or, if they differ, put the column in data.categorical."
        )
    return Column(name, tuple(categories)) if categories else None


def _one_hot(
    origin: str,
    name: str,
    text: pa.ChunkedArray,
    categories: tuple[str, ...],
    notes: list[str],
    closed: bool,
) -> np.ndarray:
    spellings = text.unique()
    known = pc.index_in(pa.array(map(canonical, spellings.to_pylist())), pa.array(categories))
    positions = known.take(pc.index_in(text, spellings))
    unknown = pc.and_(positions.is_null(), pc.not_equal(text, ""))
    if closed and (row := pc.index(unknown, True).as_py()) >= 0:
        raise DataError(
            f"Row {row + 1} of {origin} has {(cell := text[row].as_py())!r} in column {name!r}, which "
            f"data.categories lacks. Correct the cell, or put the column in data.open_categories to read "
            f"such cells as empty. {suggest(cell, categories)}"
        )
    if unseen := pc.sum(unknown).as_py():
        notes.append(
            f"{origin}: column {name!r} has {counted(unseen, 'cell')} with a category that the training data "
            "lacks, read as empty"
        )
    return np.asarray(positions.fill_null(-1).to_numpy()[:, None] == np.arange(len(categories)))


def _bounded(origin: str, name: str, values: np.ndarray) -> np.ndarray:
    if (wrong := np.flatnonzero(np.abs(values) > np.finfo(np.float32).max)).size:
        raise DataError(
            f"Row {wrong[0] + 1} of {origin} has {values[wrong[0]]} in column {name!r}, which is not a "
            "finite 32-bit number. Correct or empty the cell."
        )
    return values
