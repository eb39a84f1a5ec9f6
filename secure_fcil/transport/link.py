"""The calls between a client and the server, and the link that makes them within one process."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from secure_fcil.transport.v1.federation_pb2 import JoinRequest, Progress, PullRequest, Upload, Work


class Service(Protocol):
    """The server's side. `client` is a name that the transport has authenticated."""

    def join(self, client: str, request: JoinRequest) -> None: ...

    def pull(self, client: str, request: PullRequest) -> tuple[Work, Iterator[bytes]]: ...

    def push(self, client: str, upload: Upload, blocks: Iterable[bytes]) -> None: ...

    def beat(self, client: str) -> None: ...

    def leave(self, client: str, request: PullRequest) -> None: ...

    def status(self) -> Progress: ...

    @property
    def serving(self) -> bool: ...


class Link(Protocol):
    """A client's side."""

    def join(self, request: JoinRequest) -> None: ...

    def pull(self, request: PullRequest) -> tuple[Work, Iterator[bytes]]: ...

    def push(self, upload: Upload, blocks: Iterable[bytes]) -> None: ...

    def leave(self, request: PullRequest) -> None: ...


@dataclass(frozen=True)
class LocalLink:
    service: Service
    client: str

    def join(self, request: JoinRequest) -> None:
        self.service.join(self.client, request)

    def pull(self, request: PullRequest) -> tuple[Work, Iterator[bytes]]:
        return self.service.pull(self.client, request)

    def push(self, upload: Upload, blocks: Iterable[bytes]) -> None:
        self.service.push(self.client, upload, blocks)

    def leave(self, request: PullRequest) -> None:
        self.service.leave(self.client, request)
