"""Several clients in one process: a thread, a connection and a ledger each."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from threading import Event

from secure_fcil.federation.client import Client, Member
from secure_fcil.federation.client_store import open_store
from secure_fcil.federation.commons import Commons
from secure_fcil.federation.program import Program
from secure_fcil.federation.worker import results
from secure_fcil.privacy.keys import FederationKey
from secure_fcil.transport.certificates import Identity
from secure_fcil.transport.grpc_link import GrpcLink
from secure_fcil.transport.link import Link


@dataclass(frozen=True)
class Crew:
    program: Program
    run: str
    key: FederationKey | None
    members: Sequence[Member]

    def start(
        self, connect: Callable[[str], AbstractContextManager[Link]], stopped: Event | None = None
    ) -> list[Future[None]]:
        """Each client works until the run is over. `stopped` cuts a step short."""
        charter = self.program.charter(self.run, self.key.id if self.key else b"")
        commons = Commons(self.program, charter, [self.key] if self.key else [])

        def take_part(member: Member) -> None:
            with open_store(member.store, self.run) as store, connect(member.name) as link:
                client = Client(member, commons, store, stopped)
                client.join(link)
                while not client.step(link):
                    pass

        threads = ThreadPoolExecutor(len(self.members), "client")
        futures = [threads.submit(take_part, member) for member in self.members]
        threads.shutdown(wait=False)
        return futures

    def dial(self, address: str, identities: Mapping[str, Identity]) -> None:
        results(self.start(lambda name: closing(GrpcLink(address, identities[name]))))
