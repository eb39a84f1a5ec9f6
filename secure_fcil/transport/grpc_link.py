"""A client's link over gRPC with mutual TLS."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import grpc

from secure_fcil.errors import FederationError, UnavailableError, UploadError
from secure_fcil.transport.certificates import Identity
from secure_fcil.transport.framing import CLIENT_OPTIONS, from_frames, to_frames
from secure_fcil.transport.v1.federation_pb2 import (
    JoinRequest,
    Progress,
    PullRequest,
    Receipt,
    Upload,
    UploadFrame,
    Work,
    WorkFrame,
)
from secure_fcil.transport.v1.federation_pb2_grpc import FederationStub

_CALL_SECONDS = 30
# Long enough for gigabytes on a slow line. Keepalive pings find a dead peer much sooner.
_TRANSFER_SECONDS = 6 * 3600
_REFUSALS: dict[grpc.StatusCode, type[FederationError]] = {
    grpc.StatusCode.FAILED_PRECONDITION: FederationError,
    grpc.StatusCode.UNIMPLEMENTED: FederationError,
    grpc.StatusCode.ABORTED: UnavailableError,
}


class GrpcLink:
    def __init__(self, address: str, identity: Identity, server_name: str | None = None) -> None:
        """The server's certificate must hold `server_name`, or else the address's host."""
        named = [("grpc.ssl_target_name_override", server_name)] if server_name else []
        credentials = grpc.ssl_channel_credentials(
            identity.authority, identity.private_key, identity.certificate
        )
        self._address = address
        self._channel = grpc.secure_channel(address, credentials, options=[*CLIENT_OPTIONS, *named])
        self._stub = FederationStub(self._channel)

    def close(self) -> None:
        self._channel.close()

    def join(self, request: JoinRequest) -> None:
        with self._explained():
            self._stub.Join(request, timeout=_CALL_SECONDS)

    def pull(self, request: PullRequest) -> tuple[Work, Iterator[bytes]]:
        return from_frames(self._pulled(request))

    def _pulled(self, request: PullRequest) -> Iterator[WorkFrame]:
        with self._explained():
            yield from self._stub.Pull(request, timeout=_TRANSFER_SECONDS)

    def push(self, upload: Upload, blocks: Iterable[bytes]) -> None:
        with self._explained():
            self._stub.Push(to_frames(UploadFrame, upload, blocks), timeout=_TRANSFER_SECONDS)

    def beat(self) -> None:
        with self._explained():
            self._stub.Beat(Receipt(), timeout=_CALL_SECONDS)

    def leave(self, request: PullRequest) -> None:
        with self._explained():
            self._stub.Leave(request, timeout=_CALL_SECONDS)

    def status(self) -> Progress:
        with self._explained():
            return self._stub.Status(Receipt(), timeout=_CALL_SECONDS)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise UploadError(f"The server refused the upload. {error.details()}") from None
            if refusal := _REFUSALS.get(error.code()):
                raise refusal(error.details() or error.code().name) from None
            raise UnavailableError(
                f"No connection to the server at {self._address}. Check that it is running, and that "
                f"both certificates come from this federation's authority. gRPC says: {error.details()}"
            ) from None
