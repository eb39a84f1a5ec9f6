"""The server's files. Under encryption they hold nothing that the server can read."""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from secure_fcil.errors import FederationError
from secure_fcil.files import write_atomically

FORMAT_VERSION = 2

_PARTS = ("state", "carry", "total")
_LATEST, _MIRROR = "latest.state", "mirror.state"


@dataclass(frozen=True)
class Snapshot:
    """The sealed state that `exchange` starts from, and the traffic up to there. Keys are ids, in hex.

    Once the exchange has a `total`, that and its `contributors` never change. `absent` members missed the
    exchange before, and `dismissed` ones have stored the last state. For each client of a deployment, `tasks`
    is how many it has, and `counted` in how many of each task's totals it is.
    """

    exchange: int = 0
    state: Sequence[bytes] = ()
    carry: Sequence[bytes] = ()
    bytes_up: int = 0
    bytes_down: int = 0
    state_key: str = ""
    total: Sequence[bytes] = ()
    total_key: str = ""
    contributors: Sequence[str] = ()
    absent: Sequence[str] = ()
    dismissed: Sequence[str] = ()
    tasks: Mapping[str, int] = field(default_factory=dict)
    counted: Mapping[str, Sequence[int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoints:
    """The latest snapshot, twice if `mirrored`, and the broadcast part of the one after each task."""

    directory: Path
    mirrored: bool = False

    def _task_path(self, task: int) -> Path:
        return self.directory / f"task-{task + 1}.state"

    def save(self, snapshot: Snapshot, closes_task: int | None = None) -> None:
        if not (self.directory / _LATEST).exists():
            _write(self.directory / _LATEST, Snapshot())
        if closes_task is not None:
            broadcast = Snapshot(snapshot.exchange, snapshot.state, state_key=snapshot.state_key)
            _write(self._task_path(closes_task), broadcast)
        # The mirror is never behind, so putting it in the other's place takes back nothing that was sent.
        for name in (_MIRROR, _LATEST) if self.mirrored else (_LATEST,):
            _write(self.directory / name, snapshot)

    def latest(self) -> Snapshot:
        path, mirror = self.directory / _LATEST, self.directory / _MIRROR
        # Starting again over later checkpoints would replace a model that the budget has paid for.
        if not (path.exists() or mirror.exists() or self._task_path(0).exists()):
            return Snapshot()
        return _read(path, f"Copy {mirror} over it" if mirror.exists() else None)

    def after_task(self, task: int) -> Snapshot:
        return _read(self._task_path(task))


def _checksum(header: dict[str, object], blocks: Sequence[bytes]) -> int:
    checksum = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    for block in blocks:
        checksum = zlib.crc32(block, checksum)
    return checksum


def _write(path: Path, snapshot: Snapshot) -> None:
    fields = vars(snapshot)
    blocks = [block for part in _PARTS for block in fields[part]]
    header = fields | {part: list(map(len, fields[part])) for part in _PARTS}
    header["format_version"] = FORMAT_VERSION
    line = json.dumps(header | {"crc32": _checksum(header, blocks)}).encode() + b"\n"
    try:
        write_atomically(path, [line, *blocks])
    except OSError as error:
        raise FederationError(
            f"The checkpoint {path} cannot be written: {error.strerror}. Free some space, then resume."
        ) from error


def _read(path: Path, fix: str | None = None) -> Snapshot:
    """Format 1 lacks the fields from `state_key` on, which keep their defaults."""
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline())
            if header["format_version"] > FORMAT_VERSION:
                raise FederationError(f"{path} was written by a newer secure-fcil. Upgrade to read it.")
            parts = {part: [file.read(size) for size in header.get(part, ())] for part in _PARTS}
        if header.pop("crc32") != _checksum(header, [block for part in parts.values() for block in part]):
            raise ValueError("wrong checksum")
        del header["format_version"]
        return Snapshot(**header | parts)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, MemoryError) as error:
        raise FederationError(
            f"The checkpoint {path} is missing, unreadable or damaged. {fix or 'Restore it from a backup'}."
        ) from error
