"""A client's link over gRPC with mutual TLS."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import grpc

from secure_fcil.errors import FederationError, UploadError
from secure_fcil.transport.certificates import Identity
from secure_fcil.transport.framing import CLIENT_OPTIONS, from_frames, to_frames
from secure_fcil.transport.v1.federation_pb2 import (
    JoinRequest,
    PullRequest,
    Upload,
    UploadFrame,
    Work,
    WorkFrame,
)
from secure_fcil.transport.v1.federation_pb2_grpc import FederationStub

_JOIN_SECONDS = 120
# Long enough for gigabytes on a slow line. Keepalive pings find a dead peer much sooner.
_TRANSFER_SECONDS = 6 * 3600


class GrpcLink:
    def __init__(self, address: str, identity: Identity) -> None:
        credentials = grpc.ssl_channel_credentials(
            identity.authority, identity.private_key, identity.certificate
        )
        self._address = address
        self._channel = grpc.secure_channel(address, credentials, options=CLIENT_OPTIONS)
        self._stub = FederationStub(self._channel)

    def close(self) -> None:
        self._channel.close()

    def join(self, request: JoinRequest) -> None:
        with self._explained():
            self._stub.Join(request, timeout=_JOIN_SECONDS)

    def pull(self, request: PullRequest) -> tuple[Work, Iterator[bytes]]:
        return from_frames(self._pulled(request))

    def _pulled(self, request: PullRequest) -> Iterator[WorkFrame]:
        with self._explained():
            yield from self._stub.Pull(request, timeout=_TRANSFER_SECONDS)

    def push(self, upload: Upload, blocks: Iterable[bytes]) -> None:
        with self._explained():
            self._stub.Push(to_frames(UploadFrame, upload, blocks), timeout=_TRANSFER_SECONDS)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise UploadError(f"The server refused the upload. {error.details()}") from None
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                raise FederationError(
                    f"No connection to the server at {self._address}. Check that it is running, and that "
                    f"both certificates come from this federation's authority. gRPC says: {error.details()}"
                ) from None
            raise FederationError(error.details() or error.code().name) from None
