"""The meaning of a table's cells: text, labels and numbers. Rows are counted from 1, below the header."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from secure_fcil.data.parts import counted
from secure_fcil.errors import ConfigError, DataError, suggest

_NO_NUMBER = pa.array(pyarrow.csv.ConvertOptions().null_values)
_SPACERS = "'\u2019 \u00a0\u202f"
_OTHER_MARK = {".": ",", ",": "."}
_AMBIGUOUS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
# Numbers as people write them: 1.234,5 and <5, $12, (3.5), 40% or 70 kg.
_LIKE_A_NUMBER = (
    rf"^[<>=≤≥~(+\-\p{{Sc}}\s]*[.,]?\d[\d.,{_SPACERS}]*([eE][+-]?\d+)?(\s*[%)*+\-\p{{Sc}}]|\s\S+)?$"
)


def label_column(origin: str, label: str | None, columns: Sequence[str]) -> str:
    if label is None:
        raise ConfigError(
            f"data.label is not set, so the class column of {origin} is unknown. {suggest('', columns)}"
        )
    if label not in columns:
        raise ConfigError(f"data.label = {label!r} is not a column of {origin}. {suggest(label, columns)}")
    return label


def lacking(origin: str, wanted: Sequence[str], found: Sequence[str]) -> DataError:
    """The error for a table that has the columns `found`, and not all that a model takes."""
    missing = [name for name in wanted if name not in found]
    near = get_close_matches(missing[0].casefold(), [n.casefold() for n in found if n not in wanted], n=1)
    return DataError(
        f"{origin} lacks {counted(len(missing), 'column')} that the model takes: "
        f"{', '.join(map(repr, missing[:10]))}{', ...' if len(missing) > 10 else ''}. "
        + (suggest(near[0], found) if near else "Name each in the header. Its cells may be empty.")
    )


def as_text(origin: str, name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cells without the spaces around them, and "" where they are empty."""
    try:
        text = column.cast(pa.string())
    except pa.ArrowException as error:
        raise DataError(
            f"Column {name!r} of {origin} holds {column.type}, not numbers or text. Put it in data.ignore."
        ) from error
    if pa.types.is_floating(column.type):
        text = pc.if_else(pc.is_nan(column), "", text)
    return pc.utf8_trim_whitespace(text.fill_null(""))


def labels_of(origin: str, name: str, text: pa.ChunkedArray) -> list[str]:
    labels: list[str] = text.to_pylist()
    if "" in labels:
        raise DataError(
            f"Row {labels.index('') + 1} of {origin} has no label in column {name!r}. "
            "Fill it in or remove the row."
        )
    return labels


def is_numeric(column: pa.ChunkedArray) -> bool:
    return any(test(column.type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))


def mostly_numbers(text: pa.ChunkedArray) -> bool:
    """Whether half of the distinct values look like numbers, so that the rest are likely to be mistakes."""
    values = _number_text(text).unique().drop_null()
    return len(values) > 0 and 2 * _count(values, _LIKE_A_NUMBER) >= len(values)


def decimal_mark(columns: Iterable[pa.ChunkedArray]) -> str | None:
    """The mark that a file's numbers show, if any do: 2,5 shows a comma, and 1,234 shows nothing."""
    votes = dict.fromkeys(_OTHER_MARK, 0)
    for text in columns:
        values = _number_text(text).unique()
        values = values.filter(pc.invert(pc.match_substring_regex(values, _AMBIGUOUS)))
        for mark in votes:
            votes[mark] += _count(values.filter(pc.match_substring_regex(values, "[.,]")), _number(mark))
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def parse_numbers(
    origin: str, name: str, text: pa.ChunkedArray, mark: str | None, *, semicolons: bool
) -> np.ndarray:
    """A text column's values, with NaN for cells that are empty or say so, as NA does."""
    cells = _number_text(text)

    def refuse(wrong: pa.ChunkedArray, reason: str) -> None:
        if (row := pc.index(wrong, True).as_py()) >= 0:
            raise DataError(
                f"Row {row + 1} of {origin} has {text[row].as_py()!r} in column {name!r}, {reason}."
            )

    if mark is None:
        doubtful = pc.match_substring_regex(cells, _AMBIGUOUS)
        refuse(
            doubtful if semicolons else pc.and_(doubtful, pc.match_substring(cells, ",")),
            'where the mark may set off decimals or thousands. Set data.decimal to "." or ","',
        )
        mark = "."
    refuse(
        pc.invert(pc.match_substring_regex(cells, _number(mark))),
        f"which is not a number with {mark!r} as its decimal mark. Correct or empty the cell, set "
        "data.decimal, or put the column in data.categorical or data.ignore",
    )
    plain = pc.replace_substring_regex(cells, f"[{_OTHER_MARK[mark]}{_SPACERS}]", "")
    return np.asarray(pc.replace_substring(plain, ",", ".").cast(pa.float64()).to_numpy())


def _number_text(text: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(pc.is_in(text, _NO_NUMBER), None, pc.replace_substring(text, "\u2212", "-"))


def _number(mark: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}{_SPACERS}]\d{{3}})+)"
    return rf"^[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$"


def _count(values: pa.Array, pattern: str) -> int:
    return int(pc.match_substring_regex(values, pattern).true_count)
