"""A service behind gRPC with mutual TLS."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc

from secure_fcil.errors import FederationError, SecureFcilError, UploadError
from secure_fcil.transport.certificates import Identity
from secure_fcil.transport.framing import SERVER_OPTIONS, from_frames, to_frames
from secure_fcil.transport.link import Service
from secure_fcil.transport.v1 import federation_pb2_grpc as stubs
from secure_fcil.transport.v1.federation_pb2 import JoinRequest, PullRequest, Receipt, UploadFrame, WorkFrame

log = logging.getLogger(__name__)


@contextmanager
def _caller(context: grpc.ServicerContext) -> Iterator[str]:
    """Yield the name in the caller's certificate, and turn errors into statuses that reveal nothing else."""
    try:
        names: list[Any] = list(context.auth_context().get("x509_common_name", []))
        if len(names) != 1:
            raise FederationError("The client's certificate must hold exactly one common name.")
        yield names[0].decode(errors="replace")
    except UploadError as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except SecureFcilError as error:
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
    except grpc.RpcError:
        context.abort(grpc.StatusCode.CANCELLED, "The call was cut off.")
    except Exception:
        log.exception("A call failed")
        context.abort(grpc.StatusCode.INTERNAL, "The server could not handle the call; see its log.")


class _Servicer(stubs.FederationServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    def Join(self, request: JoinRequest, context: grpc.ServicerContext) -> Receipt:
        with _caller(context) as client:
            self._service.join(client, request)
        return Receipt()

    def Pull(self, request: PullRequest, context: grpc.ServicerContext) -> Iterator[WorkFrame]:
        with _caller(context) as client:
            yield from to_frames(WorkFrame, *self._service.pull(client, request))

    def Push(self, frames: Iterator[UploadFrame], context: grpc.ServicerContext) -> Receipt:
        with _caller(context) as client:
            self._service.push(client, *from_frames(frames))
        return Receipt()


@contextmanager
def serve(service: Service, identity: Identity, host: str, port: int, clients: int) -> Iterator[int]:
    """Listen while the block runs, and yield the port. Port 0 picks a free one."""
    # A waiting Pull holds a thread, so there are more threads than clients.
    with ThreadPoolExecutor(2 * clients + 4) as threads:
        server = grpc.server(threads, options=SERVER_OPTIONS)
        stubs.add_FederationServicer_to_server(_Servicer(service), server)
        credentials = grpc.ssl_server_credentials(
            [(identity.private_key, identity.certificate)], identity.authority, require_client_auth=True
        )
        try:
            bound = server.add_secure_port(f"{host}:{port}", credentials)
        except RuntimeError as error:
            raise FederationError(
                f"Cannot listen on {host}:{port}: the port is in use or not allowed. Stop the program that "
                "holds it, or set federation.port to another one (0 picks a free port)."
            ) from error
        server.start()
        try:
            yield bound
        finally:
            server.stop(grace=5).wait()
