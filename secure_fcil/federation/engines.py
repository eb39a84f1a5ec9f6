"""The two ways to run a federation on one machine. Both drive the same client loop and server loop."""

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from secure_fcil.errors import FederationError
from secure_fcil.federation.processes import Event, Events, Workers, workers
from secure_fcil.federation.server import Server
from secure_fcil.federation.server_job import HOST, ServerJob
from secure_fcil.transport.certificates import Authority, Identity
from secure_fcil.transport.grpc_link import GrpcLink
from secure_fcil.transport.link import LocalLink

if TYPE_CHECKING:
    from secure_fcil.federation.client import Member
    from secure_fcil.federation.program import Program

# When the server fails, the clients report a lost connection. Its own report gets this long to arrive.
_CAUSE_SECONDS = 1.0
_STOPPED = "The run was stopped."


class Engine(ABC):
    def __init__(self, events: Events) -> None:
        self._events = events
        self.traffic = (0, 0)

    @abstractmethod
    def start(
        self, make_server: Callable[[], Server], program: "Program", members: Sequence["Member"]
    ) -> str:
        """Start the server and the clients, and say how they run."""

    def progress(self) -> Iterator[int]:
        """The number of exchanges that are stored, as it grows, until all parties have finished."""
        running = 2
        while running:
            event = self._next()
            if event.kind == "progress":
                yield event.value
            else:
                running -= 1
                self.traffic = event.value[0] if event.source == "server" else self.traffic

    def _next(self) -> Event:
        event = self._events.get()
        if event.kind != "failed":
            return event
        while event.source != "server" and isinstance(event.value, FederationError):
            try:
                later = self._events.get(timeout=_CAUSE_SECONDS)
            except queue.Empty:
                break
            event = later if later.kind == "failed" else event
        raise event.value


class _Processes(Engine):
    def __init__(self, events: Events, server: Workers, clients: Workers) -> None:
        super().__init__(events)
        self._server, self._clients = server, clients

    def start(
        self, make_server: Callable[[], Server], program: "Program", members: Sequence["Member"]
    ) -> str:
        authority = Authority()
        job = ServerJob(make_server, authority.server([HOST]), program.config.federation.port)
        self._server.start(ServerJob.run, [job])
        address = f"{HOST}:{self._next().value}"
        own = [(replace(m, shard=m.shard.detached()), authority.client(m.name)) for m in members]
        self._clients.start(partial(_dial, address, program), own)
        return f"a server process on {address} and {len(members)} client processes, over mutual TLS"


def _dial(address: str, program: "Program", own: tuple["Member", Identity]) -> None:
    member, identity = own
    with closing(GrpcLink(address, identity)) as link:
        member.take_part(link, program)


class _Threads(Engine):
    def __init__(self, events: Events) -> None:
        super().__init__(events)
        self._server: Server | None = None
        self._threads: list[threading.Thread] = []
        self._stopped = threading.Event()

    def start(
        self, make_server: Callable[[], Server], program: "Program", members: Sequence["Member"]
    ) -> str:
        self._server = server = make_server()
        for member in members:
            self._spawn(
                member.name, partial(member.take_part, LocalLink(server, member.name), program, self._stopped)
            )
        clients = list(self._threads)

        def serve() -> None:
            server.run(lambda done: self._events.put(Event("server", "progress", done)))
            self._events.put(Event("server", "done", [(server.bytes_up, server.bytes_down)]))
            for client in clients:
                client.join()
            self._events.put(Event("clients", "done", None))

        self._spawn("server", serve)
        return f"the server and {len(members)} clients in this process"

    def _spawn(self, name: str, job: Callable[[], Any]) -> None:
        def run() -> None:
            try:
                job()
            except BaseException as error:
                self._events.put(Event(name, "failed", error))

        thread = threading.Thread(target=run, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def close(self) -> None:
        self._stopped.set()
        if self._server:
            self._server.stop(_STOPPED)
        for thread in self._threads:
            thread.join()


@contextmanager
def engine(in_process: bool) -> Iterator[Engine]:
    """Processes start at once, so that they import while the caller prepares. None outlives the block."""
    events = Events()
    if in_process:
        with closing(_Threads(events)) as threads:
            yield threads
        return
    with (
        workers("server", events, pool=False, preload=["secure_fcil.federation.server_job"]) as server,
        workers(
            "clients'", events, pool=True, preload=["secure_fcil.federation.client", __name__]
        ) as clients,
    ):
        yield _Processes(events, server, clients)
