"""A client's durable file: its ledger, its own state, its last uploads and its sample, written together."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from secure_fcil.errors import PrivacyError, UploadError
from secure_fcil.files import replacing
from secure_fcil.privacy.keys import FederationKey
from secure_fcil.privacy.ledger import Ledger
from secure_fcil.privacy.seal import PlainSeal, StateSeal

FORMAT_VERSION = 1

_SCHEMA = f"""
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE blocks (
    run TEXT NOT NULL, kind TEXT NOT NULL, exchange INTEGER NOT NULL, position INTEGER NOT NULL,
    data BLOB NOT NULL, PRIMARY KEY (run, kind, exchange, position)
);
"""


def create_store(path: Path) -> None:
    with replacing(path) as temporary, closing(sqlite3.connect(temporary)) as database:
        database.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF;" + _SCHEMA)
        Ledger.create(database)
        database.commit()


class ClientStore:
    """Nothing is durable until `commit`, and then all of it is. With a `key`, all blocks are encrypted."""

    def __init__(self, database: sqlite3.Connection, run: str, path: Path, key: FederationKey | None) -> None:
        self._seal = StateSeal(key, run) if key else PlainSeal()
        self.database = database
        self.path = path
        self.run = run

    def upload(self, exchange: int) -> list[bytes]:
        """The sealed upload already made for this exchange, if any."""
        return self.blocks("upload", exchange)

    def last(self, kind: str) -> int:
        """The last exchange for which such blocks are kept, or -1."""
        query = "SELECT coalesce(max(exchange), -1) FROM blocks WHERE run = ? AND kind = ?"
        return self.database.execute(query, [self.run, kind]).fetchone()[0]

    def local_before(self, exchange: int) -> list[bytes]:
        return self._before("local", exchange)

    def personal_after(self, task: int) -> list[bytes]:
        return self._before("personal", task + 1)

    def specimen(self, exchange: int) -> list[bytes]:
        return self.blocks("specimen", exchange)

    def specimen_bytes(self, *, before: int) -> int:
        query = "SELECT total(length(data)) FROM blocks WHERE run = ? AND kind = 'specimen' AND exchange < ?"
        return int(self.database.execute(query, [self.run, before]).fetchone()[0])

    def _before(self, kind: str, end: int) -> list[bytes]:
        query = "SELECT max(exchange) FROM blocks WHERE run = ? AND kind = ? AND exchange < ?"
        return self.blocks(kind, self.database.execute(query, [self.run, kind, end]).fetchone()[0])

    def blocks(self, kind: str, exchange: int | None) -> list[bytes]:
        query = "SELECT data FROM blocks WHERE run = ? AND kind = ? AND exchange = ? ORDER BY position"
        found = [data for (data,) in self.database.execute(query, [self.run, kind, exchange])]
        try:
            return list(self._seal.open_state(found, exchange or 0, kind)) if found else []
        except UploadError as error:
            raise sqlite3.DatabaseError("it is damaged, or private/storage.key is not its key") from error

    def keep(self, kind: str, exchange: int, blocks: Iterable[bytes]) -> None:
        """Store an upload, a state or the like. The one before it stays too, for an exchange done again."""
        scope = {"run": self.run, "kind": kind, "exchange": exchange}
        self.database.execute(
            "DELETE FROM blocks WHERE run = :run AND kind = :kind AND exchange IS NOT "
            "(SELECT max(exchange) FROM blocks WHERE run = :run AND kind = :kind AND exchange < :exchange)",
            scope,
        )
        self._put(kind, exchange, blocks)

    def keep_personal(self, task: int, blocks: Iterable[bytes]) -> None:
        """Store the local state as the client's own model of a task, so that it can be scored later."""
        self._put("personal", task, blocks)

    def keep_specimen(self, exchange: int, blocks: Iterable[bytes]) -> None:
        self._put("specimen", exchange, blocks)

    def _put(self, kind: str, exchange: int, blocks: Iterable[bytes]) -> None:
        query = "DELETE FROM blocks WHERE run = ? AND kind = ? AND exchange = ?"
        self.database.execute(query, [self.run, kind, exchange])
        sealed = self._seal.seal_state(blocks, exchange, kind)
        rows = ((self.run, kind, exchange, position, block) for position, block in enumerate(sealed))
        self.database.executemany("INSERT INTO blocks VALUES (?, ?, ?, ?, ?)", rows)

    def commit(self) -> None:
        self.database.commit()


@contextmanager
def open_store(path: Path, run: str, key: FederationKey | None = None) -> Iterator[ClientStore]:
    """Open an existing store for this process alone. A lost ledger is never replaced by an empty one."""
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=rw", uri=True)) as database:
            database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = FULL; BEGIN EXCLUSIVE; END"
            )
            if database.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
                raise PrivacyError(f"{path} was written by a newer secure-fcil. Upgrade to read it.")
            yield ClientStore(database, run, path, key)
    except sqlite3.DatabaseError as error:
        raise PrivacyError(
            f"The ledger {path} cannot be used ({error}). It holds what the records have spent, so the "
            "client does not go on without it. Free the disk or the file, or put the file back."
        ) from error
