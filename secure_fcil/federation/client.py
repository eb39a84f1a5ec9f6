"""The client loop: pull work, do it under the client's own policy, seal the answer and push it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from threading import Event

import numpy as np
import torch

from secure_fcil.errors import FederationError, UploadError
from secure_fcil.federation.client_store import ClientStore, open_store
from secure_fcil.federation.program import Program
from secure_fcil.federation.sample import Sample
from secure_fcil.federation.shard import Shard, Steward
from secure_fcil.methods.interface import State
from secure_fcil.privacy.fixed_point import Layout
from secure_fcil.privacy.keys import FederationKey
from secure_fcil.privacy.seal import EncryptedSeal, make_seal
from secure_fcil.transport.codec import from_blocks, to_blocks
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


@dataclass(frozen=True)
class Member:
    """All that a client holds beside the public program."""

    name: str
    shard: Shard
    key: FederationKey | None
    run: str
    store: Path

    def take_part(self, link: Link, program: Program, stopped: Event | None = None) -> State:
        """Work until the run is over, and return its last state. `stopped` cuts a step short."""
        with open_store(self.store, self.run) as store:
            return Client(self, program, store, stopped).run(link)


class Client:
    """The server only ever names an exchange. What that means comes from the client's own program."""

    def __init__(self, member: Member, program: Program, store: ClientStore, stopped: Event | None) -> None:
        if program.config.privacy.encryption != (member.key is not None):
            raise FederationError("A client needs the federation key if, and only if, encryption is on.")
        self._name = member.name
        self._program = program
        self._store = store
        self._seal = make_seal(member.key, member.run, len(program.clients))
        self._charter = program.charter(member.run, self._seal.key_id)
        self._steward = Steward(program, member.name, member.shard, store.database, stopped)
        self._tasks, self._sample = member.shard.tasks, Sample(program, store)
        self._have, self._state = 0, program.initial_state()

    def run(self, link: Link) -> State:
        link.join(self._charter.join_request())
        while True:
            work, blocks = link.pull(PullRequest(have=self._have))
            if work.kind != KIND_WAIT:
                self._receive_state(work, blocks)
            if work.kind == KIND_AGGREGATE:
                link.push(*self._aggregate(work, blocks))
                continue
            if next(blocks, None) is not None:
                raise FederationError("The server sent more than its message announced.")
            if work.kind == KIND_DONE:
                return self._state
            if work.kind == KIND_CONTRIBUTE:
                header = Upload(kind=KIND_CONTRIBUTE, exchange=work.exchange, key_id=self._seal.key_id)
                link.push(header, self._contribute(work.exchange))

    def _receive_state(self, work: Work, blocks: Iterator[bytes]) -> None:
        if (work.exchange >= len(self._program.rounds)) != (work.kind == KIND_DONE):
            raise FederationError(f"The server names exchange {work.exchange}, which does not fit the plan.")
        if work.exchange != self._have:
            self._state = self._program.open_state(
                work.exchange, islice(blocks, work.state_blocks), self._seal
            )
            self._have = work.exchange

    def _contribute(self, index: int) -> Iterable[bytes]:
        program, current = self._program, self._program.rounds[index]
        if self._name not in current.contributors:
            raise FederationError(f"The server asks for {current.label}, in which this client has no part.")
        if sent := self._store.upload(index):
            return sent
        if index < self._store.last_upload():
            raise FederationError(
                f"The server asks for {current.label} again, whose budget is spent. It has lost its "
                "checkpoints: restore them, or choose another --out."
            )
        before = self._store.local_before(index)
        local = from_blocks(before) if before else {}
        state = {
            name: value for name, value in self._state.items() if name not in program.method.aggregator_only
        }
        data = self._steward.handle(index, state)
        with program.computing(index, self._name, side_by_side=len(current.contributors)):
            uploads = program.steps(index).client_step(program.exchanges[index], state, data, local)
        values = {name: value.detach().cpu().numpy() for name, value in uploads.items()}
        try:
            sealed = self._sealed(values, index)
        except UploadError:
            self._store.commit()  # That an upload was refused shows, so its charge stands.
            raise
        places = torch.from_numpy(self._tasks[program.exchanges[index].task])
        if seen := data.witnessed:
            self._sample.keep_encodings(index, seen, places[seen.positions])
        else:
            self._sample.keep_sums(index, state, before, uploads, len(places))
        if (local or before) and (after := to_blocks(local)) != before:
            self._store.keep("local", index, after)
            if program.method.personalised:
                self._store.keep_personal(program.exchanges[index].task, after)
        if self._steward.adds_noise:
            # The charge and the noised upload become durable together, before a byte leaves.
            sealed = list(sealed)
            self._store.keep("upload", index, sealed)
        self._store.commit()
        return sealed

    def _sealed(self, values: dict[str, np.ndarray], index: int) -> Iterable[bytes]:
        layout = self._program.rounds[index].layout
        return (
            self._seal.seal_sums(values, layout, index) if isinstance(layout, Layout) else layout.seal(values)
        )

    def _aggregate(self, work: Work, blocks: Iterator[bytes]) -> tuple[Upload, list[bytes]]:
        index, current = work.exchange, self._program.rounds[work.exchange]
        if not (isinstance(self._seal, EncryptedSeal) and isinstance(current.layout, Layout)):
            raise FederationError("The server asks this client to decrypt, but encryption is off.")
        state = self._state | self._program.open_state(
            index, islice(blocks, work.carry_blocks), self._seal, "carry"
        )
        total = self._seal.open_total(blocks, current.layout, index, len(current.contributors))
        shared, carry = self._program.aggregate(index, state, total, self._seal)
        header = Upload(
            kind=KIND_AGGREGATE,
            exchange=index,
            key_id=self._seal.key_id,
            state_blocks=len(shared),
            carry_blocks=len(carry),
        )
        return header, shared + carry
