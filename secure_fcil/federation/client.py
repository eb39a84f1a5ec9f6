"""The client loop: pull work, do it under the client's own policy, seal the answer and push it."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from threading import Event

import numpy as np
import torch

from secure_fcil.errors import FederationError, UploadError
from secure_fcil.federation.client_store import ClientStore
from secure_fcil.federation.commons import Commons
from secure_fcil.federation.sample import Sample
from secure_fcil.federation.shard import Shard, Steward
from secure_fcil.methods.interface import State
from secure_fcil.privacy.fixed_point import Layout
from secure_fcil.privacy.handle import Handle
from secure_fcil.privacy.seal import EncryptedSeal
from secure_fcil.privacy.totals import ciphertext_count, counted
from secure_fcil.transport.codec import from_blocks, to_blocks
from secure_fcil.transport.framing import MAX_STATE_BLOCKS
from secure_fcil.transport.link import Link
from secure_fcil.transport.v1.federation_pb2 import (
    KIND_AGGREGATE,
    KIND_CONTRIBUTE,
    KIND_DONE,
    KIND_WAIT,
    PullRequest,
    Upload,
    Work,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Member:
    """All that a client holds for itself."""

    name: str
    shard: Shard
    store: Path


class Client:
    """The server only ever names an exchange. What that means comes from the client's own program.

    `on_task_end` gets a task's number, the state after it and the server's `Work.counted`.
    """

    def __init__(
        self,
        member: Member,
        commons: Commons,
        store: ClientStore,
        stopped: Event | None = None,
        on_task_end: Callable[[int, State, Sequence[int]], None] = lambda *_: None,
    ) -> None:
        self._member, self._commons, self._store = member, commons, store
        self._program = program = commons.program
        self._charter, self._seal, self._seal_of = commons.charter, commons.seal, commons.seal_of
        self._on_task_end = on_task_end
        self._steward = Steward(program, member.name, member.shard, store.database, stopped)
        self._sample = Sample(program, store)
        self._have, self._state = 0, State()

    def join(self, link: Link) -> None:
        link.join(self._charter.join_request(self._member.name))

    def step(self, link: Link) -> bool:
        """Pull once and do the work, if there is any. True once the run is over."""
        work, blocks = link.pull(PullRequest(have=self._have))
        if work.kind != KIND_WAIT:
            self._receive_state(work, blocks)
        if work.kind == KIND_AGGREGATE:
            link.push(*self._aggregate(work, blocks))
            return False
        if next(blocks, None) is not None:
            raise FederationError("The server sent more than its message announced.")
        if work.kind == KIND_CONTRIBUTE:
            header = Upload(kind=KIND_CONTRIBUTE, exchange=work.exchange, key_id=self._seal.key_id)
            with self._commons.lanes:
                link.push(header, self._contribute(work.exchange))
            log.info(
                "uploaded",
                extra={"exchange": work.exchange, "label": self._charter.rounds[work.exchange].label},
            )
        if work.kind != KIND_DONE:
            return False
        if work.tasks != (own := len(self._charter.ends)):
            where = "here" if own < work.tasks else "at the server"
            log.warning(
                "The server has %d tasks and this client %d. Run add-task %s.", work.tasks, own, where
            )
            return False
        link.leave(PullRequest(have=self._have))
        return True

    def _receive_state(self, work: Work, blocks: Iterator[bytes]) -> None:
        ends = self._charter.ends
        fits = work.exchange in ends if work.kind == KIND_DONE else work.exchange < ends[-1]
        if not fits or work.state_blocks + work.carry_blocks > MAX_STATE_BLOCKS:
            raise FederationError(f"The server names exchange {work.exchange}, which does not fit the plan.")
        if work.kind != KIND_DONE and work.exchange < self._store.last("reached"):
            raise self._gone_back(work.exchange)
        if work.exchange != self._have or not work.exchange:
            sealed = islice(blocks, work.state_blocks)
            self._state = self._commons.state(work.exchange, sealed, work.state_key)
            self._have = work.exchange
            if self._charter.rules and work.exchange > self._store.last("reached"):
                self._store.keep("reached", work.exchange, [b""])
                self._store.commit()
            if work.exchange in ends:
                self._on_task_end(ends.index(work.exchange), self._state, work.counted)

    def _gone_back(self, index: int) -> FederationError:
        return FederationError(
            f"The server asks for {self._program.rounds[index].label} again, whose budget is spent, and of "
            "which a second total could give a client away. It has lost its checkpoints: restore the newest, "
            "or start another run."
        )

    def _contribute(self, index: int) -> Iterable[bytes]:
        program, current, store = self._program, self._program.rounds[index], self._store
        if self._member.name not in current.contributors:
            raise FederationError(f"The server asks for {current.label}, in which this client has no part.")
        if sent := store.upload(index):
            return self._again(index, sent)
        if index < store.last("upload"):
            raise self._gone_back(index)
        before = store.local_before(index)
        local = from_blocks(before) if before else {}
        state = {
            name: value for name, value in self._state.items() if name not in program.method.aggregator_only
        }
        for missed in self._missed(index):
            self._work(missed, state, local)
        data, uploads = self._work(index, state, local)
        values = {name: value.detach().cpu().numpy() for name, value in uploads.items()}
        try:
            sealed = self._sealed(values, index)
        except UploadError:
            store.commit()  # That an upload was refused shows, so its charge stands.
            raise
        places = torch.from_numpy(self._member.shard.positions(program.exchanges[index]))
        if seen := data.witnessed:
            self._sample.keep_encodings(index, seen, places[seen.positions], uploads)
        else:
            self._sample.keep_sums(index, state, before, uploads, len(places))
        if (local or before) and (after := to_blocks(local)) != before:
            store.keep("local", index, after)
            if program.method.personalised:
                store.keep_personal(program.exchanges[index].task, after)
        if self._steward.adds_noise or self._charter.rules:
            # The charge and the noised upload become durable together, before a byte leaves.
            sealed = self._keep(index, list(sealed))
        store.commit()
        return sealed

    def _missed(self, index: int) -> list[int]:
        """The task's exchanges that were for every client and went by without this one.

        Later steps build on the local state that they leave, so they are run now, and their uploads dropped.
        """
        exchanges = self._program.exchanges
        since = range(self._store.last("upload") + 1, index) if self._charter.rules else ()
        return [i for i in since if exchanges[i].task == exchanges[index].task and not exchanges[i].sampled]

    def _work(self, index: int, state: State, local: State) -> tuple[Handle, State]:
        program, data = self._program, self._steward.handle(index, state)
        side_by_side = 1 if self._charter.rules else len(program.rounds[index].contributors)
        with program.computing(index, self._member.name, side_by_side=side_by_side):
            return data, program.steps(index).client_step(program.exchanges[index], state, data, local)

    def _sealed(self, values: dict[str, np.ndarray], index: int) -> Iterable[bytes]:
        layout = self._program.rounds[index].layout
        return (
            self._seal.seal_sums(values, layout, index) if isinstance(layout, Layout) else layout.seal(values)
        )

    def _keep(self, index: int, sealed: list[bytes]) -> list[bytes]:
        self._store.keep("upload", index, sealed)
        self._store.keep("upload key", index, [self._seal.key_id])
        return sealed

    def _again(self, index: int, sent: list[bytes]) -> list[bytes]:
        """The same bytes or, if the key was replaced meanwhile, the same values."""
        old = self._seal_of(b"".join(self._store.blocks("upload key", index)))
        if old is not self._seal:
            sent = self._keep(index, old.reseal(sent, self._seal, self._program.rounds[index].layout, index))
            self._store.commit()
        return sent

    def _aggregate(self, work: Work, blocks: Iterator[bytes]) -> tuple[Upload, list[bytes]]:
        index, current = work.exchange, self._program.rounds[work.exchange]
        if not (isinstance(self._seal, EncryptedSeal) and isinstance(current.layout, Layout)):
            raise FederationError("The server asks this client to decrypt, but encryption is off.")
        if work.contributors < (quorum := self._charter.quorum(index, work.total_key)):
            raise FederationError(
                f"The server offers a total of {work.contributors} clients, and this client's quorum is "
                f"{quorum}. It was not decrypted. Agree on deployment.quorum and on the members."
            )
        sealed = islice(blocks, work.carry_blocks)
        state = self._state | self._program.open_state(index, sealed, self._seal_of(work.state_key), "carry")
        if self._charter.rules:
            blocks = iter(self._only_total(index, list(counted(blocks, ciphertext_count(current.layout)))))
        total = self._seal_of(work.total_key).open_total(blocks, current.layout, index, work.contributors)
        shared, carry = self._program.aggregate(index, state, total, work.contributors, self._seal)
        header = Upload(
            kind=KIND_AGGREGATE,
            exchange=index,
            key_id=self._seal.key_id,
            state_blocks=len(shared),
            carry_blocks=len(carry),
        )
        return header, shared + carry

    def _only_total(self, index: int, total: list[bytes]) -> list[bytes]:
        digests = [hashlib.sha256(block).digest() for block in total]
        if self._store.blocks("total", index) not in ([], digests):
            raise self._gone_back(index)
        self._store.keep("total", index, digests)
        self._store.commit()
        return total
