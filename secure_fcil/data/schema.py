"""What every member of a federation may know about the data: its classes and the shape of an input."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Column:
    """A table column. A numeric one is one input value; a categorical one is one value per category."""

    name: str
    categories: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Schema:
    """Label i is `classes[i]`. Images are (channels, height, width); anything else is (values,).

    A table's numeric columns come first, in `columns` and in each input alike.
    """

    kind: Literal["image", "table", "vector"]
    shape: tuple[int, ...]
    classes: tuple[str, ...]
    columns: tuple[Column, ...] = ()

    @property
    def numeric_columns(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns if column.categories is None)
