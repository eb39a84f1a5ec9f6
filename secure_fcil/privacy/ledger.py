"""What each record has spent. The ledger is data: epsilon is computed from it, never stored."""

import hashlib
import secrets
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from secure_fcil.privacy import fisher_ledger
from secure_fcil.privacy.accounting import History, Mechanism
from secure_fcil.privacy.calibration import Budget

SCHEMA = """
CREATE TABLE ledger_key (secret BLOB NOT NULL);
CREATE TABLE cohorts (id INTEGER PRIMARY KEY, parent INTEGER REFERENCES cohorts);
CREATE TABLE records (id BLOB PRIMARY KEY, cohort INTEGER NOT NULL REFERENCES cohorts) WITHOUT ROWID;
CREATE TABLE charges (
    cohort INTEGER NOT NULL REFERENCES cohorts, release TEXT NOT NULL,
    noise_multiplier REAL NOT NULL, sample_rate REAL NOT NULL, steps INTEGER NOT NULL
);
CREATE TABLE refusals (release TEXT NOT NULL, records INTEGER NOT NULL);
"""

_UNKNOWN = 0


def identify(database: sqlite3.Connection, fingerprints: Sequence[bytes]) -> list[bytes]:
    """Keyed hashes: without this ledger's key they cannot be matched with a record or another ledger."""
    secret = database.execute("SELECT secret FROM ledger_key").fetchone()[0]
    return [hashlib.blake2b(digest, key=secret, digest_size=16).digest() for digest in fingerprints]


class Ledger:
    """Charges by cohort, in a database whose owner commits them together with the upload they paid for.

    Records that arrive together are one cohort. When only some of a cohort take part in a release, they
    go on as a branch that inherits its history. So whether a record may take part depends on what it
    has spent itself and never on another record, which would break the sensitivity.
    """

    def __init__(self, database: sqlite3.Connection, budget: Budget) -> None:
        self._database = database
        self.budget = budget
        self._cohort_of: dict[bytes, int] = dict(database.execute("SELECT id, cohort FROM records"))
        self._sizes = Counter(self._cohort_of.values())
        self._histories: defaultdict[int, History] = defaultdict(Counter)
        charges = database.execute("SELECT cohort, noise_multiplier, sample_rate, steps FROM charges")
        for cohort, noise_multiplier, sample_rate, steps in charges:
            self._histories[cohort][Mechanism(noise_multiplier, sample_rate)] += steps

    @staticmethod
    def create(database: sqlite3.Connection) -> None:
        database.executescript(SCHEMA + fisher_ledger.SCHEMA)
        database.execute("INSERT INTO ledger_key VALUES (?)", [secrets.token_bytes(32)])

    def charge(self, ids: Sequence[bytes], release: str, cost: History) -> np.ndarray:
        """Charge each record that can afford `cost`, and return the mask of those records."""
        cohorts = np.array([self._cohort_of.get(record, _UNKNOWN) for record in ids], dtype=np.int64)
        admitted = np.zeros(len(ids), dtype=bool)
        for cohort in np.unique(cohorts).tolist():
            if not self.budget.allows(self._histories[cohort] + cost):
                continue
            members = np.flatnonzero(cohorts == cohort)
            admitted[members] = True
            if len(members) != self._sizes[cohort]:
                cohort = self._branch(cohort, [ids[member] for member in members.tolist()])
            self._histories[cohort] += cost
            rows = [(cohort, release, *mechanism, steps) for mechanism, steps in cost.items()]
            self._database.executemany("INSERT INTO charges VALUES (?, ?, ?, ?, ?)", rows)
        if not admitted.all():
            self._database.execute("INSERT INTO refusals VALUES (?, ?)", [release, int((~admitted).sum())])
        return admitted

    def _branch(self, parent: int, ids: list[bytes]) -> int:
        execute = self._database.execute
        cohort = execute("INSERT INTO cohorts (parent) VALUES (?) RETURNING id", [parent or None]).fetchone()[
            0
        ]
        execute(
            "INSERT INTO charges SELECT ?, release, noise_multiplier, sample_rate, steps "
            "FROM charges WHERE cohort = ?",
            [cohort, parent],
        )
        self._database.executemany("REPLACE INTO records VALUES (?, ?)", [(record, cohort) for record in ids])
        self._cohort_of.update(dict.fromkeys(ids, cohort))
        self._histories[cohort] = self._histories[parent].copy()
        self._sizes[cohort] = len(ids)
        if parent != _UNKNOWN:
            self._sizes[parent] -= len(ids)
        return cohort

    def epsilon(self) -> float:
        """The largest of any record."""
        return max((self.budget.spent(history) for history in self._histories.values()), default=0.0)


def refusals(database: sqlite3.Connection) -> int:
    """How many releases have gone ahead without some records, because those were at the cap."""
    return database.execute("SELECT count(*) FROM refusals").fetchone()[0]


def has_charges(database: sqlite3.Connection) -> bool:
    return bool(database.execute("SELECT 1 FROM charges UNION ALL SELECT 1 FROM fisher").fetchone())
