"""The server process of a one-machine run. Under encryption it gets no key, no model and no torch."""

from collections.abc import Callable
from dataclasses import dataclass

from secure_fcil.federation.server import Server
from secure_fcil.federation.worker import emit
from secure_fcil.transport.certificates import Identity
from secure_fcil.transport.grpc_server import serve

HOST = "127.0.0.1"


@dataclass(frozen=True)
class ServerJob:
    make_server: Callable[[], Server]
    identity: Identity
    address: str

    def run(self) -> tuple[int, int]:
        """Serve the run, and return the bytes up and down."""
        server = self.make_server()
        with serve(server, self.identity, self.address, len(server.clients)) as port:
            emit("listening", port)
            server.run(lambda done: emit("progress", done))
        return server.bytes_up, server.bytes_down
