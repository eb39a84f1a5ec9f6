"""A link to the server from any site, the server's own included."""

from secure_fcil.config import host_and_port
from secure_fcil.deployment.credentials import identity_of
from secure_fcil.deployment.site import Site
from secure_fcil.transport.grpc_link import GrpcLink

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}


def address_from(site: Site) -> str:
    deployment = site.settings()[1]
    if site.is_client:
        return deployment.address
    # Behind address translation, a server cannot always reach its own public address.
    host, port = host_and_port(deployment.listening)
    return f"{_LOOPBACK[host]}:{port}" if host in _LOOPBACK else deployment.listening


def dial(site: Site) -> GrpcLink:
    name = host_and_port(site.settings()[1].address)[0]
    return GrpcLink(address_from(site), identity_of(site), server_name=name)
