"""Each record's total dFIL."""

import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

SCHEMA = "CREATE TABLE fisher (record BLOB PRIMARY KEY, dfil REAL NOT NULL) WITHOUT ROWID;"

# Equal shares of the cap may add up to a hair more than it.
_ROUNDING = 1 + 1e-9


@dataclass(frozen=True)
class FisherBudget:
    """One client's policy: the target of each release, and how many releases a record can take part in."""

    per_release: float
    releases: int
    statistic: Literal["max", "mean"]

    @property
    def cap(self) -> float:
        return self.per_release * self.releases


class FisherLedger:
    """Lives in the client's database, so a charge is committed together with what it paid for."""

    def __init__(self, database: sqlite3.Connection, budget: FisherBudget) -> None:
        self._database = database
        self.budget = budget

    def affordable(self, ids: Sequence[bytes]) -> np.ndarray:
        """The mask of the records that one more release at the target would leave within the cap."""
        spent = dict(self._database.execute("SELECT record, dfil FROM fisher"))
        totals = np.array([spent.get(record, 0.0) for record in ids]) + self.budget.per_release
        return totals <= self.budget.cap * _ROUNDING

    def charge(self, ids: Sequence[bytes], dfil: np.ndarray) -> None:
        self._database.executemany(
            "INSERT INTO fisher VALUES (?, ?) ON CONFLICT DO UPDATE SET dfil = dfil + excluded.dfil",
            zip(ids, dfil.tolist(), strict=True),
        )

    def spent(self) -> float:
        """The largest total of any record."""
        return self._database.execute("SELECT coalesce(max(dfil), 0.0) FROM fisher").fetchone()[0]
