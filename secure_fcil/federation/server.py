"""The server loop: open an exchange, add up the uploads, get the next state, store it and relay it."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from secure_fcil.errors import FederationError, UploadError
from secure_fcil.federation.charter import Charter, Round
from secure_fcil.federation.checkpoints import Checkpoints, Snapshot
from secure_fcil.privacy.rows import CollectedRows, RowsLayout
from secure_fcil.privacy.totals import EncryptedTotal, PlainTotal, RunningTotal, counted
from secure_fcil.transport.framing import MAX_STATE_BLOCKS
from secure_fcil.transport.v1.federation_pb2 import (
    KIND_AGGREGATE,
    KIND_CONTRIBUTE,
    KIND_DONE,
    KIND_WAIT,
    JoinRequest,
    PullRequest,
    Upload,
    Work,
)

Sealed = tuple[Sequence[bytes], Sequence[bytes]]
Aggregate = Callable[[Snapshot, list[Any]], Sealed]
"""(the snapshot that an exchange starts from, its plain total) -> the next state and carry."""

POLL_SECONDS = 10.0
# After this long without an answer, the same total also goes to another client. The lease then
# doubles for the rest of the run, since the step may just be slow.
LEASE_SECONDS = 60.0
# An upload is held whole before it counts, so this bounds the server's memory.
CONCURRENT_UPLOADS = 2


class Server:
    """One thread calls `run`; the transport's threads call `join`, `pull` and `push`.

    With encryption on there is no `aggregate` here: the server can only add, and a client does the rest.
    """

    def __init__(self, charter: Charter, checkpoints: Checkpoints, aggregate: Aggregate | None) -> None:
        self._charter = charter
        self.clients = charter.clients
        self._checkpoints = checkpoints
        self._aggregate = aggregate
        self._changed = threading.Condition()
        self._upload_slots = threading.Semaphore(CONCURRENT_UPLOADS)
        self._snapshot = checkpoints.latest()
        self.bytes_up, self.bytes_down = self._snapshot.bytes_up, self._snapshot.bytes_down
        self._joined: set[str] = set()
        self._dismissed: set[str] = set()
        self._failure: str | None = None
        self._lease = LEASE_SECONDS
        self._open(self._snapshot)

    def _open(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._awaited: set[str] = set()
        self._offer: list[bytes] | None = None
        self._offered_to: set[str] = set()
        self._lease_ends = 0.0
        self._answer: Sealed | None = None
        if not self._finished:
            current = self._charter.rounds[snapshot.exchange]
            self._awaited = set(current.contributors)
            self._total = self._new_total(current)

    def _new_total(self, current: Round) -> RunningTotal:
        if isinstance(current.layout, RowsLayout):
            return CollectedRows(current.layout)
        if self._charter.key_id:
            return EncryptedTotal(current.layout, len(self._charter.clients))
        return PlainTotal(current.layout)

    @property
    def _finished(self) -> bool:
        return self._snapshot.exchange == len(self._charter.rounds)

    def run(self, on_progress: Callable[[int], None]) -> None:
        """Run to the end, reporting how many exchanges are done and stored."""
        try:
            on_progress(self._snapshot.exchange)
            while not self._finished:
                self._exchange(self._charter.rounds[self._snapshot.exchange])
                on_progress(self._snapshot.exchange)
            with self._changed:
                self._changed.wait_for(
                    lambda: self._failure or len(self._dismissed) == len(self._charter.clients),
                    2 * self._lease,
                )
        except BaseException:
            self.stop("The server has stopped.")
            raise

    def _exchange(self, current: Round) -> None:
        self._await(lambda: not self._awaited, current)
        if self._aggregate is not None:
            self._answer = self._aggregate(self._snapshot, self._total.finish())
        else:
            with self._changed:
                self._offer = self._total.finish()
                self._changed.notify_all()
        state, carry = self._await(lambda: self._answer, current)
        snapshot = Snapshot(self._snapshot.exchange + 1, state, carry, self.bytes_up, self.bytes_down)
        self._checkpoints.save(snapshot, current.closes_task)
        with self._changed:
            self._open(snapshot)
            self._changed.notify_all()

    def _await(self, condition: Callable[[], Any], current: Round) -> Any:
        with self._changed:
            if not self._changed.wait_for(lambda: self._failure or condition(), self._charter.timeout):
                late = ", ".join(sorted(self._awaited or self._offered_to)) or "any client"
                self.stop(
                    f"No answer from {late} within federation.timeout = {self._charter.timeout:g} seconds "
                    f"in {current.label}. Raise the timeout, then run again to resume."
                )
            self._check_running()
            return condition()

    def stop(self, reason: str) -> None:
        """End the run and every waiting call."""
        with self._changed:
            self._failure = self._failure or reason
            self._changed.notify_all()

    def _check_running(self) -> None:
        if self._failure:
            raise FederationError(self._failure)

    def join(self, client: str, request: JoinRequest) -> None:
        self._charter.admit(client, request)
        with self._changed:
            self._joined.add(client)
            self._offered_to.discard(client)

    def _check_joined(self, client: str) -> None:
        self._check_running()
        if client not in self._joined:
            raise FederationError(f"{client!r} has not joined this federation.")

    def pull(self, client: str, request: PullRequest) -> tuple[Work, Iterator[bytes]]:
        with self._changed:
            self._check_joined(client)
            self._changed.wait_for(lambda: self._failure or self._work_for(client), POLL_SECONDS)
            self._check_running()
            kind, snapshot = self._work_for(client), self._snapshot
            state = snapshot.state if kind != KIND_WAIT and request.have != snapshot.exchange else ()
            carry: Sequence[bytes] = ()
            total: Sequence[bytes] = ()
            if kind == KIND_AGGREGATE:
                carry, total = snapshot.carry, self._offer or ()
                self._lease *= 2 if self._offered_to else 1
                self._offered_to.add(client)
                self._lease_ends = time.monotonic() + self._lease
            self.bytes_down += sum(map(len, chain(state, carry, total)))
        work = Work(kind=kind, exchange=snapshot.exchange, state_blocks=len(state), carry_blocks=len(carry))
        return work, chain(state, carry, total, self._dismiss(client) if kind == KIND_DONE else ())

    def _dismiss(self, client: str) -> Iterator[bytes]:
        """Runs once the transport has taken the last block."""
        with self._changed:
            self._dismissed.add(client)
            self._changed.notify_all()
        yield from ()

    def _work_for(self, client: str) -> Any:
        if self._finished:
            return KIND_DONE
        if client in self._awaited:
            return KIND_CONTRIBUTE
        if self._offer is not None and self._answer is None and time.monotonic() >= self._lease_ends:
            return KIND_AGGREGATE
        return KIND_WAIT

    def push(self, client: str, upload: Upload, blocks: Iterable[bytes]) -> None:
        """Count an answer once, and only when all of it has passed its checks. A repeat is ignored."""
        with self._changed:
            self._check_joined(client)
            self._charter.check_key(upload.key_id)
            if not self._wanted(client, upload):
                return
            total = self._total
        size = 0

        def measured() -> Iterator[bytes]:
            nonlocal size
            for block in blocks:
                size += len(block)
                yield block

        with self._upload_slots:
            adding = upload.kind == KIND_CONTRIBUTE
            checked = total.check(measured()) if adding else _whole_state(upload, measured())
            with self._changed:
                if not self._wanted(client, upload):
                    return
                if adding:
                    total.add(checked, client)
                    self._awaited.remove(client)
                else:
                    self._answer = checked[: upload.state_blocks], checked[upload.state_blocks :]
                self.bytes_up += size
                self._changed.notify_all()

    def _wanted(self, client: str, upload: Upload) -> bool:
        """False for an answer that is already in, and an error for one that was never asked for."""
        if upload.exchange < self._snapshot.exchange:
            return False
        if upload.exchange == self._snapshot.exchange and not self._finished:
            if (
                upload.kind == KIND_CONTRIBUTE
                and client in self._charter.rounds[upload.exchange].contributors
            ):
                return client in self._awaited
            if upload.kind == KIND_AGGREGATE and client in self._offered_to:
                return self._answer is None
        raise UploadError(f"{client!r} was not asked for this upload in exchange {upload.exchange}.")


def _whole_state(upload: Upload, blocks: Iterable[bytes]) -> list[bytes]:
    if not (upload.state_blocks and upload.carry_blocks):
        raise UploadError("The new state is empty.")
    if upload.state_blocks + upload.carry_blocks > MAX_STATE_BLOCKS:
        raise UploadError(
            f"The new state is larger than the limit of {MAX_STATE_BLOCKS} blocks of up to 1 MiB."
        )
    return list(counted(blocks, upload.state_blocks + upload.carry_blocks))
