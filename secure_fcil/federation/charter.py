"""What the server must know of a run. All of it is public, and none of it needs torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from secure_fcil.errors import FederationError, UnavailableError
from secure_fcil.privacy.fixed_point import Layout
from secure_fcil.privacy.rows import RowsLayout
from secure_fcil.transport.framing import PROTOCOL
from secure_fcil.transport.v1.federation_pb2 import JoinRequest


def task_term(task: int) -> str:
    return f"task {task + 1}"


@dataclass(frozen=True)
class Round:
    """An exchange as the server sees it. `closes_task` is set on the last one of each task."""

    label: str
    layout: Layout | RowsLayout
    contributors: frozenset[str]
    closes_task: int | None


@dataclass(frozen=True)
class Rules:
    """What a deployment adds: who is in, and when to go on without someone. Times are in seconds.

    `holders` is the number of members for which each of the federation's keys was made.
    """

    members: frozenset[str]
    holders: Mapping[bytes, int]
    quorum: int
    silence: float
    gather: float
    deadline: float | None
    max_upload_bytes: int


@dataclass(frozen=True)
class Charter:
    """`terms` holds a digest of each part of the public settings. `key_id` is empty with encryption off.

    `seats` is the most clients that the sums have room for. Without `rules`, every contributor is awaited.
    """

    run: str
    clients: tuple[str, ...]
    seats: int
    terms: Mapping[str, str]
    key_id: bytes
    rounds: tuple[Round, ...]
    timeout: float | None = None
    rules: Rules | None = None

    @cached_property
    def members(self) -> frozenset[str]:
        return self.rules.members if self.rules else frozenset(self.clients)

    @cached_property
    def ends(self) -> tuple[int, ...]:
        """How many exchanges are done at the end of each task."""
        return tuple(done for done, past in enumerate(self.rounds, 1) if past.closes_task is not None)

    def task_of(self, exchange: int) -> int:
        return sum(end <= exchange for end in self.ends)

    def contributors(self, exchange: int) -> frozenset[str]:
        return self.rounds[exchange].contributors & self.members

    def quorum(self, exchange: int = 0, key_id: bytes = b"") -> int:
        """Given the key of a total, the quorum among those who were members when it was made."""
        if self.rules is None:
            return len(self.rounds[exchange].contributors)
        return min(self.rules.quorum, self.rules.holders.get(key_id, len(self.members)))

    def join_request(self, client: str) -> JoinRequest:
        return JoinRequest(
            run=self.run,
            terms=self.terms,
            key_id=self.key_id,
            protocol=PROTOCOL,
            tasks=len(self.ends),
            quorum=self.quorum(),
            place=self.clients.index(client),
        )

    def check_member(self, client: str) -> None:
        if client not in self.members:
            raise FederationError(
                f"The certificate names {client!r}, who is not a member of this federation."
            )

    def admit(self, client: str, request: JoinRequest) -> None:
        """Refuse a client that is not on the roster or whose own settings differ. None are imposed on it."""
        self.check_member(client)
        check_protocol(client=request.protocol, server=PROTOCOL)
        if request.run != self.run:
            raise FederationError("The client belongs to another run than this server.")
        # Either side may have been given a new task first.
        later = {task_term(task) for task in range(max(1, request.tasks), len(self.ends))}
        differing = [
            part
            for part, digest in self.terms.items()
            if part not in later and request.terms.get(part) != digest
        ]
        differing += ["the order of deployment.clients"] * (request.place != self.clients.index(client))
        if bool(request.key_id) != bool(self.key_id) or not differing:
            self.check_key(request.key_id)
        if differing or not request.tasks:
            raise FederationError(
                f"The client and the server disagree on: {', '.join(differing) or 'tasks'}. "
                "Give both the same settings."
            )
        if request.quorum > self.quorum():
            raise UnavailableError(
                f"The client's quorum is {request.quorum}, and the server's only {self.quorum()}. Agree on "
                "deployment.quorum and on the members."
            )

    def check_key(self, key_id: bytes) -> None:
        if key_id == self.key_id:
            return
        if not key_id:
            raise FederationError(
                "This federation encrypts its sums and takes no plaintext. Set privacy.encryption = true."
            )
        if not self.key_id:
            raise FederationError(
                "The client encrypts its sums, but the server has privacy.encryption = false."
            )
        raise UnavailableError(
            f"The client's key ({key_id[:16].hex()}) is not this federation's ({self.key_id.hex()}). "
            "Give the client and the server the file that the last `keygen` wrote."
        )


def check_protocol(*, client: int, server: int) -> None:
    if client != server:
        raise FederationError(
            f"The client speaks version {client} of the protocol, and the server version {server}. "
            f"Upgrade secure-fcil on the {'client' if client < server else 'server'}."
        )
