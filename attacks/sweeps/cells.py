"""The grid: a cell for each combination of values and each seed."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

from secure_fcil.config import Config
from secure_fcil.config_file import ConfigSource, Overrides, load_config, override_pairs
from secure_fcil.errors import ConfigError, SecureFcilError

DFIL, EPSILON, SEED = "privacy.dfil", "privacy.epsilon", "seed"
MAX_CELLS = 1000


@dataclass(frozen=True)
class Cell:
    """`others` are the values of the varied keys, apart from dFIL, epsilon and the seed."""

    config: Config
    others: dict[str, Any]

    @property
    def name(self) -> str:
        """Its folder. The digest keeps apart values that are written alike once they are safe in a path."""
        privacy = self.config.privacy
        values = {"dfil": privacy.dfil, "epsilon": privacy.epsilon, **self.others, "seed": self.config.seed}
        text = "_".join(f"{key}={'off' if value is None else value}" for key, value in values.items())
        safe = re.sub(r"[^a-z0-9_.=-]+", "-", text)[:120]
        return safe if safe == text else f"{safe}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"

    @contextmanager
    def named(self) -> Iterator[None]:
        try:
            yield
        except SecureFcilError as error:
            raise type(error)(f"In the cell {self.name}: {error}") from error


def grid(
    source: ConfigSource, overrides: Overrides, axes: Mapping[str, Any], train: str | None
) -> list[Cell]:
    """`axes` gives each key's values. Cells that come to the same settings are run once."""
    lists, count = {}, 1
    for key, values in axes.items():
        if (
            isinstance(values, str | Mapping)
            or not isinstance(values, Iterable)
            or not (values := list(values))
        ):
            raise ConfigError(f"{key} = {values!r} is not a list of values to sweep. Give at least one.")
        lists[key], count = values, count * len(values)
    if count > MAX_CELLS:
        raise ConfigError(
            f"The sweep has {count:,} cells, and at most {MAX_CELLS:,} are allowed. Give fewer values."
        )
    base = dict(override_pairs(overrides))
    cells = {}
    for values in product(*lists.values()):
        chosen = {
            key: "off" if value is None and key in (DFIL, EPSILON) else value
            for key, value in zip(lists, values, strict=True)
        }
        others = {key: value for key, value in chosen.items() if key not in (DFIL, EPSILON, SEED)}
        cell = Cell(load_config(source, base | chosen, train=train), others)
        cells[cell.name] = cell
    return list(cells.values())
