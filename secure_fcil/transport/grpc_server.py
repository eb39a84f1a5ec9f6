"""A service behind gRPC with mutual TLS, with the standard health check beside it."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from secure_fcil.errors import FederationError, SecureFcilError, UnavailableError, UploadError
from secure_fcil.transport.calls import CALLS_PER_CLIENT, Calls
from secure_fcil.transport.certificates import Certificate, Identity
from secure_fcil.transport.framing import SERVER_OPTIONS, from_frames, to_frames
from secure_fcil.transport.link import Service
from secure_fcil.transport.v1.federation_pb2 import JoinRequest, PullRequest, Receipt, UploadFrame, WorkFrame

log = logging.getLogger(__name__)

SERVICE = "secure_fcil.v1.Federation"
SPARE_CONNECTIONS = 64

Identify = Callable[[Certificate], str]
"""The name of a caller whose certificate the authority signed, or a FederationError."""


class _Handlers:
    """Every request is taken as a stream, which is the same on the wire.

    gRPC would otherwise wait for a request, on one of its threads, before the caller could be checked.
    """

    def __init__(self, service: Service, identify: Identify, calls: Calls) -> None:
        self._service, self._identify, self._calls = service, identify, calls

    def by_service(self) -> list[grpc.GenericRpcHandler]:
        service = self._service
        own = {
            "Join": self._single(JoinRequest, lambda client, found: service.join(client, _first(found))),
            "Pull": grpc.stream_stream_rpc_method_handler(self._pull, None, WorkFrame.SerializeToString),
            "Push": self._single(
                UploadFrame, lambda client, found: service.push(client, *from_frames(found))
            ),
            "Beat": self._single(Receipt, lambda client, _: service.beat(client)),
            "Leave": self._single(PullRequest, lambda client, found: service.leave(client, _first(found))),
            "Status": self._single(Receipt, lambda *_: service.status()),
        }
        health = {"Check": self._single(HealthCheckRequest, self._health)}
        return [
            grpc.method_handlers_generic_handler(SERVICE, own),
            grpc.method_handlers_generic_handler("grpc.health.v1.Health", health),
        ]

    def _health(self, client: str, requests: Iterator[HealthCheckRequest]) -> HealthCheckResponse:
        if _first(requests).service not in ("", SERVICE):
            raise _UnknownServiceError("There is no such service.")
        return HealthCheckResponse(status="SERVING" if self._service.serving else "NOT_SERVING")

    def _single(self, kind: type[Message], answer: Callable[[str, Any], Message | None]) -> Any:
        def handle(raw: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
            with self._caller(kind, raw, context) as call:
                return (answer(*call) or Receipt()).SerializeToString()

        return grpc.stream_unary_rpc_method_handler(handle)

    def _pull(self, raw: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[WorkFrame]:
        with self._caller(PullRequest, raw, context) as (client, requests):
            yield from to_frames(WorkFrame, *self._service.pull(client, _first(requests)))

    @contextmanager
    def _caller(
        self, kind: type[Message], raw: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[tuple[str, Iterator[Any]]]:
        """Yield the caller's name and messages, and turn errors into statuses that reveal nothing else."""
        try:
            (pem,) = context.auth_context()["x509_pem_cert"]
            client = self._identify(Certificate.read(pem))
            with self._calls.one(client, raw, context.cancel, upload=kind is UploadFrame) as messages:
                yield client, map(kind.FromString, messages)
        except (SecureFcilError, DecodeError) as error:
            code = next(code for cause, code in _CODES.items() if isinstance(error, cause))
            log.info("call refused", extra={"peer": context.peer(), "reason": str(error)})
            context.abort(code, str(error))
        except grpc.RpcError:
            context.abort(grpc.StatusCode.CANCELLED, "The call was cut off.")
        except Exception:
            log.exception("A call failed")
            context.abort(grpc.StatusCode.INTERNAL, "The server could not handle the call; see its log.")


class _UnknownServiceError(FederationError):
    pass


_CODES = {
    UploadError: grpc.StatusCode.INVALID_ARGUMENT,
    DecodeError: grpc.StatusCode.INVALID_ARGUMENT,
    UnavailableError: grpc.StatusCode.ABORTED,
    _UnknownServiceError: grpc.StatusCode.NOT_FOUND,
    SecureFcilError: grpc.StatusCode.FAILED_PRECONDITION,
}


def _first(messages: Iterator[Any]) -> Any:
    if (message := next(messages, None)) is None:
        raise UploadError("The call holds no message.")
    return message


@contextmanager
def serve(
    service: Service,
    identity: Identity,
    address: str,
    clients: int,
    identify: Identify = lambda certificate: certificate.name,
) -> Iterator[int]:
    """Listen while the block runs, and yield the port. Port 0 picks a free one."""
    # A waiting Pull holds a thread. The spare ones are for the operator, and for refusing strangers.
    most_calls = CALLS_PER_CLIENT * (clients + 4)
    connections = ("grpc.max_allowed_incoming_connections", 2 * clients + SPARE_CONNECTIONS)
    with Calls() as calls, ThreadPoolExecutor(most_calls) as threads:
        server = grpc.server(
            threads,
            _Handlers(service, identify, calls).by_service(),
            options=[*SERVER_OPTIONS, connections],
            maximum_concurrent_rpcs=most_calls,
        )
        credentials = grpc.ssl_server_credentials(
            [(identity.private_key, identity.certificate)], identity.authority, require_client_auth=True
        )
        try:
            bound = server.add_secure_port(address, credentials)
        except RuntimeError as error:
            raise FederationError(
                f"Cannot listen on {address}: the port is in use or not allowed, or the address is not this "
                "machine's. Stop the program that holds it, or change federation.port or deployment.listen."
            ) from error
        server.start()
        try:
            yield bound
        finally:
            server.stop(grace=5).wait()
