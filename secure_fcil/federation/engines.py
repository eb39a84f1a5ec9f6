"""Threads, processes or a Ray cluster: each drives the same client loop and server loop."""

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from secure_fcil.errors import FederationError
from secure_fcil.federation.cluster import Cluster, cluster
from secure_fcil.federation.processes import Event, Events, Workers, allow_open_files, reporting, workers
from secure_fcil.federation.server import Server
from secure_fcil.federation.server_job import HOST, ServerJob
from secure_fcil.federation.worker import results
from secure_fcil.transport.certificates import Authority, Identity
from secure_fcil.transport.link import LocalLink

if TYPE_CHECKING:
    from secure_fcil.federation.crew import Crew

# When the server fails, the clients report a lost connection. Its own report gets this long to arrive.
_CAUSE_SECONDS = 1.0
# More workers than cores cost little, and even out clients of different sizes.
_FEWEST_WORKERS = 8
_STOPPED = "The run was stopped."


class Engine(ABC):
    def __init__(self, events: Events) -> None:
        self._events = events
        self.traffic = (0, 0)

    @abstractmethod
    def start(self, make_server: Callable[[], Server], crew: Crew, folder: Path) -> str:
        """Start the server and the clients of the run in `folder`, and say how they run."""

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


class _Dialled(Engine):
    def __init__(self, events: Events, server: Workers) -> None:
        super().__init__(events)
        self._server = server

    def _listen(
        self, make_server: Callable[[], Server], crew: Crew, host: str
    ) -> tuple[str, dict[str, Identity]]:
        """The server's address, and each client's identity."""
        authority = Authority()
        job = ServerJob(
            make_server, authority.server([host]), f"{host}:{crew.program.config.federation.port}"
        )
        self._server.start(ServerJob.run, [job])
        identities = {member.name: authority.client(member.name) for member in crew.members}
        return f"{host}:{self._next().value}", identities

    def _described(self, address: str, crew: Crew, workers: str) -> str:
        return f"a server process on {address} and {len(crew.members)} clients in {workers}, over mutual TLS"


def _hands(crew: Crew, workers: int) -> list[range]:
    """The places of each worker's clients."""
    clients = len(crew.members)
    count = min(clients, crew.program.config.federation.workers or workers)
    return [range(first, clients, count) for first in range(count)]


class _Processes(_Dialled):
    def __init__(self, events: Events, server: Workers, clients: Workers) -> None:
        super().__init__(events, server)
        self._clients = clients

    def start(self, make_server: Callable[[], Server], crew: Crew, folder: Path) -> str:
        from secure_fcil.federation.compute import cores

        address, identities = self._listen(make_server, crew, HOST)
        members = [replace(member, shard=member.shard.detached()) for member in crew.members]
        hands = [
            [(members[place], identities[members[place].name]) for place in hand]
            for hand in _hands(crew, max(_FEWEST_WORKERS, cores()))
        ]
        self._clients.start(partial(_dial, address, replace(crew, members=())), hands)
        return self._described(address, crew, f"{len(hands)} processes")


def _dial(address: str, crew: Crew, hand: Sequence[tuple[Any, Identity]]) -> None:
    identities = {member.name: identity for member, identity in hand}
    replace(crew, members=[member for member, _ in hand]).dial(address, identities)


class _Nodes(_Dialled):
    def __init__(self, events: Events, server: Workers, nodes: Cluster, stack: ExitStack) -> None:
        super().__init__(events, server)
        self._nodes, self._stack = nodes, stack

    def start(self, make_server: Callable[[], Server], crew: Crew, folder: Path) -> str:
        from secure_fcil.federation.remote import remote_crew

        address, identities = self._listen(make_server, crew, self._nodes.own_host)
        job = self._stack.enter_context(remote_crew(folder, crew.program.config, address, identities))
        hands = _hands(crew, self._nodes.cpus)
        # All must run at once. The half that is left over is for the clients of a node that is lost.
        cpus = min(1, self._nodes.cpus / len(hands)) / 2
        self._nodes.start(job, hands, folder, cpus=cpus, gpu=crew.program.config.device != "cpu")
        return self._described(address, crew, f"{len(hands)} Ray tasks")


class _Threads(Engine):
    def __init__(self, events: Events) -> None:
        super().__init__(events)
        self._server: Server | None = None
        self._clients: list[Future[None]] = []
        self._threads: list[threading.Thread] = []
        self._stopped = threading.Event()

    def start(self, make_server: Callable[[], Server], crew: Crew, folder: Path) -> str:
        self._server = server = make_server()
        self._clients = crew.start(lambda name: nullcontext(LocalLink(server, name)), self._stopped)

        def serve() -> list[tuple[int, int]]:
            server.run(lambda done: self._events.put(Event("server", "progress", done)))
            return [(server.bytes_up, server.bytes_down)]

        self._threads = [
            reporting("server", self._events, serve),
            reporting("clients", self._events, partial(results, self._clients)),
        ]
        return f"the server and {len(crew.members)} clients in this process"

    def close(self) -> None:
        self._stopped.set()
        if self._server:
            self._server.stop(_STOPPED)
        wait(self._clients)
        for thread in self._threads:
            thread.join()


@contextmanager
def engine(in_process: bool, ray: str | None = None, *, blind: bool = True) -> Iterator[Engine]:
    """Processes start at once, so that they import while the caller prepares. None outlives the block.

    A server that is not `blind` will run the aggregate step.
    """
    events = Events()
    allow_open_files()
    if in_process:
        with closing(_Threads(events)) as threads:
            yield threads
        return
    needs = ["secure_fcil.federation.server_job", *([] if blind else ["secure_fcil.federation.program"])]
    with ExitStack() as stack:
        server = stack.enter_context(workers("server", events, pool=False, preload=needs))
        if ray is not None:
            yield _Nodes(events, server, stack.enter_context(cluster(ray, "clients'", events)), stack)
        else:
            pool = workers("clients'", events, pool=True, preload=["secure_fcil.federation.crew", __name__])
            yield _Processes(events, server, stack.enter_context(pool))
