"""The server's files. Under encryption they hold nothing that the server can read."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from secure_fcil.errors import FederationError
from secure_fcil.files import write_atomically

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Snapshot:
    """The sealed state that `exchange` starts from, and the traffic up to there."""

    exchange: int = 0
    state: Sequence[bytes] = ()
    carry: Sequence[bytes] = ()
    bytes_up: int = 0
    bytes_down: int = 0


@dataclass(frozen=True)
class Checkpoints:
    """The latest snapshot, and the broadcast part of the one after each task."""

    directory: Path

    def _task_path(self, task: int) -> Path:
        return self.directory / f"task-{task + 1}.state"

    def save(self, snapshot: Snapshot, closes_task: int | None) -> None:
        if not (self.directory / "latest.state").exists():
            _write(self.directory / "latest.state", Snapshot())
        if closes_task is not None:
            _write(self._task_path(closes_task), Snapshot(snapshot.exchange, snapshot.state))
        _write(self.directory / "latest.state", snapshot)

    def latest(self) -> Snapshot:
        path = self.directory / "latest.state"
        # Starting again over later checkpoints would replace a model that the budget has paid for.
        return _read(path) if path.exists() or self._task_path(0).exists() else Snapshot()

    def after_task(self, task: int) -> Snapshot:
        return _read(self._task_path(task))


def _checksum(header: dict[str, object], blocks: Sequence[bytes]) -> int:
    checksum = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    for block in blocks:
        checksum = zlib.crc32(block, checksum)
    return checksum


def _write(path: Path, snapshot: Snapshot) -> None:
    blocks = [*snapshot.state, *snapshot.carry]
    header = vars(snapshot) | {
        "format_version": FORMAT_VERSION,
        "state": [len(block) for block in snapshot.state],
        "carry": [len(block) for block in snapshot.carry],
    }
    line = json.dumps(header | {"crc32": _checksum(header, blocks)}).encode() + b"\n"
    try:
        write_atomically(path, [line, *blocks])
    except OSError as error:
        raise FederationError(
            f"The checkpoint {path} cannot be written: {error.strerror}. Free some space, then resume."
        ) from error


def _read(path: Path) -> Snapshot:
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline())
            if header["format_version"] > FORMAT_VERSION:
                raise FederationError(f"{path} was written by a newer secure-fcil. Upgrade to read it.")
            state, carry = ([file.read(size) for size in header[part]] for part in ("state", "carry"))
        if header.pop("crc32") != _checksum(header, state + carry):
            raise ValueError("wrong checksum")
        return Snapshot(header["exchange"], state, carry, header["bytes_up"], header["bytes_down"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise FederationError(
            f"The checkpoint {path} is missing, unreadable or damaged. Restore it, or choose another --out."
        ) from error
