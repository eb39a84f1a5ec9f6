"""The server loop: open an exchange, add up the uploads, get the next state, store it and relay it."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from itertools import chain
from typing import Any

from secure_fcil.errors import UnavailableError, UploadError
from secure_fcil.federation.attendance import Attendance
from secure_fcil.federation.charter import Charter
from secure_fcil.federation.checkpoints import Checkpoints, Snapshot
from secure_fcil.federation.uploads import Measured, new_total, whole_state
from secure_fcil.transport.framing import PROTOCOL
from secure_fcil.transport.v1.federation_pb2 import (
    KIND_AGGREGATE,
    KIND_CONTRIBUTE,
    KIND_DONE,
    KIND_WAIT,
    JoinRequest,
    Progress,
    PullRequest,
    Standing,
    Upload,
    Work,
)

log = logging.getLogger(__name__)

Sealed = tuple[Sequence[bytes], Sequence[bytes]]
Aggregate = Callable[[Snapshot, list[Any], int], Sealed]
"""(the snapshot that an exchange starts from, its plain total, how many gave it) -> next state and carry."""

POLL_SECONDS = 10.0
# After this long without an answer, the same total also goes to another client. The lease then
# doubles for the rest of the run, since the step may just be slow.
LEASE_SECONDS = 60.0
# An upload is held whole before it counts, so this bounds the server's memory.
CONCURRENT_UPLOADS = 2
# Silence and deadlines wake no one, so they are looked at this often.
_TICK_SECONDS = 0.25


class Server:
    """One thread calls `run`; the transport's threads make the clients' calls.

    With encryption on there is no `aggregate` here: the server can only add, and a client does the rest.
    """

    def __init__(self, charter: Charter, checkpoints: Checkpoints, aggregate: Aggregate | None) -> None:
        self._charter, self._checkpoints, self._aggregate = charter, checkpoints, aggregate
        self.clients = charter.clients
        # The loop waits for any change, and the clients for news alone: an upload wakes no other client.
        lock = threading.RLock()
        self._changed, self._news = threading.Condition(lock), threading.Condition(lock)
        # Between sites, one slow line must not hold up the others.
        self._upload_slots = threading.Semaphore(charter.seats if charter.rules else CONCURRENT_UPLOADS)
        snapshot = checkpoints.latest()
        self._attendance = Attendance(snapshot.tasks)
        self._joined: set[str] = set()
        self._failure: str | None = None
        self._hold: str | None = None
        self._lease = LEASE_SECONDS
        self._open(snapshot)
        self.bytes_up, self.bytes_down = snapshot.bytes_up, snapshot.bytes_down

    def _open(self, snapshot: Snapshot) -> None:
        self._snapshot, self._closed = snapshot, bool(snapshot.contributors)
        self._offered_to: set[str] = set()
        self._holder, self._lease_ends = "", 0.0
        self._answer: Snapshot | None = None
        self._attendance.open(self._charter, snapshot)
        if not self._finished:
            self._total = new_total(self._charter, self._charter.rounds[snapshot.exchange])

    @property
    def _finished(self) -> bool:
        return self._snapshot.exchange == len(self._charter.rounds)

    @property
    def serving(self) -> bool:
        return not (self._failure or self._hold)

    def _announce(self) -> None:
        self._changed.notify_all()
        self._news.notify_all()

    def hold(self, reason: str) -> None:
        """Do nothing, and tell callers why, until `amend`."""
        with self._changed:
            self._hold = reason
            self._announce()

    def amend(self, charter: Charter, aggregate: Aggregate | None, check: Callable[[Snapshot], None]) -> None:
        """Go on with other members, tasks or key, if `check` accepts them where the run now is."""
        with self._changed:
            self._changed.wait_for(lambda: self._failure or not self._closed or self._snapshot.contributors)
            check(self._snapshot)
            self._charter, self._aggregate, self._hold = charter, aggregate, None
            self._joined.clear()
            self._attendance.amend(charter)
            if not self._closed:
                # Nothing of the running total has left, and clients send the same values again.
                self._open(self._snapshot)
            self._announce()

    def run(self, on_progress: Callable[[int], None]) -> None:
        """Run to the end, reporting how many exchanges are done and stored."""
        try:
            on_progress(self._snapshot.exchange)
            while self._more():
                self._exchange()
                on_progress(self._snapshot.exchange)
        finally:
            self.stop("The server has stopped.")

    def _more(self) -> bool:
        """At the end, wait until everyone has the last state. A task may be added meanwhile."""
        with self._changed:
            rules = self._charter.rules
            self._changed.wait_for(
                lambda: (
                    self._failure
                    or not self._finished
                    or (self._charter.members <= set(self._snapshot.dismissed) and not self._hold)
                ),
                rules.gather if rules else 2 * self._lease,
            )
            return not self._finished

    def _exchange(self) -> None:
        started, attendance = time.monotonic(), self._attendance
        with self._changed:
            if not self._closed:
                self._await(lambda: attendance.answered and not attendance.awaited)
                self._closed = True
            start, charter, contributors = self._snapshot, self._charter, sorted(attendance.answered)
        if self._aggregate is not None:
            state, carry = self._aggregate(start, self._total.finish(), len(contributors))
            self._answer, start = (
                Snapshot(state=state, carry=carry),
                replace(start, contributors=contributors),
            )
        elif not start.total:
            key = charter.key_id.hex()
            start = replace(start, total=self._total.finish(), total_key=key, contributors=contributors)
            if charter.rules:
                # A second total over other contributors would give one of them away.
                self._checkpoints.save(start)
        with self._changed:
            self._snapshot = start
            self._announce()
            answer = self._await(lambda: self._answer)
            current, absent = self._charter.rounds[start.exchange], sorted(attendance.missing)
            traffic = {"bytes_up": self.bytes_up, "bytes_down": self.bytes_down}
            snapshot = attendance.record(start, replace(answer, exchange=start.exchange + 1, **traffic))
            self._checkpoints.save(snapshot, current.closes_task)
            self._open(snapshot)
            self._announce()
        facts = {
            "contributors": len(contributors),
            "seconds": round(time.monotonic() - started, 3),
            **traffic,
        }
        log.info(
            "exchange done",
            extra={"step": snapshot.exchange, "label": current.label, "absent": absent, **facts},
        )

    def _await(self, condition: Callable[[], Any]) -> Any:
        timeout, started = self._charter.timeout, time.monotonic()
        while not self._changed.wait_for(
            lambda: self._failure or (not self._hold and condition()), _TICK_SECONDS
        ):
            if timeout and time.monotonic() - started > timeout:
                late = ", ".join(sorted(self._attendance.missing or self._offered_to)) or "any client"
                self.stop(
                    f"No answer from {late} within federation.timeout = {timeout:g} seconds in "
                    f"{self._charter.rounds[self._snapshot.exchange].label}. "
                    "Raise it, then run again to resume."
                )
        self._check_running()
        return condition()

    def stop(self, reason: str) -> None:
        """End the run and every waiting call."""
        with self._changed:
            self._failure = self._failure or reason
            self._announce()

    def _check_running(self) -> None:
        if self._failure:
            raise UnavailableError(self._failure)
        if self._hold:
            raise UnavailableError(f"The server is on hold. {self._hold}")

    def join(self, client: str, request: JoinRequest) -> None:
        with self._changed:
            self._check_running()
            if request.dry_run:
                self._charter.admit(client, request)
                return
            if client in self._joined:
                self._joined.remove(client)
                self._news.notify_all()
            self._attendance.tasks.pop(client, None)
            self._charter.admit(client, request)
            self._joined.add(client)
            self._attendance.tasks[client] = request.tasks
            self._attendance.heard(client)
            if client == self._holder:
                # It has started again, so no one is working on the total.
                self._holder, self._lease_ends = "", 0.0
                self._news.notify_all()
            self._changed.notify_all()
        log.info("client joined", extra={"client": client})

    def beat(self, client: str) -> None:
        with self._changed:
            self._charter.check_member(client)
            self._attendance.heard(client)

    def _check_joined(self, client: str) -> None:
        self._check_running()
        if client not in self._joined:
            raise UnavailableError(f"{client!r} has not joined since the server started or changed.")
        self._attendance.heard(client)

    def pull(self, client: str, request: PullRequest) -> tuple[Work, Iterator[bytes]]:
        with self._changed:
            self._check_joined(client)
            self._news.wait_for(
                lambda: not self.serving or client not in self._joined or self._work_for(client, request),
                POLL_SECONDS,
            )
            self._check_joined(client)
            kind, snapshot = self._work_for(client, request), self._snapshot
            counted = snapshot.counted.get(client, ())
            if kind == KIND_DONE and snapshot.exchange != self._end_for(client):
                snapshot = self._checkpoints.after_task(self._attendance.tasks[client] - 1)
            state = snapshot.state if kind != KIND_WAIT and request.have != snapshot.exchange else ()
            carry, total = (snapshot.carry, snapshot.total) if kind == KIND_AGGREGATE else ((), ())
            if kind == KIND_AGGREGATE:
                self._lease *= 2 if self._holder and not self._attendance.silent(self._holder) else 1
                self._offered_to.add(client)
                self._holder, self._lease_ends = client, time.monotonic() + self._lease
                log.info("total sent", extra={"client": client, "exchange": snapshot.exchange})
            self.bytes_down += sum(map(len, chain(state, carry, total)))
        work = Work(
            kind=kind,
            exchange=snapshot.exchange,
            state_blocks=len(state),
            carry_blocks=len(carry),
            state_key=bytes.fromhex(snapshot.state_key),
            total_key=bytes.fromhex(snapshot.total_key),
            contributors=len(snapshot.contributors),
            tasks=len(self._charter.ends),
            counted=counted,
        )
        return work, chain(state, carry, total)

    def _end_for(self, client: str) -> int:
        return self._charter.ends[: self._attendance.tasks[client]][-1]

    def _work_for(self, client: str, request: PullRequest) -> Any:
        if self._snapshot.exchange >= (end := self._end_for(client)):
            same_tasks = self._attendance.tasks[client] == len(self._charter.ends)
            return KIND_DONE if same_tasks or request.have != end else KIND_WAIT
        if not self._closed:
            return KIND_CONTRIBUTE if client in self._attendance.missing else KIND_WAIT
        free = time.monotonic() >= self._lease_ends or self._attendance.silent(self._holder)
        return KIND_AGGREGATE if self._snapshot.total and self._answer is None and free else KIND_WAIT

    def leave(self, client: str, request: PullRequest) -> None:
        with self._changed:
            self._check_joined(client)
            if not (self._finished and request.have == self._snapshot.exchange):
                raise UnavailableError("The federation has not finished.")
            self._snapshot = replace(self._snapshot, dismissed=sorted({*self._snapshot.dismissed, client}))
            if self._charter.rules:
                self._checkpoints.save(self._snapshot)
            self._changed.notify_all()

    def push(self, client: str, upload: Upload, blocks: Iterable[bytes]) -> None:
        """Count an answer once, and only when all of it has passed its checks. A repeat is ignored."""
        with self._changed:
            if not self._wanted(client, upload):
                return
            total, measured = self._total, Measured(self._charter, blocks)
        with self._upload_slots:
            adding = upload.kind == KIND_CONTRIBUTE
            checked: Any = total.check(measured) if adding else whole_state(upload, measured)
            with self._changed:
                if not self._wanted(client, upload) or total is not self._total:
                    return
                if adding:
                    total.add(checked, client)
                    self._attendance.count(client)
                else:
                    self._answer = Snapshot(state=checked[0], carry=checked[1], state_key=upload.key_id.hex())
                self.bytes_up += measured.size
                self._changed.notify_all()

    def _wanted(self, client: str, upload: Upload) -> bool:
        """False for an answer that is already in or too late, and an error for one never asked for."""
        self._check_joined(client)
        self._charter.check_key(upload.key_id)
        if upload.exchange < self._snapshot.exchange:
            return False
        if (
            upload.exchange == self._snapshot.exchange
            and self._attendance.has_task(client)
            and not self._finished
        ):
            if upload.kind == KIND_CONTRIBUTE and self._attendance.asked(client):
                return not self._closed and client in self._attendance.missing
            if upload.kind == KIND_AGGREGATE and client in self._offered_to:
                return self._answer is None
        raise UploadError(f"{client!r} was not asked for this upload in exchange {upload.exchange}.")

    def status(self) -> Progress:
        with self._changed:
            charter, index = self._charter, self._snapshot.exchange
            phase = "finished" if self._finished else "aggregating" if self._closed else "collecting uploads"
            return Progress(
                protocol=PROTOCOL,
                version=version("secure-fcil"),
                exchange=index,
                exchanges=len(charter.rounds),
                label="" if self._finished else charter.rounds[index].label,
                phase=f"on hold. {self._hold}" if self._hold else phase,
                quorum=charter.quorum(),
                clients=[self._standing(client) for client in charter.clients if client in charter.members],
            )

    def _standing(self, client: str) -> Standing:
        attendance = self._attendance
        if self._finished:
            awaited = client not in self._snapshot.dismissed
            state = "has yet to fetch the model" if awaited else "has the model"
        elif client == self._holder:
            state, awaited = "decrypting", True
        elif client in attendance.answered:
            state, awaited = "uploaded", False
        else:
            state, awaited = attendance.doing(client), not self._closed and client in attendance.awaited
        return attendance.standing(client, state, awaited=awaited)
