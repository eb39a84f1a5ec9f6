"""What the server must know of a run. All of it is public, and none of it needs torch."""

from collections.abc import Mapping
from dataclasses import dataclass

from secure_fcil.errors import FederationError
from secure_fcil.privacy.fixed_point import Layout
from secure_fcil.privacy.rows import RowsLayout
from secure_fcil.transport.v1.federation_pb2 import JoinRequest


@dataclass(frozen=True)
class Round:
    """An exchange as the server sees it. `closes_task` is set on the last one of each task."""

    label: str
    layout: Layout | RowsLayout
    contributors: frozenset[str]
    closes_task: int | None


@dataclass(frozen=True)
class Charter:
    """`terms` holds a digest of each part of the public settings. `key_id` is empty with encryption off."""

    run: str
    clients: tuple[str, ...]
    terms: Mapping[str, str]
    key_id: bytes
    rounds: tuple[Round, ...]
    timeout: float | None = None

    def join_request(self) -> JoinRequest:
        return JoinRequest(run=self.run, terms=self.terms, key_id=self.key_id)

    def admit(self, client: str, request: JoinRequest) -> None:
        """Refuse a client that is not on the roster or whose own settings differ. None are imposed on it."""
        if client not in self.clients:
            raise FederationError(
                f"The certificate names {client!r}, who is not a member of this federation."
            )
        if request.run != self.run:
            raise FederationError("The client belongs to another run than this server.")
        self.check_key(request.key_id)
        if differing := [part for part, digest in self.terms.items() if request.terms.get(part) != digest]:
            raise FederationError(
                f"The client and the server disagree on: {', '.join(differing)}. Give both the same settings."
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
        raise FederationError(
            f"The client's key ({key_id[:16].hex()}) is not this federation's ({self.key_id.hex()}). "
            "Give it the federation's key."
        )
